"""Convolutions, linear layers and matrix products."""

import math
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from armc.errors import CannotLowerError
from armc.graph.symbol import aten, is_constant
from armc.lowering.context import Context, lowers
from armc.lowering.view import View, channels_last, grid
from armc.tosa.convolution import Convolution
from armc.tosa.ir import Value

_GROUP_CHANNELS = 16  # narrower groups are merged, with zeros between them, to fill the MAC array


def _may_overflow(weight: Tensor, bias: Tensor, zero_point: int) -> bool:
    """Whether some 8-bit input takes the accumulator beyond 32 bits."""
    if weight[0].numel() * 128 * 255 + bias.abs().max() < 2**31:
        return False
    positive, negative = (part.flatten(1).sum(1) for part in (weight.clamp(min=0), weight.clamp(max=0)))
    low, high = -128 - zero_point, 127 - zero_point
    extremes = positive * high + negative * low + bias, positive * low + negative * high + bias
    return any(extreme.abs().max() >= 2**31 for extreme in extremes)


def _layer(g: Context, x: View, **geometry: Any) -> Convolution:
    weight, bias = nodes = cast(Any, g.node.args[1:3])
    if not all(map(is_constant, nodes)) or len(x.shape) < weight.meta["val"].dim() - 1:
        raise CannotLowerError("it is not in its plain form; enable convolutions-to-conv2d and normalize-linear")
    filters, offsets, steps = weight.meta["val"], bias.meta["val"], weight.meta.get("steps")
    filters = filters.permute(0, 2, 3, 1) if filters.dim() == 4 else filters[:, None, None]
    if g.out.scale is None:
        return Convolution(filters.to(g.out.dtype), offsets.to(g.out.dtype), None, g.out, **geometry)
    units = steps.double() * x.encoding.step
    # The NPU holds a bias in 40 bits, and an 8-bit layer's sum in 32.
    offsets, limit = (offsets / units).round(), 2**38 if x.value.dtype is torch.int16 else 2**31
    if offsets.abs().max() >= limit:
        raise CannotLowerError("its bias overflows the accumulator at the scales that the model brings")
    g.slack[g.node] = units.max().item() / g.out.scale / 2  # from rounding the bias
    integers = (filters / steps[:, None, None, None]).round_().to(torch.int8)
    if x.value.dtype is torch.int8 and _may_overflow(integers, offsets, x.encoding.zero_point):
        raise CannotLowerError(
            f"a sum of {integers[0].numel()} products could overflow 32 bits; split the layer's inputs"
        )
    return Convolution(integers, offsets.long(), units / g.out.scale, g.out, **geometry)


def pointwise(g: Context, x: View, axis: int, layer: Convolution, groups: int = 1) -> View:
    """A 1x1 kernel does not care how the positions are arranged, so they stay as they are."""
    x = x.innermost(g, axis)
    value, channels = x.value, x.shape[axis]
    if len(value.shape) != 4 or value.shape[::3] != (1, channels) or value.shape[2] < min(value.shape[1], 4):
        value = g.reshape(value, (1, *grid(value.size // channels), channels))
    return g.result(grouped(g, value, layer, groups), x)


def grouped(g: Context, x: Value, layer: Convolution, groups: int) -> Value:
    outputs, inputs = len(layer.weight) // groups, layer.weight.shape[3]
    if groups == 1 or outputs == inputs == 1:
        return replace(layer, depthwise=groups > 1).build(g, x)
    merged, pieces = max(1, _GROUP_CHANNELS // min(inputs, outputs)), []
    for first in range(0, groups, merged):
        count = min(merged, groups - first)
        part = layer.channels(slice(first * outputs, (first + count) * outputs))
        diagonal = torch.eye(count, dtype=part.weight.dtype)[:, None, None, None, :, None]
        weight = (part.weight.unflatten(0, (count, outputs))[..., None, :] * diagonal).flatten(4).flatten(0, 1)
        pieces.append(replace(part, weight=weight).build(g, g.narrow(x, 3, first * inputs, count * inputs)))
    return g.concat(pieces, 3)


@lowers(aten.linear.default)
def linear(g: Context, x: View, *_: View) -> View:
    return pointwise(g, x, len(x.shape) - 1, _layer(g, x))


@lowers(aten.conv2d.default)
def conv2d(g: Context, x: View, _: View, __: View, stride: Any, pad: Any, dilation: Any, groups: int) -> View:
    layer = _layer(g, x, stride=tuple(stride), pad=(pad[0], pad[0], pad[-1], pad[-1]), dilation=tuple(dilation))
    layer = replace(layer, rounds_twice=g.rounds_twice and x.value.dtype is torch.int8)
    if layer.is_pointwise:
        return pointwise(g, x, 1, layer, groups)
    return View(grouped(g, x.exactly(g, channels_last(4)), layer, groups), g.shape, channels_last(4))


def _longest_product(a: Value, b: Value) -> int:
    """How many products the accumulator can always hold."""
    room = 2**31 if a.dtype is torch.int8 else 2**47
    return (room - 1) // math.prod(abs(x.encoding.zero_point) - x.encoding.limits[0] for x in (a, b))


@lowers(aten.bmm.default)
def bmm(g: Context, a: View, b: View) -> View:
    is_transposed = b.order.index(1) > b.order.index(2) and min(b.shape[1:]) > 1
    left, right = g.same_width(a.exactly(g, (0, 1, 2)), b.exactly(g, (0, 2, 1) if is_transposed else (0, 1, 2)))
    if is_transposed:  # an NPU reads this operand transposed, so the two cancel if no pass changes this one
        right = g.emit("TRANSPOSE", [right], b.shape, right.encoding, perms=(0, 2, 1), settled=True)
    if g.out.scale and a.shape[2] > (longest := _longest_product(left, right)):
        raise CannotLowerError(f"a sum of {a.shape[2]} products could overflow; add up parts of at most {longest}")
    product = g.matmul(left, right)
    return View.dense(product if g.out.scale is None else g.requantize(product, g.out))
