"""Operators that the U55 and U65 lack, in terms of those they have."""

import itertools
import math

import torch
from torch import Tensor

from armc.backends.ethos_u.passes.int32 import INT16, LEFT, RIGHT
from armc.backends.ethos_u.passes.rewriter import NARROW, NpuRewriter
from armc.lowering.elementwise import COARSE_FACTOR
from armc.registry import rewrites
from armc.tosa.builder import factors_of, replaced
from armc.tosa.convolution import Convolution
from armc.tosa.ir import INT32, Encoding, Value

MAX_GATHERED = 4096


def _factors(resize: Value) -> tuple[int, int]:
    return resize.attrs["scale"][0] // 2, resize.attrs["scale"][2] // 2


def _interleave(g: NpuRewriter, phases: list[list[Value]]) -> Value:
    """Pixel (y, x) of each block comes from phases[y][x]. Operators write straight into a CONCAT, so this is free."""
    return g.concat([g.concat(row, 3) for row in phases], 2)


@rewrites("npu", "RESIZE")
def repeat_pixels(g: NpuRewriter, value: Value) -> Value | None:
    """nearest RESIZE of a batch, or by other factors than 2, 4 or 8 -> copies"""
    rows, columns = _factors(value)
    if value.attrs["mode"] != "NEAREST" or (rows == columns in (2, 4, 8) and value.shape[0] == 1):
        return None
    return g.concat([g.concat([value.inputs[0]] * columns, 3)] * rows, 2)


