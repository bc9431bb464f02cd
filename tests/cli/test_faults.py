import contextlib
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

from armc import load
from armc.passes.recurrent import MAX_STEPS

from .harness import TIMEOUT, Command, armc, snapshot

pytestmark = pytest.mark.usefixtures("project")
COMPILE = ("compile", "model.pt2", "--target", "ethos-u55", "--calib", "data.npz")
STALL = """
import os, time
from armc.registry import rewrites

@rewrites("npu")
def stall(*_):
    os.mkdir("stalled")
    time.sleep(600)
"""


def processes_in(session):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, its_session, *_ = path.read_text().rpartition(")")[2].split()
            found += [path.parent.name] if state != "Z" and int(its_session) == session else []
    return found


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (("compile", "sorted.pt2", "--target", "ethos-u55", "-o", "model.pte"), 3, "sort"),
        ((*COMPILE, "--max-sram", "100"), 4, "RAM"),
        ((*COMPILE, "--max-flash", "0.5K"), 4, "flash"),
        ((*COMPILE, "--max-cycles", "10"), 4, "cycles"),
        ((*COMPILE, "--min-sqnr", "150"), 4, "dB"),
    ],
)
def test_a_failure_leaves_the_earlier_build(arguments, code, cause):
    before = snapshot()
    assert armc(*arguments, "--header", "model.h").refused(code, cause).data == b""
    assert snapshot() == before


def test_a_full_disk_leaves_the_earlier_build():
    before = snapshot()
    room_for_all_but_the_header = 2 * max(len(before[Path(f"model.{kind}")]) for kind in ("pte", "tosa", "json"))
    armc(*COMPILE, "--header", "model.h", file_size_limit=room_for_all_but_the_header).refused(2, "cannot write")
    assert snapshot() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_the_earlier_build_and_no_process(number):
    Path("stall.py").write_text(STALL)
    Path("stall.yaml").write_text("add: {npu: [stall.py:stall]}")
    before = snapshot()
    command = Command(*COMPILE, "--profile", "stall.yaml")
    wait_until(lambda: os.path.exists("stalled") and len(processes_in(command.process.pid)) > 1)
    os.kill(command.process.pid, number)
    assert command.wait().refused(-number).stderr == ""
    wait_until(lambda: not processes_in(command.process.pid))
    assert snapshot() == before


@pytest.mark.parametrize(
    "arguments",
    [
        (*COMPILE, "-o", "model.pt2"),
        (*COMPILE, "--header", "data.npz"),
        (*COMPILE, "--profile", "mine.yaml", "--save-profile", "./mine.yaml"),
        ("run", "model.pte", "--inputs", "data.npz", "-o", "data.npz"),
        ("run", "model.pte", "--inputs", "data.npz", "-o", "model.tosa"),
    ],
)
def test_no_output_overwrites_an_input(arguments):
    Path("mine.yaml").write_text("format: 1\n")
    before = snapshot()
    armc(*arguments).refused(2, "is an input")
    assert snapshot() == before


def test_someone_elses_json_is_not_overwritten():
    Path("model.json").write_text('{"labels": ["cat", "dog"]}')
    before = snapshot()
    armc(*COMPILE).refused(2, "model.json was not written by armc")
    assert snapshot() == before


def test_parallel_compiles_do_not_collide():
    jobs = [("ethos-u55-64", "model.pte"), ("ethos-u65-256", "model.pte"), ("ethos-u85-512", "other.pte")]
    for command in [Command("compile", "model.pt2", "-t", target, "-o", path) for target, path in jobs]:
        command.wait().succeeded()
    assert load("model.pte").manifest.target in ("ethos-u55-64", "ethos-u65-256")
    assert load("other.pte").manifest.target == "ethos-u85-512"


def test_paths_with_spaces_and_other_scripts():
    shutil.copy("model.pt2", "模型 [v2].pt2")
    armc("compile", "模型 [v2].pt2", "-t", "ethos-u85", "--calib", "data.npz", "-o", "mes modèles/").succeeded()
    assert Path("mes modèles/模型 [v2].pte").read_bytes() == Path("model.pte").read_bytes()
    armc("run", "mes modèles/模型 [v2].pte", "--inputs", "data.npz", "-o", "ответы.npz").succeeded()


def test_a_model_file_past_the_size_limit_is_refused():
    os.truncate("model.pt2", 3 * 2**30)
    armc(*COMPILE).refused(2, "limit")


@pytest.mark.parametrize(
    ("source", "shape", "code", "limit"),
    [
        ("model = nn.ReLU()", "1,3,100000,100000", 2, "limit"),
        ("model = nn.RNN(1, 1)", f"{MAX_STEPS + 1},1,1", 3, f"{MAX_STEPS} that are unrolled"),
        ("model = nn.Sequential(nn.GRU(1, 1, batch_first=True))", "1,200000,1", 3, "gru in 0: 200000 steps"),
        ("model = nn.Sequential(*[nn.ReLU()] * 60_000)", "1,4", 2, "over 50,000 operations"),
        ("files.MAX_NODES = 20\nmodel = nn.Sequential(*[nn.ReLU()] * 30)", "1,4", 2, "over 20 operations"),
    ],
    ids=["elements", "steps", "steps before export", "nodes before export", "nodes"],
)
def test_a_graph_past_the_limits_is_refused(source, shape, code, limit):
    Path("huge.py").write_text(f"from torch import nn\nfrom armc.frontend import files\n{source}\n")
    armc("compile", "huge.py", "--input-shape", shape, "-t", "ethos-u55").refused(code, limit)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("model.pt2", COMPILE),
        ("data.npz", ("run", "model.pte", "--inputs", "data.npz", "-o", "out.npz")),
        ("mine.yaml", (*COMPILE, "--profile", "mine.yaml")),
        ("model.json", ("diff", "model.pte", "model.json")),
        ("model.pte", ("inspect", "model.pte")),
    ],
)
def test_a_damaged_file_is_refused_or_still_works(name, arguments):
    Path("mine.yaml").write_text("extends: u55\ndisable: [decompose-silu]\nquantization:\n  activations: 8\n")
    intact, generator = Path(name).read_bytes(), random.Random(0)
    for attempt in range(int(os.environ.get("ARMC_TEST_CORRUPTIONS", 6))):
        damaged = bytearray(intact[: generator.randrange(1, len(intact))] if attempt % 2 else intact)
        for _ in range(0 if attempt % 2 else 3):
            damaged[generator.randrange(len(damaged))] = generator.randrange(256)
        Path(name).write_bytes(damaged)
        result = armc(*arguments)
        assert result.code in (0, 2), (attempt, result.stderr)
