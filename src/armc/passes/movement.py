"""Operators that only move data."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.errors import CannotLowerError
from armc.graph.symbol import arguments, aten, dtype_of, shape_of, tensor_of
from armc.registry import decomposes, rewrites

_FEW_COPIES = 4
_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)


@rewrites("aten", aten.clone, aten.alias, aten.detach, aten.contiguous, aten.lift_fresh_copy, *_DROPOUTS)
def remove_identities(node: Any) -> Tensor:
    """clone, detach, contiguous, dropout -> nothing"""
    if node.target.overloadpacket in _DROPOUTS and node.args[1] and node.args[2]:
        raise CannotLowerError("dropout is in training mode; call model.eval() before exporting")
    return arguments(node)[0]


@rewrites(
    "aten",
    aten.view.default,
    aten._unsafe_view,
    aten.view_as,
    aten.flatten,
    aten.unflatten,
    aten.squeeze,
    aten.unsqueeze,
)
def views_to_reshape(node: Node) -> Tensor:
    """view, flatten, squeeze, unsqueeze -> reshape"""
    return arguments(node)[0].reshape(shape_of(node))


@decomposes(aten.transpose, aten.t)
def transpose_to_permute(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    """transpose -> permute"""
    order = list(range(x.dim()))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@rewrites("aten", aten.reshape, aten.permute, aten.expand, aten.slice.Tensor, aten.flip, aten.cat, aten.constant_pad_nd)
def simplify_movement(node: Node) -> Tensor | None:
    """repeated, empty or negatively indexed data movement -> its plainest form"""
    x, *rest = arguments(node)
    shape = shape_of(node)
    if node.target is aten.cat.default:
        return _simplify_cat(node, x, rest[0])
    source: Any = node.args[0]
    if node.target is aten.flip.default:
        dims = sorted(dim % x.dim() for dim in rest[0] if x.dim() and x.shape[dim] > 1)
        return x if not dims else x.flip(dims) if dims != list(rest[0]) else None
    if node.target is aten.constant_pad_nd.default:
        return _simplify_pad(x, *rest)
    if node.target is aten.permute.default:
        order = [dim % x.dim() for dim in rest[0]]
        moved = [dim for dim in order if x.shape[dim] > 1]
        if moved == sorted(moved):
            return x.reshape(shape)
        if source.target is aten.permute.default:
            return tensor_of(source.args[0]).permute([source.args[1][dim] for dim in order])
        return x.permute(order) if order != list(rest[0]) else None
    if x.shape == shape:
        return x
    if node.target is aten.slice.Tensor:
        dim = rest[0] % x.dim()
        window = range(x.shape[dim])[slice(*rest[1:])]
        bounds = [dim, window.start, window[-1] + 1, window.step if len(window) > 1 else 1] if window else rest
        return aten.slice(x, *bounds) if bounds != rest else None
    if node.target is aten.expand.default and x.numel() != math.prod(shape):
        aligned = x if x.dim() == len(shape) else x.reshape(*[1] * (len(shape) - x.dim()), *x.shape)
        return aligned.expand(shape) if aligned is not x or tuple(rest[0]) != shape else None
    if source.target is aten.reshape.default:
        return tensor_of(source.args[0]).reshape(shape)
    return x.reshape(shape) if node.target is aten.expand.default or tuple(rest[0]) != shape else None


def _simplify_cat(node: Node, pieces: list[Tensor], dim: int) -> Tensor | None:
    dtype, rank = dtype_of(node), len(shape_of(node))
    kept = [piece for piece in pieces if piece.numel()]
    if not kept or (len(kept) == len(pieces) > 1 and dim >= 0 and all(piece.dtype is dtype for piece in kept)):
        return None
    return kept[0] if len(kept) == 1 else torch.cat([piece.to(dtype) for piece in kept], dim % rank)


def _simplify_pad(x: Tensor, amounts: Sequence[int], value: float) -> Tensor | None:
    if min(amounts, default=0) >= 0:
        return None if any(amounts) else x
    x = aten.constant_pad_nd(x, [max(amount, 0) for amount in amounts], value)
    for index, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        x = aten.slice(x, -1 - index, max(-before, 0), x.shape[-1 - index] + min(after, 0))
    return x


@decomposes(aten.select)
def decompose_select(x: Tensor, dim: int, index: int) -> Tensor:
    """select -> slice, reshape"""
    return x.narrow(dim, index, 1).squeeze(dim)


@rewrites("aten", aten.split, aten.split_with_sizes, aten.chunk, aten.unbind, aten.unsafe_split, aten.unsafe_chunk)
def decompose_split(node: Node) -> list[Tensor]:
    """split, chunk, unbind -> slices"""
    x, *_, dim = arguments(node)
    pieces, start = [], 0
    for piece in node.meta["val"]:
        length = piece.shape[dim] if piece.dim() == x.dim() else 1
        pieces.append(aten.slice(x, dim, start, start + length).reshape(piece.shape))
        start += length
    return pieces


@decomposes(aten.stack)
def decompose_stack(pieces: list[Tensor], dim: int) -> Tensor:
    """stack -> reshape, cat"""
    return torch.cat([piece.unsqueeze(dim) for piece in pieces], dim)


@decomposes(aten.repeat)
def decompose_repeat(x: Tensor, counts: list[int]) -> Tensor:
    """repeat -> expand, reshape"""
    x = x.reshape(*[1] * (len(counts) - x.dim()), *x.shape) if counts else x
    for dim, count in enumerate(counts):
        x = x.unsqueeze(dim).expand(*x.shape[:dim], count, *x.shape[dim:]).flatten(dim, dim + 1)
    return x


@decomposes(aten.repeat_interleave.self_int)
def decompose_repeat_interleave(x: Tensor, count: int, dim: int | None, **_: Any) -> Tensor:
    """repeat_interleave -> expand, reshape"""
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim % x.dim())
    return x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], count, *x.shape[dim + 1 :]).flatten(dim, dim + 1)


@decomposes(aten.roll)
def decompose_roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    """roll -> slices, cat"""
    if not dims:
        return x.reshape(-1).roll(shifts, 0).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = torch.cat([aten.slice(x, dim, cut), aten.slice(x, dim, 0, cut)], dim)
    return x


@decomposes(aten.pad)
def decompose_pad(x: Tensor, amounts: list[int], mode: str, value: float | None) -> Tensor:
    """reflecting, replicating and circular padding -> constant indexing, or flipped slices"""
    if mode == "constant":
        return aten.constant_pad_nd(x, amounts, value or 0)
    for index in range(len(amounts) // 2):
        dim, (before, after) = -1 - index, amounts[2 * index : 2 * index + 2]
        if mode == "reflect" and min(before, after) >= 0 and max(before, after) > _FEW_COPIES:
            x = torch.cat([x.narrow(dim, 1, before).flip(dim), x, x.narrow(dim, -1 - after, after).flip(dim)], dim)
        else:
            positions = torch.arange(x.shape[dim], dtype=torch.float64)[None, None]
            x = x.index_select(dim, aten.pad(positions, [before, after], mode).long().flatten())
    return x


@decomposes(aten.pixel_shuffle)
def decompose_pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """pixel_shuffle -> reshape, permute"""
    *batch, channels, height, width = x.shape
    blocks = x.reshape(-1, channels // factor**2, factor, factor, height, width)
    return blocks.permute(0, 1, 4, 2, 5, 3).reshape(*batch, -1, height * factor, width * factor)


@decomposes(aten.pixel_unshuffle)
def decompose_pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    """pixel_unshuffle -> reshape, permute"""
    *batch, channels, height, width = x.shape
    blocks = x.reshape(-1, channels, height // factor, factor, width // factor, factor)
    return blocks.permute(0, 1, 3, 5, 2, 4).reshape(*batch, -1, height // factor, width // factor)


@decomposes(aten.channel_shuffle, aten.native_channel_shuffle)
def decompose_channel_shuffle(x: Tensor, groups: int) -> Tensor:
    """channel_shuffle -> reshape, permute"""
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


@decomposes(aten.unfold)
def decompose_unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """unfold -> slices, stack"""
    dim, count = dim % x.dim(), (x.shape[dim] - size) // step + 1
    if size == step:
        return x.narrow(dim, 0, count * size).unflatten(dim, (count, size)).movedim(dim + 1, -1)
    if (blocks := math.ceil(size / step)) < min(count, size):  # a frame is some blocks of `step` in a row
        x = x.movedim(dim, -1)
        rows = aten.constant_pad_nd(x, [0, (count + blocks - 1) * step - x.shape[-1]]).unflatten(-1, (-1, step))
        pieces = [rows[..., block : block + count, : size - block * step] for block in range(blocks)]
        return torch.cat(pieces, -1).movedim(-2, dim)
    if count < size:
        return torch.stack([x.narrow(dim, index * step, size).movedim(dim, -1) for index in range(count)], dim)
    return torch.stack([aten.slice(x, dim, tap, tap + (count - 1) * step + 1, step) for tap in range(size)], -1)


@rewrites("aten", aten.tril, aten.triu)
def decompose_triangles(node: Any) -> Tensor:
    """tril, triu -> where"""
    x, diagonal = arguments(node)
    mask = node.target(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal)
    return torch.where(mask, x, torch.zeros((), dtype=x.dtype))
