"""Arithmetic, comparisons, logic and casts."""

import math

import torch

from armc.errors import CannotLowerError
from armc.graph.symbol import aten, dtype_of, is_float, scalar_of
from armc.lowering.context import Context, lowers
from armc.lowering.movement import MAX_RANK, expanded
from armc.lowering.view import View
from armc.tosa.bounds import Bounds
from armc.tosa.ir import INT32, Encoding, Value

NAMES: dict[object, str] = {
    aten.add.Tensor: "ADD",
    aten.sub.Tensor: "SUB",
    aten.mul.Tensor: "MUL",
    aten.maximum.default: "MAXIMUM",
    aten.minimum.default: "MINIMUM",
    aten.eq.Tensor: "EQUAL",
    aten.gt.Tensor: "GREATER",
    aten.ge.Tensor: "GREATER_EQUAL",
    aten.logical_and.default: "LOGICAL_AND",
    aten.logical_or.default: "LOGICAL_OR",
    aten.logical_xor.default: "LOGICAL_XOR",
    aten.logical_not.default: "LOGICAL_NOT",
    aten.bitwise_and.Tensor: "BITWISE_AND",
    aten.bitwise_or.Tensor: "BITWISE_OR",
    aten.bitwise_xor.Tensor: "BITWISE_XOR",
    aten.bitwise_left_shift.Tensor: "LOGICAL_LEFT_SHIFT",
    aten.bitwise_right_shift.Tensor: "ARITHMETIC_RIGHT_SHIFT",
    aten.div.Tensor_mode: "INTDIV",
}
# The U55 adds in one operation if it scales both operands by one whole number of 16 bits, or shifts the coarser one
# by a fixed count and scales the other. Vela also accepts two different whole numbers, and then drops the larger.
_EQUAL_FACTOR = 1 << 14
COARSE_FACTOR = {torch.int8: 1 << 19, torch.int16: 1 << 14}


def _aligned(g: Context, *operands: View) -> tuple[list[Value], View]:
    if sum(length > 1 for length in g.shape) > MAX_RANK:  # without broadcasts all axes can be merged
        operands = tuple(x if x.value.size == 1 else expanded(g, x) for x in operands)
    return g.aligned(*operands)


@lowers(*NAMES)
def binary(g: Context, *operands: View, **options: object) -> View:
    op, node = NAMES[g.node.target], g.node
    if options not in ({}, {"rounding_mode": "trunc"}) or not all(isinstance(x, View) for x in operands):
        raise CannotLowerError("its operands are not plain tensors; enable the pass align-operands")
    is_quantized = is_float(node.all_input_nodes[0]) and any(x.encoding.scale for x in operands)
    if is_quantized and op == "MUL" and (gain := scalar_of(node.args[1]) or 0) > 0:
        return g.result(g.requantize(operands[0].value, g.out, gain), operands[0].reshaped(g, g.shape))
    if is_quantized and op in ("MAXIMUM", "MINIMUM"):
        operands = tuple(map(g.converted, operands))
    values, lead = _aligned(g, *operands)
    if is_quantized:
        return g.result(_quantized(g, op, *g.same_width(*values)), lead)
    if values[0].dtype is torch.bool or values[0].dtype.is_floating_point:
        return g.result(g.elementwise(op, *values), lead)
    a, b = map(g.widen, values)
    if op == "ARITHMETIC_RIGHT_SHIFT":  # TOSA leaves longer shifts undefined
        b = g.elementwise("MINIMUM", b, 31)
    result = g.elementwise(op, a, b)
    may_overflow = op in ("ADD", "SUB", "MUL", "INTDIV", "LOGICAL_LEFT_SHIFT")
    return g.result(wrapped(g, result) if may_overflow else g.requantize(result, g.out), lead)


def wrapped(g: Context, x: Value) -> Value:
    """An int32 in the node's integer type. PyTorch drops the high bits, whereas the NPU would saturate."""

    def below(x: Value, shift: int) -> Value:
        high = g.elementwise("ARITHMETIC_RIGHT_SHIFT", x, shift)
        return g.elementwise("SUB", x, g.elementwise("LOGICAL_LEFT_SHIFT", high, bits))

    if (bits := 8 * g.out.dtype.itemsize) < 32:
        x = below(below(x, bits), bits - 1) if dtype_of(g.node).is_signed else below(x, bits)
    return g.requantize(x, g.out)


