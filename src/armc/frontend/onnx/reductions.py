"""Reductions, softmax and normalization."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.frontend.foreign import indexing, rounding
from armc.frontend.foreign.operands import (
    numbers,
    product,
    require,
)
from armc.frontend.onnx.table import OPERATORS, Context, Operator, reads


def _reduction(reduce: Callable[[Tensor, list[int], bool], Tensor]) -> Operator:
    def read(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        dims = [axis % max(x.dim(), 1) for axis in numbers(axes, "axes")]
        if not dims and noop_with_empty_axes:
            return reduce(x[None], [0], False).to(x.dtype)
        return reduce(x, dims or list(range(x.dim())), bool(keepdims)).to(x.dtype)

    return read


def _mean(x: Tensor, dims: list[int], keep: bool) -> Tensor:
    return x.float().mean(dims, keep)


def _position(find: Callable[[Tensor, int, bool], Tensor]) -> Operator:
    def read(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return read


def _along_classes(function: Callable[[Tensor, int], Tensor]) -> Operator:
    def read(x: Tensor, *, axis: int | None = None, context: Context) -> Tensor:
        if context.opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)  # all later axes take part

    return read


OPERATORS |= {
    "ReduceSum": _reduction(torch.sum),
    "ReduceMean": _reduction(_mean),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(product),
    "ReduceL1": _reduction(lambda x, dims, keep: x.abs().sum(dims, keep)),
    "ReduceL2": _reduction(lambda x, dims, keep: (x * x).sum(dims, keep).sqrt()),
    "ReduceSumSquare": _reduction(lambda x, dims, keep: (x * x).sum(dims, keep)),
    "ReduceLogSum": _reduction(lambda x, dims, keep: x.sum(dims, keep).log()),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ArgMax": _position(torch.argmax),
    "ArgMin": _position(torch.argmin),
    "Softmax": _along_classes(rounding.softmax),
    "LogSoftmax": _along_classes(torch.log_softmax),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.dim())), True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.dim())), True),
    "LpNormalization": lambda x, *, axis=-1, p=2: F.normalize(x, p, axis),
    "InstanceNormalization": lambda x, gain, bias, *, epsilon=1e-5: F.group_norm(x, x.shape[1], gain, bias, epsilon),
    "LRN": lambda x, *, size, alpha=1e-4, beta=0.75, bias=1.0: F.local_response_norm(x, size, alpha, beta, bias),
}


@reads("CumSum")
def cumsum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return indexing.running_sum(x, numbers(axis, "axis")[0], bool(exclusive), bool(reverse))


@reads("TopK")
def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    return list(x.topk(numbers(k, "count")[0], axis, bool(largest)))


@reads("BatchNormalization")
def batch_norm(
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    context: Context,
) -> Tensor:
    require(not training_mode and context.outputs == 1, "training mode")
    return torch.batch_norm(x, gain, bias, mean, variance, False, 0.0, epsilon, False)


@reads("LayerNormalization")
def layer_norm(
    x: Tensor, gain: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    shape, dims = x.shape[axis:], list(range(axis % x.dim(), x.dim()))
    if gain.shape == shape and (bias is None or bias.shape == shape):
        y = F.layer_norm(x, shape, gain, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * gain + (0 if bias is None else bias)
    return [y, x.mean(dims, True), (x.var(dims, correction=0, keepdim=True) + epsilon).rsqrt()]


@reads("RMSNormalization")
def rms_norm(x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return F.rms_norm(x, x.shape[axis:], eps=epsilon) * gain


@reads("GroupNormalization")
def group_norm(
    x: Tensor, gain: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    gain, bias = (each.repeat_interleave(x.shape[1] // len(each)) for each in (gain, bias))  # per group in opset 18
    return F.group_norm(x, num_groups, gain, bias, epsilon)


@reads("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *caches: Tensor | None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 1,
    context: Context,
) -> Tensor:
    require(all(cache is None for cache in caches) and context.outputs == 1, "a cache or a second result")
    require(not softcap and not (is_causal and mask is not None), "a soft cap, or a causal mask with another")
    is_packed = query.dim() == 3
    if is_packed:
        pairs = ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
        query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x, heads in pairs)
    y = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return y.transpose(1, 2).flatten(2) if is_packed else y
