"""Kernels, paddings and counts that exceed the NPU's registers, which Vela does not check."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from armc.backends.ethos_u.passes.limits import MAX_LENGTH, MAX_PADDING, padded_by_concat
from armc.backends.ethos_u.passes.rewriter import NpuRewriter, repairs
from armc.tosa.builder import Padding, replaced
from armc.tosa.convolution import CONVOLUTIONS, Convolution, rows_of_kernel
from armc.tosa.ir import Value

_MAX_ROWS, _MAX_TAPS = 64, 4096  # of a convolution's kernel, with its dilation
_MAX_POOL_ROWS, _MAX_POOL_TAPS = 256, 65536
_MAX_INDICES = 65535
_GROUP = 16  # channels


def _padded(g: NpuRewriter, x: Value, pad: Padding, filler: int) -> Value:
    return padded_by_concat(g, x, (0, 0, *pad, 0, 0), filler)


@repairs(*CONVOLUTIONS, "MAX_POOL2D")
def store_long_padding(g: NpuRewriter, value: Value) -> Value | None:
    """a padding over 127, of which Vela keeps 7 bits, or one that a stripe could read alone -> CONCAT with constants"""
    x, *weights = value.inputs
    if max(value.attrs["pad"]) <= MAX_PADDING and max(value.attrs["pad"][:2]) < rows_of_kernel(value):
        return None
    filler = x.encoding.limits[0] if value.op == "MAX_POOL2D" else value.attrs["input_zp"].item()
    operands = [_padded(g, x, value.attrs["pad"], filler), *weights]
    return g.emit(value.op, operands, value.shape, value.encoding, **value.attrs | {"pad": (0, 0, 0, 0)})


@repairs("RESCALE")
def shorten_kernels(g: NpuRewriter, value: Value) -> Value | None:
    """a kernel of over 64 rows or 4096 taps -> its parts as more input channels, on shifted copies of the input"""
    if value.inputs[0].op not in CONVOLUTIONS or (found := Convolution.match(value)) is None:
        return None
    layer, x = found
    height, width = layer.extent
    if height <= _MAX_ROWS and height * width <= _MAX_TAPS:
        return None
    if layer.depthwise:
        return _as_dense(g, layer, x)
    axis, room = (0, _MAX_ROWS) if height > _MAX_ROWS else (1, _MAX_TAPS // height)
    step = layer.dilation[axis]
    parts = math.ceil(layer.kernel[axis] / ((room - 1) // step + 1))
    taps = math.ceil(layer.kernel[axis] / parts)
    extra = parts * taps - layer.kernel[axis]
    top, bottom, left, right = replaced(layer.pad, 2 * axis + 1, layer.pad[2 * axis + 1] + extra * step)
    x = _padded(g, x, (top, bottom, left, right), x.encoding.zero_point)
    length = x.shape[axis + 1] - (parts - 1) * taps * step
    stacked = g.concat([g.narrow(x, axis + 1, part * taps * step, length) for part in range(parts)], 3)
    weight = F.pad(layer.weight, (0, 0, 0, extra) if axis else (0, 0, 0, 0, 0, extra))
    return replace(layer, weight=torch.cat(weight.split(taps, axis + 1), 3), pad=(0, 0, 0, 0)).build(g, stacked)


def _as_dense(g: NpuRewriter, layer: Convolution, x: Value) -> Value:
    """A few channels at a time, with zeros between them."""
    multiplier, pieces = len(layer.weight) // x.shape[3], []
    for first in range(0, x.shape[3], _GROUP):
        count = min(_GROUP, x.shape[3] - first)
        part = layer.channels(slice(first * multiplier, (first + count) * multiplier))
        pieces.append(part.dense(count).build(g, g.narrow(x, 3, first, count)))
    return g.concat(pieces, 3)


@repairs("MAX_POOL2D")
def shorten_pools(g: NpuRewriter, value: Value) -> Value | None:
    """a pool of over 256 rows or 65536 taps -> two, of which the second takes the maxima of the first"""
    (x,), (height, width) = value.inputs, value.attrs["kernel"]
    if height <= _MAX_POOL_ROWS and height * width <= _MAX_POOL_TAPS:
        return None
    first = (min(height, _MAX_POOL_ROWS), 1) if height > 1 else (1, _MAX_POOL_TAPS)
    partial = g.max_pool(_padded(g, x, value.attrs["pad"], x.encoding.limits[0]), first)
    return g.max_pool(partial, (height - first[0] + 1, width - first[1] + 1), value.attrs["stride"])


@repairs("MAX_POOL2D")
def split_pools(g: NpuRewriter, value: Value) -> Value | None:
    """a pool of over 65536 channels, which Vela may refuse -> one for each half"""
    (x,), channels = value.inputs, value.shape[3]
    if channels <= MAX_LENGTH:
        return None
    halves = g.narrow(x, 3, 0, channels // 2), g.narrow(x, 3, channels // 2, (channels + 1) // 2)
    return g.concat([g.repeat(value, half, shape=replaced(value.shape, 3, half.shape[3])) for half in halves], 3)


@repairs("GATHER")
def split_gathers(g: NpuRewriter, value: Value) -> Value | None:
    """GATHER of over 65535 rows, whose count Vela cuts to 16 bits -> several"""
    rows, indices = value.inputs
    if (count := indices.shape[1]) <= _MAX_INDICES:
        return None
    parts = [g.narrow(indices, 1, start, min(_MAX_INDICES, count - start)) for start in range(0, count, _MAX_INDICES)]
    return g.concat([g.repeat(value, rows, part, shape=replaced(value.shape, 1, part.size)) for part in parts], 1)
