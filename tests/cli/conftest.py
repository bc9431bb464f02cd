import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from .harness import armc


class Sorted(nn.Module):
    def forward(self, x):
        return x.sort().values


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _compiled_once(tmp_path_factory):
    torch.manual_seed(0)
    example = (torch.randn(1, 3, 8, 8),)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU(), nn.Conv2d(8, 4, 3)).eval()
    with contextlib.chdir(tmp_path_factory.mktemp("project")):
        torch.export.save(torch.export.export(model, example), "model.pt2")
        torch.export.save(torch.export.export(nn.Sequential(Sorted()), example), "sorted.pt2")
        np.savez("data.npz", torch.randn(8, 1, 3, 8, 8).numpy())
        armc("compile", "model.pt2", "--target", "ethos-u85", "--calib", "data.npz").succeeded()
        return Path.cwd()


@pytest.fixture
def project(_compiled_once, tmp_path):
    """The folder holds model.pt2, data.npz, their build for ethos-u85, and sorted.pt2, which no NPU can run."""
    shutil.copytree(_compiled_once, tmp_path, dirs_exist_ok=True)
