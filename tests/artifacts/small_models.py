"""Models for the tests of the containers, each compiled once."""

import functools

import torch
from torch import nn

import armc


class Remembering(nn.Module):
    """Two states, one that starts from zeros and one that does not, and an input that it ignores."""

    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Linear(8, 8), nn.Linear(8, 4)
        self.register_buffer("hidden", torch.linspace(-1, 1, 8)[None])
        self.register_buffer("previous", torch.zeros(1, 8))

    def forward(self, ignored, x):
        hidden = torch.tanh(self.mix(x + self.previous) + self.hidden / 2)
        self.hidden.copy_(hidden)
        self.previous.copy_(x)
        return self.head(hidden), hidden.argmax(1)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 1, 1)

    def forward(self, x):
        x = self.stem(x).relu()
        return x + self.body(x)


@functools.cache
def model_and_samples(kind):
    """The samples are one stack for each input."""
    torch.manual_seed(0)
    shapes = {Remembering: [(40,), (1, 8)], Residual: [(1, 3, 12, 12)]}[kind]
    return kind().eval(), tuple(torch.randn(16, *shape) for shape in shapes)


def built(kind, container, target="ethos-u55"):
    return _built(kind, container, target)


@functools.cache
def _built(kind, container, target):
    model, samples = model_and_samples(kind)
    options = {"target": target, "container": container, "test_vectors": container == "c"}
    return armc.compile(model, tuple(x[0] for x in samples), calibration=samples, **options)
