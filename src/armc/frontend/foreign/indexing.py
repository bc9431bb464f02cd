"""Indexing as NumPy, ONNX and TensorFlow define it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from armc.graph.symbol import aten, is_constant


def sliced(x: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
    """A Python slice, whose step may be negative."""
    window = range(x.shape[axis])[start:end:step]
    if not window:
        return aten.slice(x, axis, 0, 0)
    ordered = window if step > 0 else window[::-1]
    if len(ordered) < x.shape[axis]:
        x = aten.slice(x, axis, ordered[0], ordered[-1] + 1, min(abs(step), x.shape[axis]))
    return x if step > 0 else x.flip(axis)


def gathered(x: Tensor, axis: int, indices: Tensor, may_be_negative: bool = True) -> Tensor:
    """`numpy.take`."""
    axis %= x.dim()
    rows = x.index_select(axis, (wrapped(indices, x.shape[axis]) if may_be_negative else indices.long()).reshape(-1))
    return rows.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def wrapped(indices: Tensor, size: int) -> Tensor:
    """Negative indices count from the end."""
    indices = indices.long()
    if is_constant(indices):
        return torch.where(indices < 0, indices + size, indices)
    return indices + (indices >> 31 & size)


def columns(indices: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    """For indices whose last axis has one entry for each of the first axes of a shape."""
    return tuple(map(wrapped, indices.unbind(-1), shape, strict=False))


def gathered_by_tuples(x: Tensor, indices: Tensor) -> Tensor:
    return aten.index(x, columns(indices, x.shape))


def running_sum(x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    x = x.flip(axis) if reverse else x
    sums = x.cumsum(axis).to(x.dtype)
    if exclusive:
        first = torch.zeros(x.narrow(axis, 0, 1).shape, dtype=x.dtype)
        sums = torch.cat([first, sliced(sums, axis, 0, -1, 1)], axis)
    return sums.flip(axis) if reverse else sums


def pieces(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    return [sliced(x, axis, sum(sizes[:at]), sum(sizes[: at + 1]), 1) for at in range(len(sizes))]


def one_hot(indices: Tensor, depth: int, on: Tensor, off: Tensor, axis: int) -> Tensor:
    return torch.where(indices[..., None] == torch.arange(depth), on, off).movedim(-1, axis)


def depth_to_space(x: Tensor, block: int) -> Tensor:
    """Channels first. Unlike in `pixel_shuffle`, the place in a block is the outer part of a channel's number."""
    return torch.pixel_shuffle(x.unflatten(1, (block**2, -1)).transpose(1, 2).flatten(1, 2), block)


def space_to_depth(x: Tensor, block: int) -> Tensor:
    return torch.pixel_unshuffle(x, block).unflatten(1, (-1, block**2)).transpose(1, 2).flatten(1, 2)
