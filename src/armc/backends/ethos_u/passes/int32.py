"""Int32 arithmetic from what the U55 and U65 have at that width: ADD, SUB, MUL, CLZ, a left shift, and a right shift
that rounds. No step overflows."""

import functools

from armc.backends.ethos_u.passes.rewriter import NARROW, NpuRewriter, repairs
from armc.tosa.bounds import within
from armc.tosa.builder import factors_of
from armc.tosa.executor import kernel_for
from armc.tosa.ir import INT32, Value

_LEFT, _RIGHT = "LOGICAL_LEFT_SHIFT", "ARITHMETIC_RIGHT_SHIFT"
_RESCALABLE = (-(2**29), 2**29 - 1)  # what TOSA lets a RESCALE by 1 take


def folded(g: NpuRewriter, x: Value) -> Value:
    """A widened constant as a plain one."""
    return g.constant(kernel_for(x)(x.inputs[0].data)) if x.op == "RESCALE" and x.inputs[0].is_constant else x


def _rounded_shift(g: NpuRewriter, x: Value, count: Value | int) -> Value:
    return g.elementwise(_RIGHT, x, count, encoding=INT32, round=True)


def is_not_negative(g: NpuRewriter, x: Value) -> Value:
    """1 or 0. Only a negative number has no leading zero."""
    return _rounded_shift(g, g.elementwise("ADD", g.elementwise("CLZ", x), 31), 6)


def shifted_down(g: NpuRewriter, x: Value, count: Value) -> Value:
    """`x >> count`, for an `x` from which half the divisor can be taken."""
    minus_half = _rounded_shift(g, g.elementwise(_LEFT, -1, count), 1)
    return _rounded_shift(g, g.elementwise("ADD", x, minus_half), count)


def signed_like_difference(g: NpuRewriter, a: Value, b: Value) -> Value:
    """A value with the sign of `a - b`, small enough to be rescaled."""
    op = functools.partial(g.elementwise, encoding=INT32)
    if within(g.bounds(difference := op("SUB", a, b)), _RESCALABLE):
        return difference
    # The sign bits decide, and where they are equal the other 31, whose difference cannot overflow.
    operands = [folded(g, x) for x in (a, b)]
    signs = [op("SUB", 1, is_not_negative(g, x)) for x in operands]
    low_a, low_b = (op("SUB", x, op(_LEFT, sign, 31)) for x, sign in zip(operands, signs, strict=True))
    order = op("SUB", is_not_negative(g, op("SUB", low_a, low_b)), is_not_negative(g, op("SUB", low_b, low_a)))
    return op("ADD", op("MUL", op("SUB", signs[1], signs[0]), 2), order)


def chosen(g: NpuRewriter, flags: Value, a: Value, b: Value) -> Value:
    """`a` where the flag is 1, and `b` where it is 0."""
    op = functools.partial(g.elementwise, encoding=a.encoding)
    return op("ADD", op("MUL", a, flags), op("MUL", b, op("SUB", 1, flags)))


@repairs(_RIGHT)
def shift_with_rounding(g: NpuRewriter, value: Value) -> Value | None:
    """a right shift that drops bits, which Vela makes round -> one that rounds, corrected"""
    if value.attrs.get("round"):
        return None
    op = functools.partial(g.elementwise, encoding=INT32)
    x, count = (folded(g, operand) for operand in value.inputs)
    if g.bounds(x)[0] >= -(2**30):
        return g.relabel(shifted_down(g, x, count), value.encoding)
    dropped = op(_LEFT, op(_LEFT, x, op("SUB", 31, count)), 1)  # its sign is the bit that rounds up
    excess = op("SUB", 1, is_not_negative(g, dropped))
    return op("SUB", _rounded_shift(g, x, count), excess, encoding=value.encoding)


def _is_narrow_extreme(g: NpuRewriter, value: Value) -> bool:
    """Whether it stands between RESCALEs by 1 from and to one narrow type, which Vela makes one operation of."""
    if g.readers[value] > 1 or not g.users[value]:
        return False
    (user,) = g.users[value]
    if any(x.op != "RESCALE" or factors_of(x).tolist() != [1] for x in (*value.inputs, user)):
        return False
    return user.dtype in NARROW and all(x.inputs[0].dtype is user.dtype for x in value.inputs)


@repairs("MAXIMUM", "MINIMUM")
def extremes_by_sign(g: NpuRewriter, value: Value) -> Value | None:
    """MAXIMUM or MINIMUM of int32 -> a choice by the sign of the difference"""
    if _is_narrow_extreme(g, value):
        return None
    a, b = (folded(g, x) for x in value.inputs)
    flags = is_not_negative(g, signed_like_difference(g, a, b))
    result = g.relabel(chosen(g, flags, a, b) if value.op == "MAXIMUM" else chosen(g, flags, b, a), value.encoding)
    g.bounds.known[result] = g.bounds(value)
    return result


@repairs("ABS")
def abs_by_sign(g: NpuRewriter, value: Value) -> Value:
    """ABS of int32 -> a product with the sign"""
    (x,) = value.inputs
    sign = g.elementwise("SUB", g.elementwise("MUL", is_not_negative(g, x), 2), 1)
    return g.elementwise("MUL", x, sign, encoding=value.encoding)
