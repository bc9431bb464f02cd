"""Which rows of its inputs an operator needs for some rows of its result, and how it computes only those."""

import itertools
import math

import torch

from armc.tosa.builder import Builder, replaced
from armc.tosa.convolution import CONVOLUTIONS, rows_of_kernel
from armc.tosa.executor import ELEMENTWISE
from armc.tosa.ir import Value

Rows = tuple[int, int]

WINDOWED = (*CONVOLUTIONS, "MAX_POOL2D")


def is_image(value: Value) -> bool:
    return len(value.shape) == 4 and value.shape[0] == 1


def _window(value: Value, rows: Rows) -> Rows:
    """The input rows that some rows of a convolution or pool read, padding included."""
    extent, stride = rows_of_kernel(value), value.attrs["stride"][0]
    return rows[0] * stride - value.attrs["pad"][0], (rows[1] - 1) * stride + extent - value.attrs["pad"][0]


def needs(value: Value, rows: Rows) -> list[Rows | None] | None:
    """For each input, the rows that these rows of `value` come from, or None if it is read whole."""
    (start, end), x, height = rows, value.inputs[0], value.shape[1]
    if value.op in WINDOWED:
        first, last = _window(value, rows)
        return [(max(first, 0), min(last, x.shape[1])), None, None][: len(value.inputs)]
    if value.op in ELEMENTWISE or (value.op == "CONCAT" and value.attrs["axis"] > 1):
        return [rows if operand.shape[1] == height else None for operand in value.inputs]
    if value.op == "CONCAT":
        tops = [0, *itertools.accumulate(piece.shape[1] for piece in value.inputs)]
        return [(max(start, top) - top, min(end, bottom) - top) for top, bottom in itertools.pairwise(tops)]
    if value.op == "SLICE":
        return [(start + value.attrs["start"][1], end + value.attrs["start"][1])]
    if value.op == "RESIZE":
        factor, halo = height // x.shape[1], value.attrs["mode"] == "BILINEAR"
        return [(max(start // factor - halo, 0), min(math.ceil(end / factor) + halo, x.shape[1]))]
    if value.op == "RESHAPE" and height % x.shape[1] == 0:
        return [(start * x.shape[1] // height, math.ceil(end * x.shape[1] / height))]
    if value.op == "RESHAPE" and x.shape[1] % height == 0:
        return [(start * x.shape[1] // height, end * x.shape[1] // height)]
    keeps_rows = (
        (value.op == "TRANSPOSE" and value.attrs["perms"][:2] == (0, 1))
        or (value.op == "PAD" and not any(value.attrs["padding"][:4]))
        or (value.op.startswith("RE") and value.attrs.get("axis", 0) > 1)
    )
    return [rows] if keeps_rows else None


def can_stripe(value: Value) -> bool:
    if not value.inputs or not is_image(value) or not is_image(value.inputs[0]) or value.shape[1] < 2:
        return False
    if value.inputs[0].op in CONVOLUTIONS and not can_stripe(value.inputs[0]):  # an accumulator cannot be sliced
        return False
    if value.op in WINDOWED:  # a stripe must not read padding alone
        windows = (_window(value, (row, row + 1)) for row in (0, value.shape[1] - 1))
        return all(last > 0 and first < value.inputs[0].shape[1] for first, last in windows)
    return needs(value, (0, 1)) is not None


def compute_rows(g: Builder, value: Value, inputs: list[Value], rows: Rows, given: Rows) -> tuple[Value, int]:
    """At least `rows` of a value, from the rows `given` of its input, and the number of the first."""
    attrs, (start, end), (first, last), height = dict(value.attrs), rows, given, value.inputs[0].shape[1]
    if value.op == "SLICE":
        columns = g.narrow(inputs[0], 2, attrs["start"][2], value.shape[2])
        return g.narrow(columns, 3, attrs["start"][3], value.shape[3]), start
    if value.op == "CONCAT":
        return g.concat(inputs, attrs["axis"]), start
    if value.op in WINDOWED:
        first, last = _window(value, rows)
        attrs["pad"] = (max(-first, 0), max(last - height, 0), *attrs["pad"][2:])
    elif attrs.get("mode") == "BILINEAR":
        numerator, denominator = attrs["scale"][:2]
        offset = attrs["offset"][0] + start * denominator - first * numerator
        border = offset + (end - start - 1) * denominator - (last - first - 1) * numerator
        attrs |= {"offset": (offset, attrs["offset"][1]), "border": (border, attrs["border"][1])}
    elif value.op in ("RESHAPE", "RESIZE"):  # they give whole blocks of rows
        start, end = first * value.shape[1] // height, last * value.shape[1] // height
    shape = replaced(value.shape, 1, end - start)
    return g.emit(
        value.op, inputs, shape, value.encoding, **attrs | ({"shape": shape} if "shape" in attrs else {})
    ), start


def sums_all_rows(value: Value) -> bool:
    """Whether it is the accumulator of a depthwise kernel as tall as its input, such as that of a global average."""
    if value.op != "DEPTHWISE_CONV2D" or value.dtype is not torch.int32 or any(value.attrs["pad"][:2]):
        return False
    x, weight, _ = value.inputs
    return is_image(x) and x.shape[1] == weight.shape[0] > 1 and value.shape[3] == x.shape[3]


def partial_sum(g: Builder, value: Value, x: Value, rows: Rows) -> Value:
    """What `x`, which holds these rows of its input, adds to such an accumulator. The bias is left out."""
    _, weight, bias = value.inputs
    return g.repeat(value, x, g.constant(weight.data[slice(*rows)]), g.constant(torch.zeros_like(bias.data)))
