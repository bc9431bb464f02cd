import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from armc.pipeline.catalog import builtin_passes

from .harness import DIGITS, ROOT, armc

pytestmark = pytest.mark.usefixtures("project")
COMPILE = ("compile", "model.pt2", "--target", "ethos-u85", "--calib", "data.npz")


def first_array(path):
    with np.load(path) as arrays:
        return arrays[arrays.files[0]]


def test_the_ci_script_builds_the_example_and_holds_it_to_a_baseline():
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    armc("compile", DIGITS / "model.py", "--board", "corstone-300", "--calib", DIGITS / "calibration.npz").succeeded()
    command = [ROOT / "scripts" / "ci-example.sh", "new build", "model.pte"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert Path("new build/digits.pte").read_bytes() == Path("model.pte").read_bytes()
    assert "digits_output0_test[10]" in Path("new build/digits.h").read_text()
    answers = first_array("new build/answers.npz").argmax(-1).ravel()
    assert (answers == np.load(DIGITS / "labels.npy")).mean() > 0.98


def test_the_report_says_what_was_done_and_what_it_costs():
    report = armc(*COMPILE, "--layers").succeeded().stdout
    manifest = json.loads(Path("model.json").read_text())
    expected = ["decompose-silu", "channels last", f"{manifest['estimate']['cycles']:,}", "SRAM", "dB SQNR", "Layers"]
    assert [word for word in expected if word not in report] == []
    assert report.endswith("Wrote model.pte, model.tosa, model.json\n")
    assert "\x1b" not in report


def test_json_is_the_saved_manifest():
    assert armc(*COMPILE, "-o", "out/", "--json").json() == json.loads(Path("out/model.json").read_text())


def test_a_tosa_target_stops_at_the_tosa_file_and_runs():
    assert armc("compile", "model.pt2", "--target", "TOSA-1.0+FP", "-o", "out/fp.pte", "-q").succeeded().data == b""
    assert sorted(os.listdir("out")) == ["fp.json", "fp.tosa"]
    armc("run", "out/fp.tosa", "--inputs", "data.npz", "-o", "answers.npz").succeeded()
    expected = torch.export.load("model.pt2").module()(torch.from_numpy(first_array("data.npz")[0]))
    np.testing.assert_allclose(first_array("answers.npz")[0], expected.detach(), atol=1e-5)


def test_a_saved_profile_rebuilds_the_same_bytes():
    armc(*COMPILE, "--min-sqnr", "15", "--save-profile", "saved.yaml", "-o", "first.pte").succeeded()
    armc(*COMPILE, "--profile", "saved.yaml", "-o", "second.pte").succeeded()
    assert Path("first.pte").read_bytes() == Path("second.pte").read_bytes() != Path("model.pte").read_bytes()


def test_dump_writes_the_graphs():
    armc(*COMPILE, "--dump", "graphs").succeeded()
    dumps = [path.read_text() for path in Path("graphs").iterdir()]
    assert any("conv2d" in dump for dump in dumps)
    assert any("CONV2D" in dump for dump in dumps)


def test_pictures_are_normalised_as_the_options_say():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    os.mkdir("pictures")
    for index, picture in enumerate(pixels):
        Image.fromarray(picture).save(f"pictures/{index}.png")
    np.save("same.npy", ((pixels / np.float32(255) - np.float32([0.5, 0.25, 0])) / 0.5).transpose(0, 3, 1, 2))
    armc("run", "model.pte", "--inputs", "pictures", "-o", "a.npz").refused(2, "--mean")
    armc(
        "run", "model.pte", "--inputs", "pictures", "--mean", "[0.5, 0.25, 0]", "--std", "0.5", "-o", "a.npz"
    ).succeeded()
    outputs = armc("run", "model.pte", "--inputs", "same.npy", "-o", "b.npz", "--json").json()["outputs"]
    assert [output["shape"] for output in outputs] == [[2, 1, 4, 4, 4]]
    assert Path("a.npz").read_bytes() == Path("b.npz").read_bytes()


def test_run_refuses_a_tosa_file_from_another_build():
    Path("model.tosa").write_bytes(b"another graph")
    armc("run", "model.pte", "--inputs", "data.npz", "-o", "out.npz").refused(2, "model.tosa does not belong")


def test_check_names_the_operator_its_module_and_its_line():
    assert armc("check", "model.pt2", "--target", "Ethos-U55", "--json").json()["supported"]
    result = armc("check", "sorted.pt2", "--target", "ethos-u55", "--json").refused(3, "sort", "conftest.py:")
    assert [refusal["module"] for refusal in json.loads(result.data)["refusals"]] == ["0"]


def test_inspect_needs_only_the_pte():
    (method,) = armc("inspect", "-", "--json", stdin="model.pte").json()["methods"]
    assert method["inputs"][0]["shape"] == [1, 8, 8, 3]
    assert "ethos-u85-256" in armc("inspect", "model.pte").succeeded().stdout
    armc("inspect", "data.npz").refused(2, "not an ExecuTorch .pte")


def test_diff_fails_on_a_regression_only_if_asked():
    armc(*COMPILE, "--profile", "int16", "-o", "wide.pte").succeeded()
    assert "worse" in armc("diff", "model.pte", "wide.pte").succeeded().stdout
    result = armc("diff", "model.pte", "wide.pte", "--fail-on-regression", "--json").refused(4, "RAM")
    assert "RAM" in json.loads(result.data)["regressions"]
    armc("diff", "model.pte", "model.json", "--fail-on-regression").succeeded()


def test_passes_lists_every_pass_with_its_profiles():
    rows = {row["name"]: row for row in armc("passes", "--list", "--json").json()}
    assert rows.keys() == builtin_passes().keys()
    assert rows["decompose-silu"]["profiles"] == ["tosa-fp", "tosa-int", "u55", "u65", "u85"]
    assert rows.keys() <= set(armc("passes", "--list").succeeded().stdout.split())


def test_targets_lists_targets_and_boards():
    listed = armc("targets", "--json").json()
    names = {row["name"] for row in listed["targets"] + listed["boards"]}
    assert {"ethos-u55-32", "tosa-fp", "corstone-300"} <= names
    assert names <= set(armc("targets").succeeded().stdout.replace(",", "").split())


def test_ops_lists_what_the_target_runs():
    rows = armc("ops", "--target", "ethos-u55", "--json").json()
    assert any("conv2d" in row["name"] and row["supported"] for row in rows)
    assert "conv2d" in armc("ops", "--target", "ethos-u55").succeeded().stdout


@pytest.mark.parametrize(
    "arguments", ["--help", "passes --list", "targets", "inspect model.pte", "diff model.pte model.pte", "compile x"]
)
def test_commands_that_need_no_torch_import_none(arguments):
    command = [sys.executable, "-X", "importtime", "-c", "from armc.cli import main; main()", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (2 if arguments == "compile x" else 0)
    assert "typer" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("", "--target"),
        ("-t ethos-u58", "did you mean"),
        ("-t ethos-u85 --max-sram lots", "512K"),
        ("-t ethos-u85 --min-sqnr nan", "--min-sqnr"),
        ("-t ethos-u85 --mean red", "--mean"),
        ("-t ethos-u85 --io int", "native"),
        ("-t ethos-u85 --qat-steps 5", "--calib"),
        ("-t ethos-u85 --test-vectors", "--header"),
        ("-t ethos-u85 --profile int61", "int16"),
        ("-t ethos-u85 -o - --json", "stdout"),
        ("-t tosa-int --header model.h", "Ethos-U"),
    ],
)
def test_bad_options_name_the_remedy(options, remedy):
    assert armc("compile", "model.pt2", *options.split()).refused(2, remedy).data == b""


def test_the_profile_and_the_pass_in_the_docs_work():
    page = (ROOT / "docs" / "profiles.md").read_text()
    for language, name in (("yaml", "mine.yaml"), ("python", "my_passes.py")):
        Path(name).write_text(page.split(f"```{language}")[1].split("```")[0])
    Path("soft.py").write_text("import torch\nmodel = torch.nn.Sequential()\nmodel.classifier = torch.nn.Softplus()\n")
    manifest = armc("compile", "soft.py", "--input-shape", "1,4", "-t", "tosa-int", "--profile", "mine.yaml", "--json")
    assert "decompose-softplus-plainly" in [applied["name"] for applied in manifest.json()["passes"]]
