"""Sums, maxima and pooling."""

import math
from collections.abc import Callable, Sequence

import torch

from armc.errors import CannotLowerError
from armc.graph.symbol import aten, is_float
from armc.lowering.context import Context, lowers
from armc.lowering.view import View, channels_last, grid
from armc.tosa.builder import replaced
from armc.tosa.cleanup import under_reshapes
from armc.tosa.convolution import Convolution
from armc.tosa.ir import Encoding, Value

_MAX_TAPS = 64  # the tallest kernel of a U55
_MAX_POOLED = 4096
_FEW_TAPS = 16  # more are added faster by columns, on the MAC array


def _reduce(g: Context, x: View, dims: Sequence[int], keepdim: bool, step: Callable[[Value, int, bool], Value]) -> View:
    """Apply `step` to each run of reduced axes that are stored side by side, and tell it which is the last."""
    if not keepdim or not dims or min(dims) < 0:
        raise CannotLowerError("its axes are implicit; enable the pass simplify-reductions")
    lengths: list[int] = []
    reduced: list[bool] = []
    for axis in (axis for axis in x.order if x.shape[axis] > 1):
        if reduced and reduced[-1] == (axis in dims):
            lengths[-1] *= x.shape[axis]
        else:
            lengths.append(x.shape[axis])
            reduced.append(axis in dims)
    value, runs = x.value, [index for index, flag in enumerate(reduced) if flag]
    for run in runs:
        value, axis = View(value, tuple(lengths), tuple(range(len(lengths)))).around(g, run)
        value, lengths[run] = step(value, axis, run == runs[-1]), 1
    return g.result(value, x)


@lowers(aten.sum.dim_IntList)
def sum_(g: Context, x: View, dims: Sequence[int], keepdim: bool) -> View:
    def step(value: Value, axis: int, is_last: bool) -> Value:
        if not is_float(g.node) or g.out.scale is None:
            return g.reduce("REDUCE_SUM", value if is_float(g.node) else g.widen(value), axis)
        if value.dtype is torch.int32:  # squares
            root = g.encoding_of(g.node.all_input_nodes[0].all_input_nodes[0])
            largest = max(abs(limit - root.zero_point) for limit in root.limits) * root.step
            if not is_last or largest**2 * value.shape[axis] / value.encoding.step >= 2**31:
                raise CannotLowerError("its 32-bit sum could overflow at the scales that the model brings")
            return g.requantize(g.reduce("REDUCE_SUM", value, axis), g.out)
        summed = x.value.size // value.size * value.shape[axis]
        return _quantized_sum(g, value, axis, g.out if is_last else _partial(x.value, summed))

    kept = [axis for axis in x.order if x.shape[axis] > 1 and axis not in dims]
    is_pooling = len(kept) == 1 and x.is_stored_as([*(axis for axis in x.order if axis not in kept), *kept])
    is_image = len(x.value.shape) == 4 and min(x.value.shape[1:3]) > 1 and x.value.dtype is not torch.int32
    if is_pooling and is_image and keepdim and g.out.scale and x.value.shape[::3] == (1, x.shape[kept[0]]):
        return g.result(_sum_image(g, x.value), x)
    return _reduce(g, x, dims, keepdim, step)


def _sum_image(g: Context, x: Value) -> Value:
    """In the image's own shape, because Vela copies a tensor that one reader reshapes and another does not."""
    _, height, width, channels = x.shape
    if height * width <= _FEW_TAPS:
        return _sum_columns(g, g.reshape(g.as_int16(x), (1, 1, -1, channels)), g.out)
    taps = math.ceil(height / math.ceil(height / _MAX_TAPS))
    bands = [g.narrow(x, 1, top, min(taps, height - top)) for top in range(0, height, taps)]
    layers = (
        Convolution.exact(torch.ones(channels, b.shape[1], 1, 1), x, _partial(x, taps), depthwise=True) for b in bands
    )
    columns = g.concat([layer.build(g, band) for layer, band in zip(layers, bands, strict=True)], 2)
    return _sum_columns(g, columns, g.out)


def _sum_columns(g: Context, columns: Value, out: Encoding) -> Value:
    """Pooling needs no scale and bias for each channel, which take longer to fetch than a row takes to add."""
    if columns.shape[2] > _MAX_POOLED:
        return _quantized_sum(g, columns, 2, out)
    total = g.sum_of_rows(columns)
    g.slack[g.node] = g.slack.get(g.node, 0) + total.encoding.step / out.step
    return g.requantize(total, out)


def _partial(x: Value, count: int) -> Encoding:
    """Sixteen bits that cannot overflow; sums of up to 128 8-bit values are exact."""
    factor = count if x.dtype is torch.int16 else 2 ** (count - 1).bit_length() / 128
    return Encoding(torch.int16, x.encoding.step * factor)


