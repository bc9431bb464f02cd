import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import armc

from .harness import ROOT


def test_importing_armc_imports_no_torch():
    program = "import sys, armc; armc.compile, armc.load; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.usefixtures("project")
def test_a_path_and_an_exported_program_give_the_command_lines_bytes():
    for model in (Path("model.pt2"), torch.export.load("model.pt2")):
        assert armc.compile(model, target="ethos-u85", calibration="data.npz").pte == armc.load("model.pte").pte


def test_a_module_compiles_in_memory_and_runs():
    torch.manual_seed(0)
    model, samples = nn.Sequential(nn.Linear(8, 4), nn.LeakyReLU()), torch.randn(16, 1, 8)
    build = armc.compile(model, samples[0], target="ethos-u55", calibration=samples, max_sram=65536)
    (answers,) = armc.run(build, samples).values()
    assert np.abs(answers - model(samples).detach().numpy()).mean() < 0.02
    assert model.training
    assert not list(Path().iterdir())


@pytest.mark.usefixtures("project")
def test_errors_are_the_packages_own():
    with pytest.raises(armc.UnsupportedError) as refused:
        armc.check("sorted.pt2", target="ethos-u85")
    assert [refusal.origin.module for refusal in refused.value.refusals] == ["0"]
    with pytest.raises(armc.InputError, match="balanced, speed, size"):
        armc.compile("model.pt2", target="ethos-u85", optimize="fast")
    with pytest.raises(armc.InputError, match="input_shapes"):
        armc.compile("model.pt2", torch.zeros(1), target="ethos-u85")
    with pytest.raises(armc.InputError, match="--inputs"):
        armc.run("model.pte")


def test_the_example_in_the_docs_runs():
    names = {}
    exec((ROOT / "docs" / "python.md").read_text().split("```python")[1].split("```")[0], names)
    assert [array.shape for array in names["outputs"].values()] == [(32, 1, 8, 14, 14)]


def test_the_pte_counts_as_sram_only_where_it_lies_there():
    model, x = nn.Linear(256, 256), torch.randn(1, 256)
    shared = armc.compile(model, x, target="ethos-u85", memory_mode="Shared_Sram", max_sram="16K").manifest.estimate
    alone = armc.compile(model, x, target="ethos-u85").manifest.estimate
    assert shared.ram < 16 * 1024 < alone.flash < alone.ram
    with pytest.raises(armc.BudgetError, match="Shared_Sram keeps out of SRAM"):
        armc.compile(model, x, target="ethos-u85", max_sram="16K")
