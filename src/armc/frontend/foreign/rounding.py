"""Quantized tensors as real values that end in a Q/DQ pair, and operators whose inner steps a file gives no scale."""

from typing import Any

import torch
from torch import Tensor

from armc.graph.given import OPS, Grid
from armc.graph.symbol import Symbol

_FEW_CLASSES = 32
_LARGEST_SUM = 512  # of a softmax's powers: beyond it, every probability rounds to zero in 8 bits


def grid_for(scale: float, zero_point: int, dtype: torch.dtype) -> Grid:
    return Grid(float(scale), int(zero_point), torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def rounded(x: Tensor, grid: Grid | None) -> Tensor:
    if grid is None:
        return x
    scale, zero_point, low, high = grid
    shift = 128 if (low, high) == (0, 255) else 0  # so that a change from uint8 to int8 is no change of grid
    arguments = (scale, zero_point - shift, low - shift, high - shift, torch.int32)
    return OPS.dequantize_per_tensor.default(OPS.quantize_per_tensor.default(x, *arguments), *arguments)


def to_integers(x: Tensor, grid: Grid) -> Tensor:
    """Whole numbers, still as floats."""
    return ((x / grid.scale).round() + grid.zero_point).clamp(grid.low, grid.high)


def to_real(integers: Tensor, grid: Grid) -> Tensor:
    return (integers.float() - grid.zero_point) * grid.scale


def grid_of(x: Tensor) -> Grid | None:
    """That of a tensor that was rounded, and since then at most viewed."""
    if not isinstance(x, Symbol):
        return None
    node: Any = x.node
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return Grid(*node.args[1:5]) if node.target is OPS.dequantize_per_tensor.default else None


def largest(x: Tensor) -> float | None:
    """The magnitude that a constant or quantized tensor cannot exceed."""
    if not isinstance(x, Symbol):
        return x.abs().max().item()
    grid = grid_of(x)
    return None if grid is None else max(grid.high - grid.zero_point, grid.zero_point - grid.low) * grid.scale


def in_16_bits(x: Tensor, bound: float) -> Tensor:
    return rounded(x, grid_for(torch.tensor(bound / 32767).item(), 0, torch.int16))


def finer(y: Tensor, x: Tensor, gain: float = 1) -> Tensor:
    """If `x` is quantized, gives 16 bits to a step `y` that is at most `gain` times as large."""
    return in_16_bits(y, gain * bound) if grid_of(x) and (bound := largest(x)) else y


def softmax(x: Tensor, dim: int, beta: float = 1) -> Tensor:
    """If `x` is quantized, each step has a scale that holds for any input, so none needs data."""
    grid = grid_of(x)
    if grid is None or x.shape[dim] == 1:
        return (x * beta).softmax(dim)
    below, span = x - x.amax(dim, True), grid.high - grid.low
    if span < 256:
        below = rounded(below, grid_for(grid.scale, 127, torch.int8))
    else:
        below = in_16_bits(below, min(span * grid.scale, 16 / beta))
    shares = in_16_bits((below * beta).exp(), 1)
    if x.shape[dim] <= _FEW_CLASSES:
        return _normalized(shares, dim, x.shape[dim])
    # A table of 1 / sum over a wide range is coarse near 1. Dividing by the new sum makes up for that.
    return _normalized(in_16_bits(_normalized(shares, dim, min(x.shape[dim], _LARGEST_SUM)), 2), dim, 4)


def _normalized(x: Tensor, dim: int, largest_sum: float) -> Tensor:
    total = in_16_bits(x.sum(dim, True), largest_sum)
    return x * in_16_bits(total.clamp(min=0.5).reciprocal(), 2)


def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    if isinstance(slopes, Symbol):
        return x.clamp(min=0) + x.clamp(max=0) * slopes
    if (slopes <= 1).all():
        return torch.maximum(x, x * slopes)
    above, below = (rounded(part, grid_of(x)) for part in (x.clamp(min=0), x.clamp(max=0)))
    return above + finer(below * slopes, x, slopes.abs().max().item())