def _quantized(g: Context, op: str, a: Value, b: Value) -> Value:
    if op == "MUL":
        total = Encoding(torch.int32, a.encoding.step * b.encoding.step)
        return g.requantize(g.elementwise(op, g.widen(a), g.widen(b), encoding=total), g.out)
    if op not in ("ADD", "SUB") and a.encoding == b.encoding:
        result = g.elementwise(op, g.widen(a), g.widen(b))
    else:
        coarse = max(a.encoding.step, b.encoding.step)
        ratios = [_ratio(x.encoding.step / coarse, op) for x in (a, b)]
        factor = _EQUAL_FACTOR if min(ratios) == 1 else COARSE_FACTOR[a.dtype]
        operands = (g.widen(x, factor * ratio) for x, ratio in zip((a, b), ratios, strict=True))
        result = g.elementwise(op, *operands, encoding=Encoding(torch.int32, coarse / factor))
    return result if result.dtype is torch.bool else g.requantize(result, g.out)


def _ratio(ratio: float, op: str) -> float:
    """A comparison takes a near fraction, so that numbers are equal although their scales were rounded."""
    if op in ("ADD", "SUB"):
        return 1 if math.isclose(ratio, 1, rel_tol=1e-7) else ratio
    numerator = max(math.floor(_EQUAL_FACTOR * ratio), 1)
    return numerator / round(numerator / ratio)


@lowers(aten.where.self)
def where(g: Context, condition: View, a: View, b: View) -> View:
    values, lead = _aligned(g, condition, g.converted(a), g.converted(b))
    return g.result(g.elementwise("SELECT", *values), lead)


@lowers(aten.clamp.default)
def clamp(g: Context, x: View, low: float | None, high: float | None) -> View:
    if not is_float(g.node):
        raise CannotLowerError("TOSA's CLAMP has no int32 form; enable the pass decompose-clamp")
    high = math.inf if high is None else high
    bounds = torch.tensor([min(-math.inf if low is None else low, high), high])
    return g.result(g.clamp(g.converted(x).value, *g.out.encode(bounds).tolist()), x)


@lowers(aten._to_copy.default)
def cast(g: Context, x: View, dtype: torch.dtype) -> View:
    value, out = x.value, g.out
    if is_float(g.node.all_input_nodes[0]) and not dtype.is_floating_point:
        value = _truncated(g, value)
    elif value.dtype is torch.bool:
        value = g.cast(value, torch.int8)
    elif not dtype.is_floating_point and torch.promote_types(dtype_of(g.node.all_input_nodes[0]), dtype) is not dtype:
        return g.result(wrapped(g, g.widen(value)), x)
    if out.dtype.is_floating_point:
        return g.result(g.cast(value if value.dtype.is_floating_point else g.widen(value), out.dtype), x)
    # RESCALE is undefined for inputs that it would take beyond 2**29.
    if value.dtype is torch.int32 and out.scale and max(map(abs, Bounds()(value))) / out.scale >= 2**29:
        low, high = ((limit - out.zero_point) * out.scale for limit in out.limits)
        value = g.clamp(value, max(low - 1, -(2**31)), min(high + 1, 2**31 - 1))
    return g.result(g.requantize(value, out), x)


def _truncated(g: Context, x: Value) -> Value:
    """Towards zero, whereas CAST and RESCALE round to nearest."""
    if x.dtype.is_floating_point:
        whole = g.elementwise("FLOOR", g.clamp(x, 0, math.inf)), g.elementwise("CEIL", g.clamp(x, -math.inf, 0))
        return g.cast(g.elementwise("ADD", *whole), torch.int32)
    g.slack[g.node] = 1
    bits = max(0, min(12, 28 - math.ceil(math.log2(x.encoding.step * 2 ** (8 * x.dtype.itemsize)))))
    fine = g.rescale(x, x.encoding.step * 2**bits, INT32)
    # A whole number is stored up to half a step short of itself, and must not drop to the next one.
    reach = min(math.ceil(x.encoding.step / 2 * 2**bits), (2**bits - 1) // 2)
    sign = g.elementwise("ARITHMETIC_RIGHT_SHIFT", fine, 31)
    bias = g.elementwise("ADD", g.elementwise("MUL", sign, 1 - 2**bits + 2 * reach), reach)
    return g.elementwise("ARITHMETIC_RIGHT_SHIFT", g.elementwise("ADD", fine, bias), bits)