def _quantized_sum(g: Context, x: Value, axis: int, out: Encoding) -> Value:
    """A convolution with ones: unlike REDUCE_SUM it takes any axis, and unlike AVG_POOL2D it rescales."""
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    source = under_reshapes(x)
    channels = source.shape[-1] if len(source.shape) == 4 and source.shape[0] == 1 else 1
    if inner == 1 and 16 <= channels <= min(length // 8, 4096) and length % channels == 0:
        # Each pixel's channels first, in the tensor's own shape.
        pixels = _quantized_sum(g, g.relabel(source, x.encoding), 3, _partial(x, channels))
        return _quantized_sum(g, g.reshape(pixels, (1, 1, outer, -1)), 3, out)
    if inner == 1 and length <= 4096:
        if len(x.shape) == 4 and axis == 3 and x.shape[0] == 1:
            return Convolution.exact(torch.ones(1, 1, 1, length), x, out).build(g, x)
        rows = x if len(x.shape) == axis + 1 <= 3 else g.reshape(x, (1, outer, length))
        return g.requantize(g.reduce("REDUCE_SUM", g.widen(rows), len(rows.shape) - 1), out)
    is_long = length > _MAX_TAPS * (2 if x.dtype is torch.int16 else 1)
    if outer == 1 and is_long and (taps := _first_stage(length)) < length:
        # One output position would use a fraction of the MAC array, so a first stage leaves a row of them.
        width = math.ceil(length / taps)
        padded = g.pad(x, axis, 0, taps * width - length)
        if inner == 1:
            rows = g.reshape(padded, (1, *grid(width), taps))
            return _quantized_sum(g, g.reshape(_quantized_sum(g, rows, 3, _partial(x, taps)), (1, 1, 1, -1)), 3, out)
        layer = Convolution.exact(torch.ones(inner, taps, 1, 1), x, _partial(x, taps), depthwise=True)
        return _sum_columns(g, layer.build(g, g.reshape(padded, (1, taps, width, inner))), out)
    if length > 256:
        width = math.ceil(length / 128)
        pieces = g.reshape(g.pad(x, axis, 0, 128 * width - length), (outer, 128, width * inner))
        first = _quantized_sum(g, pieces, 1, _partial(x, 128))
        return _quantized_sum(g, g.reshape(first, (outer, width, inner)), 1, out)
    rows = g.reshape(x, (1, outer, length, inner))
    return Convolution.exact(torch.ones(inner, 1, length, 1), x, out, depthwise=True).build(g, rows)


def _first_stage(length: int) -> int:
    """How many rows to add first: near the square root, and if possible a divisor, so that nothing is padded."""
    divisors = [taps for taps in range(4, _MAX_TAPS + 1) if length % taps == 0 and length >= 4 * taps]
    if divisors:
        return min(divisors, key=lambda taps: abs(math.log(taps * taps / length)))
    return length if length <= 256 else min(_MAX_TAPS, math.isqrt(length))


@lowers(aten.amax.default)
def amax(g: Context, x: View, dims: Sequence[int], keepdim: bool) -> View:
    return g.converted(_reduce(g, x, dims, keepdim, lambda value, axis, _: g.reduce("REDUCE_MAX", value, axis)))


@lowers(aten.argmax.default)
def argmax(g: Context, x: View, dim: int, keepdim: bool) -> View:
    def step(value: Value, axis: int, _: bool) -> Value:
        if value.dtype is torch.int32:  # ARGMAX has no int32 form
            value = g.cast(g.elementwise("EQUAL", value, g.reduce("REDUCE_MAX", value, axis)), torch.int8)
        return g.reshape(g.argmax(value, axis), replaced(value.shape, axis, 1))

    return _reduce(g, x, [] if dim is None else [dim], keepdim, step)


@lowers(aten.max_pool2d.default)
def max_pool2d(
    g: Context, x: View, kernel: list[int], stride: list[int], pad: list[int], dilation: list[int], _: bool
) -> View:
    if len(x.shape) != 4 or list(dilation) != [1, 1] or len(stride) != 2:
        raise CannotLowerError("it is not in its plain form; enable the pass decompose-max-pool")
    # The padding at the end is whatever the output's size calls for, which covers ceil_mode.
    bottom, right = ((g.shape[2 + i] - 1) * stride[i] + kernel[i] - pad[i] - x.shape[2 + i] for i in (0, 1))
    images = x.exactly(g, channels_last(4))
    pooled = g.max_pool(images, (kernel[0], kernel[1]), (stride[0], stride[1]), (pad[0], bottom, pad[1], right))
    return g.converted(View(pooled, g.shape, channels_last(4)))
