import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import FullyConnectedOptionsT
from emulator.tflite_models import Model

from armc.backends.ethos_u.targets import resolve_target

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


def dense_pair(folder):
    """One linear layer as a float and as an int8 .tflite, with samples."""
    rng = np.random.default_rng(0)
    weights, steps = rng.integers(-127, 128, (8, 32)), {"input": 0.03, "weight": 0.002, "output": 0.025}
    m = Model(rng, np.float32)
    x, y = m.tensor([1, 32], np.float32), m.tensor([1, 8], np.float32)
    m.graph.inputs.append(x.index)
    m.apply("FULLY_CONNECTED", [x, m.constant(weights * steps["weight"], np.float32)], y, FullyConnectedOptionsT())
    (folder / "dense.float.tflite").write_bytes(m.serialize(y))
    m = Model(rng, np.int8)
    x, y = m.input([1, 32], scale=steps["input"], zero_point=3), m.activation([1, 8], steps["output"], -2)
    bias = m.constant(np.zeros(8), scale=steps["input"] * steps["weight"])
    m.apply(
        "FULLY_CONNECTED", [x, m.constant(weights, np.int8, scale=steps["weight"]), bias], y, FullyConnectedOptionsT()
    )
    (folder / "dense.int8.tflite").write_bytes(m.serialize(y))
    np.savez(folder / "dense.npz", rng.standard_normal((16, 1, 32), np.float32))


def test_the_tflite_peer_is_judged_by_its_command_stream(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK)
    peer = runpy.run_path(str(BENCHMARK / "tflite_peer.py"))
    dense_pair(tmp_path)
    assert peer["models_in"](tmp_path) == ["dense"]
    peer["prepare"](tmp_path, tmp_path / "work" / "dense")
    figures = peer["measure"](tmp_path / "work" / "dense", tmp_path, resolve_target("ethos-u55"))
    assert 30 < figures["sqnr"] < 50 and figures["flash"] > 8 * 32 and figures["cycles"] > 0
    np.savez(tmp_path / "dense.npz", np.zeros((16, 32), np.float32))
    with pytest.raises(ValueError, match=r"of the shapes \[\(1, 32\)\]"):
        peer["models_in"](tmp_path)
