"""Reductions and the norms that are made of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.errors import CannotLowerError
from armc.graph.primitives import HUGE
from armc.graph.symbol import arguments, aten, dtype_of, named_arguments, shape_of
from armc.registry import decomposes, rewrites
from armc.torch_compat import (
    name_of,
)

Dims = Sequence[int] | int | None
_MAX_TOP = 256


def _dims(x: Tensor, dims: Dims) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return sorted(dim % x.dim() for dim in listed) if x.dim() else []


def _count(x: Tensor, dims: Dims) -> int:
    return math.prod(x.shape[dim] for dim in _dims(x, dims))


def _reversed_order(x: Tensor) -> Tensor:
    return -x if x.is_floating_point() else ~x


@rewrites("aten", aten.sum, aten.amax, aten.argmax)
def simplify_reductions(node: Node) -> Tensor | None:
    """sum, amax, argmax -> the same with explicit axes that it keeps"""
    x, *rest = arguments(node)
    dims, keepdim = [*rest, None, False][:2]
    shape, axes = shape_of(node), [dim for dim in _dims(x, dims) if x.shape[dim] > 1]
    if node.target is aten.argmax.default:
        if not axes:
            return torch.zeros(shape)
        if dims is None or x.dtype is torch.bool:
            return (x.int() if x.dtype is torch.bool else x).flatten(axes[0], axes[-1]).argmax(axes[0]).reshape(shape)
        return None if keepdim and dims >= 0 else x.argmax(axes[0], True).reshape(shape)
    if not axes:
        return x.reshape(shape)
    if node.target is aten.amax.default and x.dtype is torch.bool:
        return x.any(axes).reshape(shape)
    if keepdim and dims == axes and x.dtype is dtype_of(node) and not node.kwargs:
        return None
    reduce = aten.amax.default if node.target is aten.amax.default else aten.sum.dim_IntList
    return reduce(x.to(dtype_of(node)), axes, True).reshape(shape)


@decomposes(aten.mean)
def decompose_mean(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """mean(x) -> sum(x) / count"""
    total = x.to(dtype or x.dtype).sum(_dims(x, dims), True) / _count(x, dims)
    return total if keepdim else total.squeeze(_dims(x, dims))


@decomposes(aten.amin)
def decompose_amin(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    """amin(x) -> -amax(-x)"""
    return _reversed_order(_reversed_order(x).amax(_dims(x, dims), keepdim))


@decomposes(aten.argmin)
def decompose_argmin(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    """argmin(x) -> argmax(-x)"""
    return _reversed_order(x).argmax(dim, keepdim)


@rewrites("aten", aten.max.default, aten.max.dim, aten.min.default, aten.min.dim)
def decompose_max(node: Node) -> Any:
    """max, min -> amax and argmax, amin and argmin"""
    value, place = (aten.amax, aten.argmax) if "max" in str(node.target) else (aten.amin, aten.argmin)
    x, *rest = arguments(node)
    return (value(x, [rest[0]], rest[1]), place(x, *rest)) if rest else value(x)


@decomposes(aten.any)
def decompose_any(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    """any(x) -> sum(x != 0) > 0"""
    return x.bool().sum(_dims(x, dims), keepdim) > 0


@decomposes(aten.all)
def decompose_all(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    """all(x) -> not any(not x)"""
    return ~x.logical_not().any(_dims(x, dims), keepdim)


@rewrites("aten", aten.prod)
def decompose_prod(node: Node) -> Tensor:
    """prod -> a tree of products"""
    x, *rest = arguments(node)
    x = x.to(dtype_of(node))
    x = x.movedim(rest[0], 0) if rest and x.dim() else x.reshape(-1)
    while len(x) > 1:
        half = len(x) // 2
        x = torch.cat([x[:half] * x[half : 2 * half], x[2 * half :]])
    return x.reshape(shape_of(node))


@rewrites("aten", aten.cumsum)
def decompose_cumsum(node: Node) -> Tensor:
    """cumsum -> a triangular matrix, or shifted sums"""
    x, dim = arguments(node)
    x = x.to(dtype_of(node)).movedim(dim, -1)
    length = x.shape[-1] if x.dim() else 1
    if x.is_floating_point() and 1 < length <= 512:
        return aten.linear(x, torch.ones(length, length).tril()).movedim(-1, dim)
    for power in range((length - 1).bit_length()):
        x = x + aten.constant_pad_nd(x[..., : -(1 << power)], [1 << power, 0])
    return x.movedim(-1, dim)


@decomposes(aten.topk)
def decompose_topk(x: Tensor, count: int, dim: int, largest: bool, *_: Any) -> tuple[Tensor, Tensor]:
    """topk -> argmax, again and again"""
    if count > _MAX_TOP:
        raise CannotLowerError(f"it takes one pass per value, and {count} exceeds {_MAX_TOP}; sort in the firmware")
    if x.dim() == 0:
        return x, torch.tensor(0)
    x = x if x.is_floating_point() else x.int()
    keys = x if largest else _reversed_order(x)
    positions = torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
    lowest = -HUGE if x.is_floating_point() else torch.iinfo(torch.int32).min
    values, places = [], []
    for _rank in range(count):
        values.append(keys.amax(dim, True))
        places.append(keys.argmax(dim, True))
        keys = torch.where(places[-1] == positions, lowest, keys)
    top = torch.cat(values, dim)
    return top if largest else _reversed_order(top), torch.cat(places, dim)


@rewrites("aten", aten.var, aten.std, aten.var_mean, aten.std_mean)
def decompose_var(node: Node) -> Any:
    """var, std -> the sum of squared deviations"""
    op: Any = node.target
    given = named_arguments(node)
    x, dims, keepdim = given["self"], given.get("dim"), given.get("keepdim", node.kwargs.get("keepdim", False))
    correction: Any = given.get("unbiased", node.kwargs.get("correction", 1))
    axes = _dims(x, dims)
    mean = x.mean(axes, True)
    deviation = x - mean
    variance = (deviation * deviation).sum(axes, keepdim) / (_count(x, dims) - correction)
    spread = variance.sqrt() if name_of(op).startswith("std") else variance
    return (spread, mean.reshape(spread.shape)) if name_of(op).endswith("mean") else spread


@decomposes(aten.linalg_vector_norm)
def decompose_vector_norm(x: Tensor, order: float, dims: Dims, keepdim: bool, **_: Any) -> Tensor:
    """vector_norm(x, p) -> sum(|x| ** p) ** (1 / p)"""
    axes = _dims(x, dims)
    if math.isinf(order):
        return (aten.amax if order > 0 else aten.amin)(x.abs(), axes, keepdim)
    if order == 2:
        return (x * x).sum(axes, keepdim).sqrt()
    return x.abs().pow(order).sum(axes, keepdim).pow(1 / order) if order else (x != 0).float().sum(axes, keepdim)


@decomposes(aten.cosine_similarity)
def decompose_cosine_similarity(x: Tensor, y: Tensor, dim: int, eps: float) -> Tensor:
    """cosine_similarity -> the dot product of unit vectors"""
    x, y = (v * (v * v).sum(dim, True).clamp(min=eps**2).rsqrt() for v in torch.broadcast_tensors(x, y))
    return (x * y).sum(dim)


@decomposes(aten.logsumexp)
def decompose_logsumexp(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    """logsumexp(x) -> max + log(sum(exp(x - max)))"""
    axes = _dims(x, dims)
    peak = x.amax(axes, True)
    result = peak + (x - peak).exp().sum(axes, True).log()
    return result if keepdim else result.squeeze(axes)


@decomposes(aten.log_softmax, aten._log_softmax)
def decompose_log_softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    """log_softmax(x) -> x - max - log(sum(exp(x - max)))"""
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def _affine(x: Tensor, gain: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if gain is None else x * gain.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _per_channel(x: Tensor) -> list[int]:
    return [-1, *[1] * (x.dim() - 2)]


def _unit_rms(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    return x * ((x * x).mean(list(dims), True) + eps).rsqrt()


def _standardized(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    return _unit_rms(x - x.mean(list(dims), True), dims, eps)


@decomposes(aten.layer_norm)
def decompose_layer_norm(x: Tensor, shape: list[int], gain: Tensor, bias: Tensor, eps: float, *_: Any) -> Tensor:
    """layer_norm(x) -> (x - mean) * rsqrt(variance + eps) * gain + bias"""
    return _affine(_standardized(x, range(-len(shape), 0), eps), gain, bias, shape)


@decomposes(aten.rms_norm)
def decompose_rms_norm(x: Tensor, shape: list[int], gain: Tensor | None, eps: float | None) -> Tensor:
    """rms_norm(x) -> x * rsqrt(mean(x * x) + eps) * gain"""
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _affine(_unit_rms(x, range(-len(shape), 0), eps), gain, None, shape)


@decomposes(aten.group_norm)
def decompose_group_norm(x: Tensor, groups: int, gain: Tensor, bias: Tensor, eps: float, *_: Any) -> Tensor:
    """group_norm -> (x - mean) * rsqrt(variance + eps) * gain + bias"""
    grouped = x.unflatten(1, (groups, -1))
    return _affine(_standardized(grouped, range(2, grouped.dim()), eps).reshape(x.shape), gain, bias, _per_channel(x))


@rewrites("aten", aten.batch_norm, aten.instance_norm, aten._native_batch_norm_legit_no_training)
def decompose_batch_norm(node: Node) -> Any:
    """batch_norm, instance_norm -> x * gain + bias"""
    x, gain, bias, mean, variance, *rest = arguments(node)
    from_input, _, eps = (False, *rest) if isinstance(node.meta["val"], tuple) else rest[:3]
    if from_input:
        dims = [0] * (node.target is aten.batch_norm.default) + list(range(2, x.dim()))
        return _affine(_standardized(x, dims, eps), gain, bias, _per_channel(x))
    factor = (variance + eps).rsqrt() * (1 if gain is None else gain)
    result = _affine(x, factor, (0 if bias is None else bias) - mean * factor, _per_channel(x))
    return (result, None, None) if isinstance(node.meta["val"], tuple) else result
