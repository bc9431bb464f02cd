import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import armc as package

from .harness import Command, armc

pytestmark = pytest.mark.usefixtures("project")
COMPILE = ("compile", "model.pt2", "--target", "ethos-u85", "--calib", "data.npz")
ODD_MODEL = """
import logging, os, warnings, torch
from collections import OrderedDict
print("noise"), os.write(1, b"noise"), os.write(2, b"noise"), warnings.warn("noise"), logging.error("noise")
model = torch.nn.Sequential(OrderedDict({"[/bold]:smile:": torch.nn.SiLU()}))
example_inputs = (torch.randn(1, 4),)
"""


def on_a_terminal(*arguments, **keywords):
    controller, terminal = pty.openpty()
    command = Command(*arguments, stdout=os.ttyname(terminal), stderr=os.ttyname(terminal), **keywords)
    shown = os.read(controller, 4096)
    os.close(terminal)
    with open(controller, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while chunk := screen.read(4096):
            shown += chunk
    return command.wait().code, shown.decode()


def test_a_model_on_stdin_gives_the_same_pte_on_stdout():
    before = set(os.listdir())
    result = armc("compile", "-", *COMPILE[2:], "-o", "-", stdin="model.pt2")
    assert (result.code, result.data) == (0, Path("model.pte").read_bytes())
    assert "Cycles" in result.stderr
    assert set(os.listdir()) == before


def test_a_terminal_gets_progress_and_colour_unless_no_color_is_set():
    colour = re.compile(r"\x1b\[(\d;)?3\dm")
    code, shown = on_a_terminal(*COMPILE)
    assert (code, bool(colour.search(shown)), "Loading the model" in shown) == (0, True, True)
    code, shown = on_a_terminal("inspect", "model.json", environment={"NO_COLOR": "1"})
    assert (code, bool(colour.search(shown))) == (0, False)


def test_a_terminal_gets_no_binary_data():
    code, shown = on_a_terminal(*COMPILE, "-o", "-")
    assert "stdout is a terminal" in shown
    assert code == 2


def test_noise_is_dropped_and_markup_in_names_stays_text():
    Path("odd.py").write_text(ODD_MODEL)
    report = armc("compile", "odd.py", "--target", "ethos-u55").succeeded().stdout
    assert "[/bold]:smile:" in report
    assert "noise" not in report


@pytest.mark.parametrize("columns", [80, 120])
def test_the_report_fits_the_terminal_with_nothing_cut(columns):
    report = armc("inspect", "model.pte", "--layers", environment={"COLUMNS": str(columns)}).succeeded().stdout
    assert max(map(len, report.splitlines())) <= columns
    assert "…" not in report


@pytest.mark.parametrize("arguments", [["targets"], ["targets", "--json"], ["--help"]])
def test_a_closed_pipe_ends_the_command_silently(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([Path(sys.executable).with_name("armc"), *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")


def test_a_full_stdout_is_an_error():
    armc("targets", "--json", stdout="/dev/full").refused(2, "No space left")


def test_version_and_completion():
    assert armc("--version").succeeded().stdout == f"armc {package.__version__}\n"
    request = {"_ARMC_COMPLETE": "complete_bash", "COMP_WORDS": "armc compile --max-s", "COMP_CWORD": "2"}
    assert armc(environment=request).succeeded().stdout.split() == ["--max-sram"]


def test_an_unexpected_exception_is_one_line_unless_debugging():
    Path("bad.py").write_text("from armc.registry import rewrites\n@rewrites('tosa')\ndef bad(*_):\n    1 / 0\n")
    Path("bad.yaml").write_text("add: {tosa: [bad.py:bad]}")
    assert armc(*COMPILE, "--profile", "bad.yaml").refused(1, "ZeroDivisionError").stderr.count("\n") == 1
    assert "Traceback" in armc(*COMPILE, "--profile", "bad.yaml", environment={"ARMC_DEBUG": "1"}).stderr
