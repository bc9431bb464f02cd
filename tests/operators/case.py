"""What a row of the operator table is made of."""

import copy
import math
import zlib
from functools import cached_property

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

SAMPLES = 4


def uniform(low, high, *shape):
    return lambda: torch.empty(shape).uniform_(low, high)


def integers(low, high, *shape, dtype=torch.int32):
    return lambda: torch.randint(low, high + 1, shape, dtype=dtype)


def indices(length, *shape):
    return integers(0, length - 1, *shape, dtype=torch.int64)


def flags(*shape):
    return lambda: torch.rand(shape) < 0.6


def distinct(*shape):
    """No two are equal, even in 8 bits, and none is near a whole number or a half."""
    count = math.prod(shape)
    return lambda: ((torch.randperm(count) - count // 2) / 4 + 0.125).reshape(shape)


def fixed(*shape):
    """A constant that looks random."""
    return (torch.arange(1.0, math.prod(shape) + 1) ** 2 * 0.37).sin().reshape(shape)


class Function(nn.Module):
    """`function(*layers, *inputs)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


class Case:
    """Each input is a shape to fill with normal noise, a function that draws it, or a list or dict of those.

    `slack` is how many dB below the usual an ill-conditioned case may be when its values are rounded.
    `refused` maps a variant to a phrase of its refusal. `only` names the variants that the case has a meaning for.
    """

    def __init__(self, name, model, *inputs, slack=0, refused=None, only=None):
        self.name, self.source, self.inputs = name, model, list(inputs)
        self.slack, self.refused, self.only = slack, refused or {}, only

    def __repr__(self):
        return self.name

    @cached_property
    @torch.no_grad()
    def model(self):
        torch.manual_seed(zlib.crc32(self.name.encode()))
        model = self.source if isinstance(self.source, nn.Module) else Function(self.source)
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var") or (name.endswith("weight") and tensor.dim() == 1):
                tensor.uniform_(0.5, 1.5)
            elif "weight" in name:
                tensor.normal_(0, tensor[0].numel() ** -0.5)
            elif "bias" in name or name.endswith("running_mean"):
                tensor.normal_(0, 0.2)
        return model.eval()

    @cached_property
    def samples(self):
        torch.manual_seed(zlib.crc32(self.name.encode()))

        def draw(spec):
            return spec() if callable(spec) else torch.randn(spec)

        return [tuple(tree_map(draw, self.inputs, is_leaf=lambda x: isinstance(x, tuple))) for _ in range(SAMPLES)]

    @cached_property
    def program(self):
        with torch.no_grad():
            return torch.export.export(copy.deepcopy(self.model), copy.deepcopy(self.samples[0]))

    @torch.no_grad()
    def eager(self, samples):
        """Each output, with consecutive calls along a new first axis."""
        model = copy.deepcopy(self.model)
        calls = [[y.clone() for y in tree_leaves(model(*copy.deepcopy(sample)))] for sample in samples]
        return [torch.stack(column) for column in zip(*calls, strict=True)]
