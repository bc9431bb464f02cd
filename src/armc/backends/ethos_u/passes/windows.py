"""Convolutions and pools in the shapes that the NPU runs well. Every form gives the same integers."""

import math
from dataclasses import replace

import torch

from armc.backends.ethos_u.passes.rewriter import NpuRewriter, Recipe
from armc.registry import rewrites
from armc.tosa.builder import Builder
from armc.tosa.cleanup import moved_positions, under_reshapes
from armc.tosa.convolution import Convolution
from armc.tosa.ir import Value

MAX_STRIDE, MAX_DILATION = 3, 2  # beyond them Vela issues one operation per output pixel or per phase


def output_length(layer: Convolution, x: Value, axis: int) -> int:
    padded = x.shape[axis + 1] + sum(layer.pad[2 * axis : 2 * axis + 2])
    return (padded - layer.extent[axis]) // layer.stride[axis] + 1


def with_axis(pair: tuple[int, ...], axis: int, *values: int) -> tuple:
    return (*pair[: axis * len(values)], *values, *pair[(axis + 1) * len(values) :])


def fold_pixels(g: Builder, layer: Convolution, x: Value, axis: int, outputs: int = 1) -> tuple[Convolution, Value]:
    """Move `outputs` strides' worth of neighbouring pixels into the channels, which leaves a stride of 1.

    Each position then gives `outputs` neighbouring results. Along the width it is only a reshape.
    """
    cell, (batch, _, _, channels) = layer.stride[axis] * outputs, x.shape
    length = math.ceil(output_length(layer, x, axis) / outputs)
    cells, missing = math.ceil(x.shape[axis + 1] / cell), -x.shape[axis + 1] % cell
    # The copy takes about as long for each pixel whatever its depth, so it is done with as many as possible in one.
    run = math.gcd(x.shape[2], cell) if axis == 1 and missing else 1
    x = g.pad(g.reshape(x, (*x.shape[:2], -1, run * channels)), axis + 1, 0, missing // run)
    if axis == 0:
        x = g.shuffle(x, (batch * cells, cell, x.shape[2], channels), (0, 2, 1, 3))
        x = g.reshape(x, (batch, cells, -1, cell * channels))
    else:
        x = g.reshape(x, (batch, -1, cells, cell * channels))
    starts = torch.arange(outputs)[:, None] * layer.stride[axis] - layer.pad[2 * axis]
    offsets = starts + torch.arange(layer.kernel[axis]) * layer.dilation[axis]
    first, last = int(offsets.min()) // cell, int(offsets.max()) // cell
    taps = layer.weight.movedim(axis + 1, 0)
    weight = taps.new_zeros(outputs, (last - first + 1) * cell, *taps.shape[1:])
    weight[torch.arange(outputs)[:, None], offsets - first * cell] = taps
    weight = weight.unflatten(1, (-1, cell)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(0, 1).movedim(1, axis + 1)
    folded = replace(
        layer.channels(torch.arange(len(layer.weight)).repeat(outputs)),
        weight=weight,
        stride=with_axis(layer.stride, axis, 1),
        dilation=with_axis(layer.dilation, axis, 1),
        pad=with_axis(layer.pad, axis, -first, length + last - cells),
    )
    return folded, x


def _native_stride(stride: int) -> int:
    return max(step for step in range(1, MAX_STRIDE + 1) if stride % step == 0)


@rewrites("npu", "RESCALE", "MAX_POOL2D")
def reduce_strides(g: NpuRewriter, value: Value) -> Value | None:
    """a stride above 3 -> pixels folded into channels, or a smaller stride and subsampling"""
    layer, x = Convolution.match(value) or (None, value.inputs[0])
    stride = layer.stride if layer else value.attrs.get("stride", (1, 1))
    if max(stride) <= MAX_STRIDE:
        return None
    if layer and not layer.depthwise:
        for axis in (1, 0):
            if stride[axis] > MAX_STRIDE:
                layer, x = fold_pixels(g, layer, x, axis)
        return layer.build(g, x)
    native = _native_stride(stride[0]), _native_stride(stride[1])
    y = (
        replace(layer, stride=native).build(g, x)
        if layer
        else g.max_pool(x, value.attrs["kernel"], native, value.attrs["pad"])
    )
    return g.subsample(g.subsample(y, 1, stride[0] // native[0]), 2, stride[1] // native[1])


def _by_phases(g: Builder, layer: Convolution, x: Value) -> Value:
    """Pixels a dilation apart become neighbours. The phases lie side by side, each with its own padding."""
    size = [output_length(replace(layer, stride=(1, 1)), x, axis) for axis in (0, 1)]
    for axis, step in enumerate(layer.dilation):
        before, after = layer.pad[2 * axis : 2 * axis + 2]
        x = g.pad(x, axis + 1, before, after + -(x.shape[axis + 1] + before + after) % step)
    (batch, height, width, _), (dy, dx) = x.shape, layer.dilation
    phases = g.reshape(
        g.shuffle(x, (batch, height // dy, dy, width // dx, dx, x.shape[3]), (0, 2, 1, 4, 3, 5)), x.shape
    )
    dense = replace(layer, stride=(1, 1), dilation=(1, 1), pad=(0, layer.kernel[0] - 1, 0, layer.kernel[1] - 1))
    y = dense.build(g, phases)
    y = g.reshape(g.shuffle(y, (batch, dy, height // dy, dx, width // dx, y.shape[3]), (0, 2, 1, 4, 3, 5)), y.shape)
    for axis in (0, 1):
        y = g.subsample(g.narrow(y, axis + 1, 0, size[axis]), axis + 1, layer.stride[axis])
    return y


def _by_rows(g: Builder, layer: Convolution, x: Value) -> Value:
    """A signal cut into rows as long as the dilation has its taps above one another."""
    step, before = layer.dilation[1], layer.pad[2]
    length = output_length(layer, x, 1)
    x = g.pad(x, 2, before % step, -(x.shape[2] + before % step) % step)
    rows = g.reshape(x, (x.shape[0], -1, step, x.shape[3]))
    below = math.ceil(length / step) + layer.kernel[1] - 1 - before // step - rows.shape[1]
    y = replace(layer, weight=layer.weight.transpose(1, 2), dilation=(1, 1), pad=(before // step, below, 0, 0)).build(
        g, rows
    )
    return g.narrow(g.reshape(y, (y.shape[0], 1, -1, y.shape[3])), 2, 0, length)


def _spread(g: Builder, layer: Convolution, x: Value) -> Value:
    """Zeros between the taps."""
    native = [2 - step % 2 for step in layer.dilation]
    gaps = [step // kept for step, kept in zip(layer.dilation, native, strict=True)]
    size = [(taps - 1) * gap + 1 for taps, gap in zip(layer.kernel, gaps, strict=True)]
    weight = layer.weight.new_zeros(len(layer.weight), *size, layer.weight.shape[3])
    weight[:, :: gaps[0], :: gaps[1]] = layer.weight
    return replace(layer, weight=weight, dilation=(native[0], native[1])).build(g, x)


@rewrites("npu", "RESCALE")
def reduce_dilations(g: NpuRewriter, value: Value) -> Value | None:
    """a dilation above 2 -> a dense convolution on rearranged pixels, or zeros between the taps"""
    if (found := Convolution.match(value)) is None or max(found[0].dilation) <= MAX_DILATION:
        return None
    layer, x = found
    if x.shape[1] == value.shape[1] == layer.kernel[0] == layer.stride[1] == 1:
        return _by_rows(g, layer, x)
    if max(layer.stride) > MAX_STRIDE or math.prod(layer.extent) > 256:
        return _by_phases(g, layer, x)
    forms = [lambda x, form=form: form(g, layer, x) for form in (_by_phases, _spread)]
    return forms[g.cheapest(layer.geometry, x, forms)](x)


@rewrites("npu", "TRANSPOSE")
def shuffle_by_concat(g: NpuRewriter, value: Value) -> Value | None:
    """convolution, pixel shuffle -> a convolution for each row of a block, written into one CONCAT"""
    end = under_reshapes(value.inputs[0])
    activation = end if g.private(end, "CLAMP", "TABLE") else None
    rescale = end.inputs[0] if activation else end
    if (
        not g.private(rescale, "RESCALE")
        or g.readers[value.inputs[0]] > 1
        or (found := Convolution.match(rescale)) is None
    ):
        return None
    layer, x = found
    batch, height, width, channels = rescale.shape
    positions = moved_positions(value).reshape(batch * height, -1)
    row = positions[0]
    if layer.depthwise or not torch.equal(positions, row + torch.arange(len(positions))[:, None] * width * channels):
        return None
    kept = int((row // channels == 0).long().argmin()) if width > 1 else channels
    if kept < 2 or channels % kept or channels // kept > 8:
        return None
    parts = row.reshape(-1, width, kept)
    if not torch.equal(parts, parts[:, :1] + torch.arange(width)[:, None] * channels):
        return None

    def form(whole: bool) -> Recipe:
        def shuffle(x: Value) -> Value:
            pieces = [layer.channels(part).build(g, x) for part in ([parts[:, 0].flatten()] if whole else parts[:, 0])]
            pieces = [g.repeat(activation, piece, shape=piece.shape) for piece in pieces] if activation else pieces
            if whole:
                return g.shuffle(pieces[0], (batch * height, width, len(parts), kept), (0, 2, 1, 3))
            return g.concat(pieces, 2)

        return shuffle

    # Reordered weights at least leave the transpose whole blocks of channels to move.
    choice = g.cheapest((layer.geometry, kept), x, [form(whole=True), form(whole=False)])
    if not choice and torch.equal(parts[:, 0].flatten(), torch.arange(channels)):
        return None
    return g.relabel(form(whole=not choice)(x), value.encoding)


@rewrites("npu", "MAX_POOL2D")
def separate_max_pool(g: NpuRewriter, value: Value) -> Value | None:
    """a large MAX_POOL2D -> one along the width, then one along the height"""
    # Pooling takes a cycle for each tap, and at least four.
    (height, width), stride, pad = (value.attrs[key] for key in ("kernel", "stride", "pad"))
    if max(width, 4) * stride[0] + max(height, 4) >= 0.8 * height * width:
        return None
    rows = g.max_pool(value.inputs[0], (1, width), (1, stride[1]), (0, 0, pad[2], pad[3]))
    return g.max_pool(rows, (height, 1), (stride[0], 1), (pad[0], pad[1], 0, 0))
