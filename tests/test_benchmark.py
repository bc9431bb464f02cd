import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[1] / "benchmark"


def test_one_model_is_measured_from_its_artifacts(tmp_path):
    options = ["autoencoder", "--target", "ethos-u85", "--memory-mode", "Sram_Only", "--no-peer", "--json", "rows.json"]
    table = subprocess.check_output([sys.executable, BENCHMARK / "run.py", *options], cwd=tmp_path, text=True)
    (row,) = json.loads((tmp_path / "rows.json").read_text())
    ours = row["armc"]
    assert (ours["partitions"], ours["cpu_ops"]) == (1, 0) and ours["sqnr"] > 15 and ours["sram"] > ours["flash"]
    assert f"| autoencoder | u85-256 Sram_Only | {ours['cycles'] / 1000:.1f} |" in table

    rows = [row | {"peer": ours | {"cycles": factor * ours["cycles"], "cpu_ops": 3}} for factor in (2, 8)]
    table = runpy.run_path(str(BENCHMARK / "table.py"))["markdown"]([*rows, row | {"peer": {"failed": "why"}}])
    assert "| **4.00x** | **1.00x** |" in table and "3 CPU operators" in table and "the peer fails (why)" in table


def test_pictures_are_labelled_by_name_and_never_both_calibrated_on_and_judged(tmp_path):
    suite = runpy.run_path(str(BENCHMARK / "suite.py"))
    for label in range(100):
        (tmp_path / f"{label}.jpg").touch()
    calibration, evaluation = suite["split"](suite["labelled_pictures"](tmp_path), 50)
    assert (len(calibration), len(evaluation), len({*calibration, *evaluation})) == (32, 50, 82)
    assert all(path.stem == str(label) for path, label in evaluation)
    (tmp_path / "cat.jpg").touch()
    with pytest.raises(ValueError, match="named 0 to 999"):
        suite["labelled_pictures"](tmp_path)
