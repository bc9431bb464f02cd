"""Runs a TOSA graph on torch's kernels. Integer results equal the TOSA reference model's bit for bit."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.errors import InputError
from armc.tosa.ir import Graph, Value

Kernel = Callable[..., Tensor]

_PLAIN: dict[str, Kernel] = {
    "ABS": torch.abs,
    "ADD": torch.add,
    "ARITHMETIC_RIGHT_SHIFT": torch.bitwise_right_shift,
    "BITWISE_AND": torch.bitwise_and,
    "BITWISE_OR": torch.bitwise_or,
    "BITWISE_XOR": torch.bitwise_xor,
    "CEIL": torch.ceil,
    "CLZ": lambda x: (32 - x.double().frexp().exponent).where(x >= 0, 0),
    "COS": torch.cos,
    "EQUAL": torch.eq,
    "ERF": torch.erf,
    "EXP": torch.exp,
    "FLOOR": torch.floor,
    "GREATER": torch.gt,
    "GREATER_EQUAL": torch.ge,
    "IDENTITY": lambda x: x,
    "INTDIV": lambda x, y: torch.div(x, y.where(y != 0, 1), rounding_mode="trunc"),  # TOSA leaves x / 0 undefined
    "LOG": torch.log,
    "LOGICAL_AND": torch.logical_and,
    "LOGICAL_LEFT_SHIFT": torch.bitwise_left_shift,
    "LOGICAL_NOT": torch.logical_not,
    "LOGICAL_OR": torch.logical_or,
    "LOGICAL_XOR": torch.logical_xor,
    "MAXIMUM": torch.maximum,
    "MINIMUM": torch.minimum,
    "MUL": torch.mul,
    "POW": torch.pow,
    "RECIPROCAL": torch.reciprocal,
    "RSQRT": torch.rsqrt,
    "SELECT": torch.where,
    "SIGMOID": torch.sigmoid,
    "SIN": torch.sin,
    "SUB": torch.sub,
    "TANH": torch.tanh,
}
ELEMENTWISE = frozenset({*_PLAIN, "CAST", "CLAMP", "RESCALE", "TABLE"})


def kernel_for(value: Value) -> Kernel:
    """A function from the value's inputs to its elements; the work on constants is done once, here."""
    attrs: dict[str, Any] = value.attrs
    match value.op:
        case "CONST":
            return lambda: value.data
        case "ARITHMETIC_RIGHT_SHIFT" if attrs.get("round"):
            return lambda x, count: (((2 * x.long() >> count) + 1) >> 1).to(value.dtype)
        case "MUL" if value.inputs[0].dtype is torch.int16:
            return lambda a, b: a.int() * b.int()
        case "CONV2D" | "DEPTHWISE_CONV2D":
            return _convolution(value)
        case "RESCALE":
            return _rescale(value)
        case "TABLE":
            return _table(attrs["table"])
        case "MATMUL":
            return _matmul(value)
        case "MAX_POOL2D":
            return _max_pool(value)
        case "AVG_POOL2D":
            return _average_of_rows(value)
        case "RESIZE":
            return _resize(value)
        case "CAST":
            rounds = value.inputs[0].dtype.is_floating_point and value.dtype is torch.int32
            return lambda x: (x.round() if rounds else x).to(value.dtype)
        case "CLAMP":
            return lambda x: x.clamp(attrs["min_val"], attrs["max_val"])
        case "ARGMAX":
            return lambda x: x.argmax(attrs["axis"]).int()
        case "REDUCE_MAX":
            return lambda x: x.amax(attrs["axis"], keepdim=True)
        case "REDUCE_SUM":
            return lambda x: x.sum(attrs["axis"], keepdim=True).to(value.dtype)
        case "CONCAT":
            return lambda *pieces: torch.cat(pieces, attrs["axis"])
        case "GATHER":
            return _gather
        case "PAD":
            pairs = zip(attrs["padding"][-2::-2], attrs["padding"][::-2], strict=True)
            padding = [amount for pair in pairs for amount in pair]
            return lambda x: F.pad(x, padding, value=attrs["pad_const"].item())
        case "RESHAPE":
            return lambda x: x.reshape(value.shape)
        case "REVERSE":
            return lambda x: x.flip(attrs["axis"])
        case "SLICE":
            window = tuple(slice(start, start + size) for start, size in zip(attrs["start"], value.shape, strict=True))
            return lambda x: x[window]
        case "TILE":
            return lambda x: x.repeat(attrs["multiples"])
        case "TRANSPOSE":
            return lambda x: x.permute(attrs["perms"])
    return _PLAIN[value.op]