@rewrites("npu", "RESCALE")
def bilinear_to_depthwise(g: NpuRewriter, value: Value) -> Value | None:
    """bilinear RESIZE -> one 2x2 depthwise convolution for each pixel of a block"""
    (resize,) = value.inputs
    if resize.op != "RESIZE" or resize.attrs["mode"] != "BILINEAR":
        return None
    (x,), factors = resize.inputs, _factors(resize)
    x = g.relabel(x, Encoding(x.dtype))
    for axis in (1, 2):  # samples beyond the edge repeat it
        x = g.concat([g.narrow(x, axis, 0, 1), x, g.narrow(x, axis, x.shape[axis] - 1, 1)], axis)

    def phase(*offsets: int) -> Value:
        starts, fractions = zip(
            *(divmod(2 * o + 1 + f, 2 * f) for o, f in zip(offsets, factors, strict=True)), strict=True
        )
        taps = torch.outer(*(torch.tensor([2 * f - part, part]) for part, f in zip(fractions, factors, strict=True)))
        common = math.gcd(256, *taps.flatten().tolist())  # a power of two, which leaves the multiplier as it is
        window = g.narrow(g.narrow(x, 1, starts[0], x.shape[1] - 1), 2, starts[1], x.shape[2] - 1)
        weight = (taps // common).to(torch.int8).expand(x.shape[3], 2, 2)[..., None]
        channels = torch.zeros(x.shape[3], dtype=torch.int64)
        layer = Convolution(weight, channels, factors_of(value) * common + channels, value.encoding, depthwise=True)
        return layer.build(g, window)

    return _interleave(g, [[phase(row, column) for column in range(factors[1])] for row in range(factors[0])])


@rewrites("npu", "REVERSE")
def reverse_by_width(g: NpuRewriter, value: Value) -> Value | None:
    """REVERSE of the channels or the batch -> REVERSE of the width"""
    (x,), axis = value.inputs, value.attrs["axis"]
    if len(x.shape) == 4 and axis in (1, 2):
        return None
    rows = g.reshape(x, (1, math.prod(x.shape[:axis]), x.shape[axis], -1))
    return g.emit("REVERSE", [rows], rows.shape, x.encoding, axis=2)


def _largest(g: NpuRewriter, x: Value, axis: int) -> Value:
    while (length := x.shape[axis]) > 1:
        half = (length + 1) // 2
        x = g.elementwise("MAXIMUM", g.narrow(x, axis, 0, half), g.narrow(x, axis, length - half, half))
    return x


@rewrites("npu", "REDUCE_MAX")
def reduce_by_halves(g: NpuRewriter, value: Value) -> Value | None:
    """REDUCE_MAX of int32 -> MAXIMUM of halves"""
    return _largest(g, value.inputs[0], value.attrs["axis"]) if value.dtype is torch.int32 else None


def _countdown(x: Value, axis: int, dtype: torch.dtype, last: int = 0) -> Tensor:
    steps = torch.arange(x.shape[axis] - 1, -1, -1) + last
    return steps.to(dtype).reshape(replaced([1] * len(x.shape), axis, -1))


def _rank_in_low_byte(g: NpuRewriter, x: Value, axis: int) -> Value:
    """Each 8-bit element with its rank below it is one 16-bit key, so one maximum finds both."""
    countdown = g.constant(_countdown(x, axis, torch.int8, -128), Encoding(torch.int8, None, -128))
    factor = COARSE_FACTOR[torch.int8]
    total = g.elementwise("ADD", g.widen(g.relabel(x, Encoding(x.dtype)), factor), g.widen(countdown, factor / 256))
    key = g.widen(g.reduce("REDUCE_MAX", g.rescale(total, 256 / factor, INT16), axis))
    return g.elementwise("SUB", key, g.elementwise(LEFT, g.elementwise(RIGHT, key, 8), 8))


def _rank_among_maxima(g: NpuRewriter, x: Value, axis: int) -> Value:
    rank = INT16 if x.shape[axis] <= 32767 else INT32
    hits = g.cast(g.elementwise("EQUAL", g.widen(x), g.widen(g.reduce("REDUCE_MAX", x, axis))), torch.int8)
    countdown = g.constant(_countdown(x, axis, rank.dtype))
    ranks = g.requantize(g.elementwise("MUL", g.widen(g.rescale(hits, 1, rank)), g.widen(countdown)), rank)
    return g.widen(g.reduce("REDUCE_MAX", ranks, axis))


@rewrites("npu", "ARGMAX")
def argmax_by_ranks(g: NpuRewriter, value: Value) -> Value:
    """ARGMAX -> the first position that holds the maximum"""
    (x,), axis = value.inputs, value.attrs["axis"]
    length = x.shape[axis]
    highest_rank = _rank_in_low_byte if x.dtype is torch.int8 and length <= 256 else _rank_among_maxima
    return g.elementwise("SUB", length - 1, highest_rank(g, x, axis))


@rewrites("npu", "GATHER")
def gather_by_arithmetic(g: NpuRewriter, value: Value) -> Value | None:
    """GATHER -> slices for constant indices, else a product with one-hot rows"""
    rows, indices = value.inputs
    _, count, width = rows.shape
    if indices.is_constant:
        listed = indices.data.flatten().tolist()
        runs = [[i for _, i in run] for _, run in itertools.groupby(enumerate(listed), lambda pair: pair[1] - pair[0])]
        if len(runs) <= 256 or count > MAX_GATHERED:
            return (
                g.concat([g.narrow(rows, 1, run[0], len(run)) for run in runs], 1)
                if len(runs) <= MAX_GATHERED
                else None
            )
    if count > (65536 if rows.is_constant and rows.dtype in NARROW else MAX_GATHERED):
        return None
    positions = g.constant(torch.arange(count, dtype=torch.int32).reshape(1, 1, 1, count))
    column = g.elementwise("ADD", g.reshape(indices, (1, 1, -1, 1)), 0, bounds=(0, count - 1))
    one_hot = g.cast(g.elementwise("EQUAL", column, positions), torch.int8)
    bare = Encoding(rows.dtype)

    def select(table: Tensor, gain: int = 1) -> Value:
        return Convolution.exact(table.t()[:, None, None], one_hot, bare, gain).build(g, one_hot)

    if rows.is_constant and rows.dtype is torch.int8:
        total = select(rows.data[0])
    elif rows.is_constant and rows.dtype is torch.int16:  # weights have 8 bits, so a byte at a time
        high, low = select(rows.data[0] >> 8, 256), select((rows.data[0] & 255) - 128)
        total = g.elementwise(
            "ADD", g.widen(high), g.widen(g.requantize(g.elementwise("ADD", g.widen(low), 128), bare))
        )
    elif rows.dtype is not torch.int8:
        columns = g.widen(g.relabel(g.reshape(g.transpose(rows, (0, 2, 1)), (1, 1, width, count)), bare))
        products = g.elementwise("MUL", g.widen(g.reshape(one_hot, (1, -1, 1, count))), columns, encoding=INT32)
        total = g.reduce("REDUCE_SUM", products, 3)
    else:
        total = g.matmul(g.reshape(one_hot, (1, -1, count)), g.relabel(rows, bare))
    return g.relabel(g.requantize(total, bare), value.encoding)
