"""Operators that move data, and resizing."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from armc.errors import CannotLowerError
from armc.graph.symbol import aten
from armc.lowering.context import Context, lowers
from armc.lowering.view import View, channels_last
from armc.tosa.builder import accumulator, replaced
from armc.tosa.ir import Encoding

MAX_RANK = 6  # of TOSA's 8K level


@lowers(aten.reshape.default)
def reshape(g: Context, x: View, _: object) -> View:
    return g.converted(x).reshaped(g, g.shape)


@lowers(aten.permute.default)
def permute(g: Context, x: View, dims: Sequence[int]) -> View:
    return g.converted(x).permuted([dim % len(dims) for dim in dims])


@lowers(aten.slice.Tensor)
def slice_(g: Context, x: View, dim: int, start: int, end: int, step: int) -> View:
    window = range(x.shape[dim])[start:end:step]
    value, axis = x.around(g, dim % len(x.shape))
    span = min(len(window) * step, x.shape[dim] - window.start)
    return g.converted(g.result(g.subsample(g.narrow(value, axis, window.start, span), axis, step), x))


@lowers(aten.cat.default)
def cat(g: Context, pieces: list[View], dim: int) -> View:
    dim %= len(g.shape)
    lead = max(pieces, key=lambda x: (not x.value.is_constant, sum(n > 1 for n in x.shape), x.value.size))
    if all(user.target is aten.conv2d.default for user in g.node.users):
        lead = lead.ordered(g, channels_last(4))
    value, axis = lead.around(g, dim)
    stored = (g.converted(piece).ordered(g, lead.order).value for piece in pieces)
    return g.result(g.concat([g.reshape(piece, replaced(value.shape, axis, -1)) for piece in stored], axis), lead)


@lowers(aten.constant_pad_nd.default)
def pad(g: Context, x: View, amounts: Sequence[int], filler: float) -> View:
    x, stored = g.converted(x), g.out.encode(torch.tensor(filler)).item()
    for index, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        if min(before, after) < 0:
            raise CannotLowerError("TOSA cannot pad by a negative amount; enable the pass simplify-movement")
        dim = len(x.shape) - 1 - index
        if before or after:
            value, axis = x.around(g, dim)
            x = View(g.pad(value, axis, before, after, stored), replaced(x.shape, dim, g.shape[dim]), x.order)
    return x


@lowers(aten.expand.default)
def expand(g: Context, x: View, *_: object, **__: object) -> View:
    return expanded(g, g.converted(x))


def expanded(g: Context, x: View) -> View:
    x = x.reshaped(g, (1,) * (len(g.shape) - len(x.shape)) + x.shape)
    # A new axis is stored just outside the one that follows it, which keeps the channels innermost.
    order = [axis for axis in x.order if x.shape[axis] > 1]
    for axis in reversed([axis for axis, length in enumerate(x.shape) if length == 1]):
        is_spatial = len(g.shape) == 4 and axis > 1 and order[-1:] == [1]
        order.insert(
            0 if is_spatial and axis == 3 else order.index(axis + 1) if axis + 1 in order else len(order), axis
        )
    x = x.ordered(g, order)
    for dim in order:
        if x.shape[dim] != g.shape[dim]:
            value, axis = x.around(g, dim)
            tiled = g.expand(value, replaced(value.shape, axis, g.shape[dim]))
            x = View(tiled, replaced(x.shape, dim, g.shape[dim]), x.order)
    return x


@lowers(aten.flip.default)
def flip(g: Context, x: View, dims: Sequence[int]) -> View:
    x = g.converted(x)
    for dim in dims:
        value, axis = x.around(g, dim % len(x.shape))
        x = g.result(g.emit("REVERSE", [value], value.shape, value.encoding, axis=axis), x)
    return x


@lowers(aten.index_select.default)
def index_select(g: Context, x: View, dim: int, index: View) -> View:
    x = g.converted(x).ordered(g, [dim, *(axis for axis in x.order if axis != dim)])
    rows, indices = g.reshape(x.value, (1, x.shape[dim], -1)), g.reshape(g.widen(index.value), (1, -1))
    rows = g.cast(rows, torch.int8) if rows.dtype is torch.bool else rows  # GATHER has no bool form
    gathered = g.emit("GATHER", [rows, indices], (1, indices.size, rows.shape[2]), rows.encoding)
    return g.result(g.cast(gathered, g.out.dtype), x).as_image(g)


@lowers(aten.upsample_nearest2d.default, aten.upsample_bilinear2d.default)
def resize(g: Context, x: View, _: object, *options: object) -> View:
    factors = [new // old for new, old in zip(g.shape[2:], x.shape[2:], strict=True)]
    if any(options) or math.prod(factors) * math.prod(x.shape) != math.prod(g.shape):
        raise CannotLowerError("it does not resize by a whole factor; enable the pass decompose-upsample")
    is_nearest = g.node.target is aten.upsample_nearest2d.default
    images = g.converted(x).exactly(g, channels_last(4))
    encoding = images.encoding
    if encoding.scale and not is_nearest:
        encoding = Encoding(accumulator(encoding.dtype), encoding.scale / (4 * math.prod(factors)))
    resized = g.emit(
        "RESIZE",
        [images],
        [g.shape[axis] for axis in channels_last(4)],
        encoding,
        mode="NEAREST" if is_nearest else "BILINEAR",
        scale=(2 * factors[0], 2, 2 * factors[1], 2),  # samples lie at the centres of pixels
        offset=tuple(1 - factor for factor in factors),
        border=tuple(factor - 1 for factor in factors),
    )
    if encoding is not images.encoding:
        # RESIZE knows no zero point, but its weights sum to one, so the zero point passes through it unchanged.
        resized = g.relabel(g.requantize(resized, replace(g.out, zero_point=0)), g.out)
    return View(resized, g.shape, channels_last(4))