def _exact_float(value: Value, largest_sum: float) -> torch.dtype:
    """Float arithmetic on integers is exact while every partial sum fits the significand."""
    return torch.float32 if value.dtype.is_floating_point or largest_sum < 2**24 else torch.float64


def _span(x: Value, zero_point: Tensor) -> float:
    return 1.0 if x.dtype.is_floating_point else -x.encoding.limits[0] + abs(zero_point.item())


def _convolution(value: Value) -> Kernel:
    x, weight, bias = value.inputs
    attrs = value.attrs
    if value.op == "CONV2D":
        filters, groups = weight.data.permute(0, 3, 1, 2).float(), 1
    else:
        filters, groups = weight.data.flatten(2).permute(2, 0, 1)[:, None].float(), x.shape[3]
    is_float, zero_point = value.dtype.is_floating_point, attrs["input_zp"].item()
    dtype = _exact_float(value, filters.abs().sum((1, 2, 3), dtype=torch.float64).max().item() * 256)
    filters = filters.to(dtype, memory_format=torch.channels_last)
    top, bottom, left, right = attrs["pad"]
    _, height, width, _ = value.shape
    # Padding both ends by the larger amount, and cropping the result, saves a copy of the input.
    symmetric = top >= bottom and left >= right

    def sums(q: Tensor) -> Tensor:
        image = q.to(dtype, copy=True).sub_(zero_point).permute(0, 3, 1, 2)
        if not symmetric:
            image = F.pad(image, (left, right, top, bottom))
        padding = (top, left) if symmetric else 0
        result = F.conv2d(image, filters, None, attrs["stride"], padding, attrs["dilation"], groups)
        return result.permute(0, 2, 3, 1)[:, :height, :width].to(dtype if is_float else value.dtype)

    def convolve(q: Tensor, *_: Tensor) -> Tensor:
        """A byte at a time, because torch's float32 kernels are many times faster than those for float64."""
        total = sums(q & 255).add_(sums(q >> 8), alpha=256) if q.dtype is torch.int16 else sums(q)
        return total.add_(bias.data).to(value.dtype)

    return convolve


def _matmul(value: Value) -> Kernel:
    (a, b), a_zp, b_zp = value.inputs, value.attrs["a_zp"], value.attrs["b_zp"]
    dtype = _exact_float(value, a.shape[2] * _span(a, a_zp) * _span(b, b_zp))
    return lambda x, y: ((x.to(dtype) - a_zp.item()) @ (y.to(dtype) - b_zp.item())).to(value.dtype)


def _rescale(value: Value) -> Kernel:
    multiplier, shift = value.attrs["multiplier"].long(), value.attrs["shift"].long()
    offset = (1 << (shift - 1)) - value.attrs["input_zp"].long() * multiplier
    zero_point = value.attrs["output_zp"].item()
    low, high = (limit - zero_point for limit in value.encoding.limits)
    nudge = (shift > 31).long() << 30 if value.attrs.get("rounding_mode") == "DOUBLE_ROUND" else None

    def rescale(q: Tensor) -> Tensor:
        wide = q.to(torch.int64, copy=True).reshape(*q.shape or (1,))
        start = offset if nudge is None else offset + nudge.where(wide >= value.attrs["input_zp"], -nudge)
        torch.addcmul(start, wide, multiplier, out=wide).bitwise_right_shift_(shift).clamp_(low, high)
        return wide.to(value.dtype).add_(zero_point).reshape(q.shape)  # wraps twice, which cancels

    return rescale


