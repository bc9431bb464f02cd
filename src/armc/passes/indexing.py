"""Reading and writing by index. All of it comes down to index_select."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.errors import CannotLowerError
from armc.graph.primitives import VIEWS, shrunk
from armc.graph.symbol import arguments, aten, is_constant, shape_of, tensor_of
from armc.registry import decomposes, rewrites

_MAX_SLICES = 32  # beyond this many copies one GATHER is cheaper


def _positions(x: Tensor) -> Tensor:
    return torch.arange(x.numel()).reshape(x.shape)


def _take(x: Tensor, positions: Tensor) -> Tensor:
    return x.reshape(-1).index_select(0, positions.reshape(-1)).reshape(positions.shape)


@decomposes(aten.index_select)
def index_to_slices(x: Tensor, dim: int, index: Tensor) -> Tensor | None:
    """index_select with constant indices -> slices, cat"""
    if x.dim() == 0:
        return x
    if dim < 0 or index.dim() != 1:
        return x.index_select(dim % x.dim(), index.reshape(-1))
    if not is_constant(index):
        return None
    steps = index.diff()
    if len(steps) > 1 and steps[0] > 0 and bool((steps == steps[0]).all()):
        return aten.slice(x, dim, int(index[0]), int(index[-1]) + 1, int(steps[0]))
    cuts = [0, *(steps.ne(1).nonzero().flatten() + 1).tolist(), len(index)]
    if len(cuts) > _MAX_SLICES + 1:
        return None
    return torch.cat([x.narrow(dim, int(index[start]), end - start) for start, end in itertools.pairwise(cuts)], dim)


@decomposes(aten.embedding)
def decompose_embedding(rows: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """embedding -> index_select"""
    return rows.index_select(0, indices.reshape(-1)).reshape(*indices.shape, rows.shape[1])


def _unexpanded(index: Any) -> Tensor:
    """Indices with length 1 along every axis that they were only expanded over."""
    if is_constant(index):
        return shrunk(index)
    source, moves = index.node, []
    while source.target in (*VIEWS, aten.expand.default):
        moves.append(source)
        source = source.args[0]
    positions = _positions(tensor_of(source))
    for move in reversed(moves):
        positions = move.target(positions, move.args[1])
    positions = shrunk(positions)
    is_in_order = torch.equal(positions.flatten(), torch.arange(math.prod(shape_of(source))))
    return tensor_of(source).reshape(positions.shape) if is_in_order else index


@decomposes(aten.gather)
def decompose_gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    """gather -> index_select, of whole rows where the indices are expanded"""
    if x.dim() == 0:
        return x.expand(index.shape)
    dim, shape, index = dim % x.dim(), index.shape, _unexpanded(index.reshape(index.shape or [1]))
    x = x[tuple(slice(None if axis == dim else length) for axis, length in enumerate(shape))]
    whole = [axis for axis in range(x.dim()) if axis != dim and index.shape[axis] == 1]
    last = list(range(x.dim() - len(whole), x.dim()))
    rows, index = x.movedim(whole, last), index.movedim(whole, last)
    dim, outer = dim - sum(axis < dim for axis in whole), rows.shape[: x.dim() - len(whole)]
    index = index.reshape(index.shape[: len(outer)])
    starts = torch.arange(math.prod(outer)).reshape(outer).gather(dim, torch.zeros(index.shape, dtype=torch.int64))
    picked = rows.flatten(0, len(outer) - 1).index_select(0, (index * math.prod(outer[dim + 1 :]) + starts).flatten())
    return picked.unflatten(0, index.shape).movedim(last, whole).expand(shape or [1]).reshape(shape)


@decomposes(aten.index, aten._unsafe_index)
def decompose_index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """x[indices] -> index_select"""
    chosen = {dim: index for dim, index in enumerate(indices) if index is not None}
    dims, flat = list(chosen), torch.tensor(0)
    for dim, index in chosen.items():
        flat = flat * x.shape[dim] + torch.where(index < 0, index + x.shape[dim], index)
    # The indexed axes keep their place if they are adjacent, and otherwise come first.
    first = dims[0] if dims == list(range(dims[0], dims[-1] + 1)) else 0
    x = x.movedim(dims, list(range(first, first + len(dims)))).flatten(first, first + len(dims) - 1)
    return x.index_select(first, flat.reshape(-1)).reshape((*x.shape[:first], *flat.shape, *x.shape[first + 1 :]))


@rewrites("aten", aten.as_strided, aten.diagonal, aten.take)
def rearrange_by_index(node: Any) -> Tensor:
    """as_strided, diagonal, take -> index_select"""
    x, *rest = arguments(node)
    return _take(x, node.target(_positions(x), *rest) if node.target is not aten.take.default else rest[0] % x.numel())


@decomposes(aten.slice_scatter)
def decompose_slice_scatter(x: Tensor, new: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    """slice_scatter -> cat, constant indexing"""
    window = range(x.shape[dim])[start:end:step]
    if step > 1:
        return x.index_copy(dim, torch.tensor(window, dtype=torch.int64), new)
    return torch.cat([aten.slice(x, dim, 0, window.start), new, aten.slice(x, dim, window.start + len(window))], dim)


@decomposes(aten.select_scatter)
def decompose_select_scatter(x: Tensor, new: Tensor, dim: int, index: int) -> Tensor:
    """select_scatter -> slice_scatter"""
    index %= x.shape[dim]
    return x.slice_scatter(new.unsqueeze(dim), dim, index, index + 1)


@decomposes(aten.index_copy)
def decompose_index_copy(x: Tensor, dim: int, index: Tensor, new: Tensor) -> Tensor:
    """index_copy -> index_select from the old and the new rows"""
    if x.dim() == 0:
        return new.reshape(())
    length, index = x.shape[dim], index.reshape(-1)
    if is_constant(index):
        sources = torch.arange(length).index_copy(0, index, length + torch.arange(len(index)))
    else:  # the last write wins
        sources = torch.arange(length)
        for position in range(len(index)):
            sources = torch.where(index[position] == torch.arange(length), length + position, sources)
    return torch.cat([x, new], dim).index_select(dim, sources)


def _put(x: Tensor, positions: Tensor, new: Tensor, accumulate: bool) -> Tensor:
    positions, new = positions.reshape(-1), new.to(x.dtype).expand(positions.shape).reshape(-1)
    if not accumulate:
        return x.reshape(-1).index_copy(0, positions, new).reshape(x.shape)
    if x.numel() * len(positions) > 1 << 22:
        raise CannotLowerError(f"adding {len(positions)} values into {x.numel()} places needs over 4M products")
    hits = (torch.arange(x.numel())[:, None] == positions).to(x.dtype)
    return x + (hits * new).sum(1).reshape(x.shape)


@decomposes(aten.index_put)
def decompose_index_put(x: Tensor, indices: list[Tensor | None], new: Tensor, accumulate: bool) -> Tensor:
    """index_put -> where, or index_copy"""
    chosen = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, index = chosen[0]
    if index.dtype is torch.bool and len(chosen) == 1 and new.numel() == 1:
        mask = index.reshape(*index.shape, *[1] * (x.dim() - dim - index.dim()))
        return torch.where(mask, x + new.reshape(()) if accumulate else new.reshape(()), x)
    if len(chosen) == index.dim() == 1 and index.dtype is not torch.bool and not accumulate:
        rows = new.expand(*x.shape[:dim], len(index), *x.shape[dim + 1 :])
        return x.index_copy(dim, torch.where(index < 0, index + x.shape[dim], index), rows)
    return _put(x, aten.index(_positions(x), indices), new, accumulate)


@rewrites("aten", aten.scatter.src, aten.scatter.value, aten.scatter_add)
def decompose_scatter(node: Node) -> Tensor:
    """scatter, scatter_add -> index_copy"""
    x, dim, index, new = arguments(node)
    new = new[tuple(map(slice, index.shape))] if isinstance(new, Tensor) else torch.tensor(new)
    result = _put(x, _positions(x).gather(dim, index), new, node.target is aten.scatter_add.default)
    return result.reshape(shape_of(node))
