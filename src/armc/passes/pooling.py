"""Pooling and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from armc.errors import CannotLowerError
from armc.graph.primitives import HUGE
from armc.graph.symbol import arguments, aten, shape_of
from armc.registry import rewrites
from armc.torch_compat import (
    name_of,
)

_MAX_RESIZED = 16383  # the longest axis of TOSA's RESIZE
_MAX_MATRIX = 1 << 20
_MAX_POOLS = (aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, aten.max_pool2d_with_indices)
_UPSAMPLING = {
    aten.upsample_nearest1d: "nearest",
    aten.upsample_nearest2d: "nearest",
    aten.upsample_nearest3d: "nearest",
    aten._upsample_nearest_exact1d: "nearest",
    aten._upsample_nearest_exact2d: "nearest",
    aten.upsample_linear1d: "linear",
    aten.upsample_bilinear2d: "linear",
    aten.upsample_trilinear3d: "linear",
    aten.upsample_bicubic2d: "other",
    aten._upsample_bilinear2d_aa: "other",
    aten._upsample_bicubic2d_aa: "other",
}


def _rank(node: Any) -> int:
    name = name_of(node.target)
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in name)


def _each_axis(rank: int, *settings: Sequence[int] | int) -> list[list[int]]:
    return [[s] * rank if isinstance(s, int) else list(s) * (rank // len(s)) for s in settings]


def _pooled_shape(node: Node) -> tuple[int, ...]:
    if isinstance(node.meta["val"], Tensor):
        return shape_of(node)
    if any(user.args[1] == 1 for user in node.users):
        raise CannotLowerError("the NPU's pooling gives no indices; use return_indices=False")
    return tuple(node.meta["val"][0].shape)


def _as_result(node: Node, y: Tensor) -> Any:
    y = y.reshape(_pooled_shape(node))
    return y if isinstance(node.meta["val"], Tensor) else (y, None)


def _as_images(x: Tensor, rank: int) -> Tensor:
    x = x if x.dim() == rank + 2 else x[None]
    return x[:, :, None] if rank == 1 else x


@rewrites("aten", *_MAX_POOLS)
def decompose_max_pool(node: Node) -> Any:
    """1-D, 3-D and dilated max_pool -> max_pool2d, or the maximum of slices"""
    x, kernel, stride, pad, dilation, ceil_mode = given = arguments(node)
    rank, shape = _rank(node), _pooled_shape(node)
    kernel, stride, pad, dilation = settings = _each_axis(rank, kernel, stride or kernel, pad, dilation)
    if rank < 3 and max(dilation) == 1 and x.is_floating_point():
        if node.target is aten.max_pool2d.default and x.dim() == 4 and settings == list(given[1:5]):
            return None
        planar = ([fill] * (2 - rank) + setting for fill, setting in zip((1, 1, 0, 1), settings, strict=True))
        return _as_result(node, aten.max_pool2d(_as_images(x, rank), *planar, ceil_mode))
    lowest = -HUGE if x.is_floating_point() else max(torch.iinfo(x.dtype).min, torch.iinfo(torch.int32).min)
    for axis in range(-rank, 0):
        span = (shape[axis] - 1) * stride[axis] + 1
        after = span + (kernel[axis] - 1) * dilation[axis] - pad[axis] - x.shape[axis]
        padded = F.pad(x, [0, 0] * (-1 - axis) + [pad[axis], max(after, 0)], value=lowest)
        x = aten.slice(padded, axis, 0, span, stride[axis])
        for start in range(dilation[axis], kernel[axis] * dilation[axis], dilation[axis]):
            x = torch.maximum(x, aten.slice(padded, axis, start, start + span, stride[axis]))
    return _as_result(node, x)


@rewrites("aten", aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d)
def decompose_avg_pool(node: Any) -> Tensor:
    """avg_pool -> a depthwise convolution, or mean"""
    x, kernel, stride, pad, *rest = arguments(node)
    rank, shape = _rank(node), shape_of(node)
    kernel, stride, pad = _each_axis(rank, kernel, stride or kernel, pad)
    x, size = x if x.dim() == rank + 2 else x[None], shape[-rank:]
    # Whatever the options, the result is the window's sum over a divisor, which pooling ones reveals.
    ones = torch.ones(1, 1, *x.shape[2:], dtype=torch.float64)
    ends = [(n - 1) * s + k - p - old for n, s, k, p, old in zip(size, stride, kernel, pad, x.shape[2:], strict=True)]
    amounts = [amount for pair in reversed(list(zip(pad, ends, strict=True))) for amount in pair]
    convolve: Any = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    counts = convolve(F.pad(ones, amounts), ones.new_ones(1, 1, *kernel), stride=stride)
    factors = (node.target(ones, kernel, stride, pad, *rest) / counts).float()
    x = F.pad(x, amounts)
    if all(n == 1 or s == k for n, s, k in zip(size, stride, kernel, strict=True)) and max(kernel) > 3:
        windows = x.reshape(*x.shape[:2], *(length for pair in zip(size, kernel, strict=True) for length in pair))
        return (windows.sum(list(range(3, windows.dim(), 2))) * factors).reshape(shape)
    return (convolve(x, torch.ones(x.shape[1], 1, *kernel), stride=stride, groups=x.shape[1]) * factors).reshape(shape)


def _apply_matrix(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """Each output along `axis` as a weighted sum of the inputs."""
    if bool((matrix.amax(1) == 1).all()) and matrix.count_nonzero() == len(matrix):
        return x.index_select(axis, matrix.argmax(1))
    return aten.linear(x.movedim(axis, -1), matrix).movedim(-1, axis)


@rewrites(
    "aten",
    *(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d, aten._adaptive_avg_pool2d),
    *(aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d),
)
def decompose_adaptive_pool(node: Node) -> Any:
    """adaptive pooling -> mean, amax or ordinary pooling"""
    x, rank, is_max = arguments(node)[0], _rank(node), "max" in str(node.target)
    old, new = x.shape[-rank:], _pooled_shape(node)[-rank:]
    if math.prod(new) == 1:
        return _as_result(node, (aten.amax if is_max else aten.mean)(x, list(range(-rank, 0)), True))
    if all(a % b == 0 for a, b in zip(old, new, strict=True)):
        pool = getattr(aten, f"{'max' if is_max else 'avg'}_pool{rank}d")
        return _as_result(node, pool(x, [a // b for a, b in zip(old, new, strict=True)]))
    for axis in range(-rank, 0):
        windows = F.adaptive_avg_pool1d(torch.eye(old[axis]), new[axis]).t()
        if is_max:
            x = torch.cat([x.index_select(axis, row.nonzero().flatten()).amax(axis, True) for row in windows], axis)
        else:
            x = _apply_matrix(x, axis, windows)
    return _as_result(node, x)


@rewrites("aten", *_UPSAMPLING)
def decompose_upsample(node: Any) -> Tensor | None:
    """resizing -> a 2-D resize by a whole factor, constant indexing, or one constant matrix per axis"""
    op, x, rank, shape = node.target, arguments(node)[0], _rank(node), shape_of(node)
    kind = _UPSAMPLING[op.overloadpacket]
    # Resizing a ramp shows where each output is taken from.
    ramps = [torch.arange(length, dtype=torch.float64)[None] for length in x.shape[2:]]
    sources = [_along_axis(node, axis, ramp)[0] for axis, ramp in enumerate(ramps)]

    def is_plain(ramp: Tensor, source: Tensor) -> bool:
        factor, excess = divmod(len(source), ramp.numel())
        if excess or factor > (6 if kind == "linear" else 256):
            return False
        return torch.allclose(_resize(ramp[None, None], [1, factor], kind).flatten(), source, rtol=0, atol=1e-4)

    if kind != "other" and rank < 3 and x.is_floating_point() and all(map(is_plain, ramps, sources, strict=True)):
        is_primitive = op in (aten.upsample_nearest2d.default, aten.upsample_bilinear2d.default)
        if is_primitive and not any(node.args[2:]) and x.shape != shape and max(shape[2:]) <= _MAX_RESIZED:
            return None
        factors = [1, *(new // old for new, old in zip(shape[2:], x.shape[2:], strict=True))][-2:]
        return _resize(_as_images(x, rank), factors, kind).reshape(shape)
    for axis, source in enumerate(sources):
        dim, below = 2 + axis, source.long()
        if kind == "nearest":
            x = x.index_select(dim, below)
        elif kind == "other" or x.shape[dim] * len(source) <= _MAX_MATRIX:
            x = _apply_matrix(x, dim, _along_axis(node, axis, torch.eye(x.shape[dim])).t())
        else:
            share, above = source.frac().float().reshape(-1, *[1] * (rank - 1 - axis)), source.ceil().long()
            x = (
                x.index_select(dim, below) * (1 - share)
                + x.index_select(dim, above.clamp(max=x.shape[dim] - 1)) * share
            )
    return x


def _resize(x: Tensor, factors: list[int], kind: str) -> Tensor:
    size = [length * factor for length, factor in zip(x.shape[2:], factors, strict=True)]
    if factors == [1, 1]:
        return x
    if max(size) <= _MAX_RESIZED:
        return aten.upsample_bilinear2d(x, size, False) if kind == "linear" else aten.upsample_nearest2d(x, size)
    axis = size.index(max(size))
    dim, half, factor = 2 + axis, x.shape[2 + axis] // 2, factors[axis]
    first, second = (_resize(aten.slice(x, dim, *ends), factors, kind) for ends in ((0, half + 1), (half - 1, None)))
    return torch.cat([aten.slice(first, dim, 0, -factor), aten.slice(second, dim, factor)], dim)  # without the overlap


def _along_axis(node: Any, axis: int, rows: Tensor) -> Tensor:
    """Resizing is separable: this is what it does to each row, if that lies along one axis."""
    (_, size, *rest), rank = arguments(node), _rank(node)

    def only_axis(setting: Any, neutral: float) -> Any:
        return [setting[index] if index == axis else neutral for index in range(rank)]

    if node.target._overloadname == "vec":
        settings = [size and only_axis(size, 2), *rest[:-1], rest[-1] and only_axis(rest[-1], 1.0)]
    else:
        settings = [only_axis(size, 2), *rest[:-rank], *only_axis(rest[-rank:], 1.0)]
    # The other axes have two elements, because torch's antialiasing goes wrong with one.
    images = rows.reshape(1, len(rows), *only_axis([-1] * rank, 1)).expand(-1, -1, *only_axis([-1] * rank, 2))
    is_nearest = _UPSAMPLING[node.target.overloadpacket] == "nearest"  # its ties must fall as they do in float32
    resized = node.target(images.float() if is_nearest else images, *settings)
    return resized[0, :, *only_axis([slice(None)] * rank, 0)].to(rows.dtype)
