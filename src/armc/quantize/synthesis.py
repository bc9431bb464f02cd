"""Calibration inputs for when the user gives none."""

from collections.abc import Sequence

import torch
from torch import Tensor

from armc.quantize.calibration import Sample

_COUNT = 16


def random_samples(example: Sample, names: Sequence[str], is_real: bool) -> tuple[list[Sample], list[str]]:
    """The example and random inputs like it, and sentences that say what was assumed."""
    generator = torch.Generator().manual_seed(0)
    columns, notes = [], []
    for x, name in zip(example, names, strict=True):
        column, note = _like(x, is_real and x.numel() > 0 and bool(x.min() < x.max()), generator)
        columns.append(column)
        notes.append(f"Input {name} was assumed to be {note}.")
    return list(zip(*columns, strict=True)) or [()], notes


def _like(x: Tensor, is_telling: bool, generator: torch.Generator) -> tuple[list[Tensor], str]:
    if is_telling or not x.is_floating_point():
        draws = [x.flatten()[torch.randint(x.numel(), x.shape, generator=generator)] for _ in range(_COUNT - 1)]
        return [x, *draws], f"like its example, from {x.min().item():.3g} to {x.max().item():.3g}"
    return [torch.randn(x.shape, generator=generator) for _ in range(_COUNT)], "normal, with mean 0 and deviation 1"
