"""The trained example model, and measures of its builds that owe nothing to armc's own."""

import runpy
from functools import cache
from pathlib import Path

import numpy as np
import torch

import armc

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
MODEL = runpy.run_path(str(DIGITS / "model.py"))["model"]()
CALIBRATION = torch.from_numpy(next(iter(np.load(DIGITS / "calibration.npz").values())))
UNSEEN = torch.from_numpy(next(iter(np.load(DIGITS / "test.npz").values())))
LABELS = np.load(DIGITS / "labels.npy")  # of UNSEEN


def compiled(model=MODEL, samples=CALIBRATION, **options):
    options = {"calibration": samples.numpy(), "target": "ethos-u55"} | options
    return armc.compile(model.eval(), (samples[0].clone(),), **options)


@cache
def exact():
    return compiled()


def answers(build, samples=UNSEEN):
    return torch.from_numpy(next(iter(armc.run(build, samples.numpy()).values())))


@torch.no_grad()
def decibels(build, model=MODEL, samples=UNSEEN):
    expected = torch.stack([model(x) for x in samples])
    noise = (answers(build, samples) - expected).square().sum()
    return 10 * ((expected - expected.mean(0)).square().sum() / noise).log10().item()