def interpolated(knots: Tensor) -> Tensor:
    """What a 16-bit table gives for every input, with 7 fraction bits."""
    knots = knots.int()
    return (knots[:-1, None] * 128 + knots.diff()[:, None] * torch.arange(128, dtype=torch.int32)).flatten()


def _table(table: Tensor) -> Kernel:
    table = interpolated(table) if table.dtype is torch.int16 else table
    return lambda q: table.index_select(0, q.int().add_(len(table) // 2).flatten()).reshape(q.shape)


def _gather(rows: Tensor, indices: Tensor) -> Tensor:
    if len(outside := indices[(indices < 0) | (indices >= rows.shape[1])]):  # TOSA leaves the result undefined
        raise InputError(f"the data leads to the index {outside[0]} on an axis of length {rows.shape[1]}")
    return torch.stack([r[i] for r, i in zip(rows, indices, strict=True)])


def _max_pool(value: Value) -> Kernel:
    top, bottom, left, right = value.attrs["pad"]

    def pool(q: Tensor) -> Tensor:
        image = F.pad(q.float().permute(0, 3, 1, 2), (left, right, top, bottom), value=-torch.inf)
        return F.max_pool2d(image, value.attrs["kernel"], value.attrs["stride"]).permute(0, 2, 3, 1).to(value.dtype)

    return pool


def _average_of_rows(value: Value) -> Kernel:
    """The one form that the builder makes. The multiplier is that of reciprocal_scale in the specification."""
    count = value.attrs["kernel"][1]
    bits = (count - 1).bit_length()
    multiplier = (((1 << 30) + 1) << bits) // count
    return lambda q: ((q.sum(2, keepdim=True) * multiplier + (1 << (29 + bits))) >> (30 + bits)).to(value.dtype)


def _resize(value: Value) -> Kernel:
    floating = value.dtype.is_floating_point

    def along(q: Tensor, axis: int) -> Tensor:
        numerator, denominator = value.attrs["scale"][2 * axis - 2 : 2 * axis]
        position = torch.arange(value.shape[axis]) * denominator + value.attrs["offset"][axis - 1]
        index, fraction = position // numerator, position % numerator
        last = q.shape[axis] - 1
        if value.attrs["mode"] == "NEAREST":
            return q.index_select(axis, (index + (2 * fraction >= numerator)).clamp(0, last))
        before, after = (q.index_select(axis, i.clamp(0, last)).to(value.dtype) for i in (index, index + 1))
        fraction = fraction.reshape(-1, *[1] * (3 - axis))
        total = before * (numerator - fraction) + after * fraction
        return (total / numerator if floating else total).to(value.dtype)

    return lambda q: along(along(q, 1), 2)


class Executor:
    def __init__(self, graph: Graph, kernels: Callable[[Value], Kernel] = kernel_for) -> None:
        self.graph = graph
        self.operators = graph.operators()
        self.last_reader = {operand: value for value in self.operators for operand in value.inputs}
        self.kernel = cache(kernels)

    def trace(self, inputs: Sequence[Tensor], wanted: Collection[Value]) -> dict[Value, Tensor]:
        """The elements of every value in `wanted`."""
        live = {value: x.reshape(value.shape) for value, x in zip(self.graph.inputs, inputs, strict=True)}
        # NNPACK's Winograd convolution is not exact.
        with torch.no_grad(), torch.backends.nnpack.flags(enabled=False):
            for value in self.operators:
                live[value] = self.kernel(value)(*(live[operand] for operand in value.inputs))
                for operand in value.inputs:
                    if self.last_reader[operand] is value and operand not in wanted:
                        live.pop(operand, None)
        return live

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        live = self.trace(inputs, set(self.graph.outputs))
        return [live[value] for value in self.graph.outputs]
