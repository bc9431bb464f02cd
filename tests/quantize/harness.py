"""Small models with a weakness each, and a measure of their builds that owes nothing to armc's own."""

import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import armc

# Without the 16 bits that a small model gets for free, which would hide how a large one fares.
AS_IF_LARGE = "options: {widen-tensors: {cheap: 0}}"


class Net(nn.Module):
    """`function(self, *inputs)` as a model that owns `layers`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(inputs, outputs, width=32):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


@torch.no_grad()
def with_outputs(model, samples, mean, std):
    """Rescales the last layer, as training on targets of that mean and spread would have."""
    y, last = model(samples).flatten(0, -2), model[-1]
    gain = torch.as_tensor(std) / y.std(0)
    last.weight *= gain[:, None]
    last.bias.copy_((last.bias - y.mean(0)) * gain + torch.as_tensor(mean))
    return model


def rows(samples):
    """From one tensor per input, with the samples along the first axis."""
    return list(zip(*tree_leaves(samples), strict=True))


def compiled(model, samples, profile=AS_IF_LARGE, target="tosa-int", **options):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "profile.yaml")).write_text(profile)
        calibration = rows(samples)
        return armc.compile(
            model.eval(), calibration[0], target=target, calibration=calibration, profile=path, **options
        )


def answers(build, samples):
    return [torch.from_numpy(y) for y in armc.run(build, rows(samples)).values()]


@torch.no_grad()
def in_float(model, samples):
    calls = [[y.clone() for y in tree_leaves(model(*sample))] for sample in rows(samples)]
    return [torch.stack(column) for column in zip(*calls, strict=True)]


def compare(model, samples, count=128, **options):
    """The build from the first samples, and its first output and the float model's on the others."""
    build = compiled(model, [x[:count] for x in tree_leaves(samples)], **options)
    unseen = [x[count:] for x in tree_leaves(samples)]
    return build, answers(build, unseen)[0], in_float(model, unseen)[0]


def decibels(actual, expected):
    actual, expected = actual.double(), expected.double()
    return float(10 * ((expected - expected.mean(0)).square().sum() / (actual - expected).square().sum()).log10())
