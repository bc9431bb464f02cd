"""Compiling without data."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import armc

DIGITS = Path(__file__).parents[2] / "examples" / "digits"


def settled(model, data):
    """The model with the batch-norm statistics of the data."""
    for norm in model.modules():
        norm.momentum = 1.0
    model.train()(data)
    return model.eval()


def test_the_example_keeps_its_accuracy_and_its_bytes():
    build, again = (armc.compile(DIGITS / "model.py", target="ethos-u55") for _ in range(2))
    assert build.manifest == again.manifest
    assert (build.manifest.quantization.data, build.manifest.quantization.coarseness) == ("synthetic", None)
    assert any("assumed to range from" in note for note in build.manifest.notes)
    assert any("not measured" in note for note in build.manifest.notes)
    answers = armc.run(build, DIGITS / "test.npz")["output_0"][:, 0].argmax(1)
    assert (answers == np.load(DIGITS / "labels.npy")).mean() > 0.98


MODELS = {
    "pixels": (lambda: [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()], (3, 80, 72), 255.0),
    "fixed size": (lambda: [nn.Flatten(), nn.Linear(66 * 66, 32), nn.BatchNorm1d(32)], (1, 66, 66), 5.0),
    "signal": (lambda: [nn.Conv1d(2, 8, 3), nn.BatchNorm1d(8), nn.SiLU()], (2, 40), 0.01),
    "features": (lambda: [nn.Linear(12, 16), nn.BatchNorm1d(16)], (12,), 30.0),
}


@pytest.mark.parametrize("case", MODELS)
def test_the_statistics_outrank_the_example(case):
    torch.manual_seed(0)
    layers, shape, peak = MODELS[case]
    data = torch.rand(64, *shape) * peak
    model = settled(nn.Sequential(*layers()), data)
    build = armc.compile(model, (torch.randn(1, *shape),), target="tosa-int")
    expected = model(data[:8]).detach().numpy()
    error = armc.run(build, data[:8, None])["output_0"][:, 0] - expected
    assert build.manifest.quantization.data == "synthetic"
    assert 10 * np.log10(np.square(expected).sum() / np.square(error).sum()) > 25


def test_untrained_batch_norms_say_nothing():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
    manifest = armc.compile(model, (torch.zeros(1, 3, 8, 8),), target="ethos-u85").manifest
    assert (manifest.quantization.data, manifest.quantization.coarseness) == ("random", None)
    assert any("not measured" in note for note in manifest.notes)
