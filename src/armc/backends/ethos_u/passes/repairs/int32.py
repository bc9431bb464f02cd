"""The int32 operators that the U55 and U65 lack, or that Vela gets wrong on them."""

import functools

import torch

from armc.backends.ethos_u.passes.int32 import (
    INT16,
    LEFT,
    RIGHT,
    chosen,
    folded,
    is_not_negative,
    rounded_shift,
    shifted_down,
    signed_like_difference,
    squeezed,
)
from armc.backends.ethos_u.passes.repairs.rescales import absorbs_operands
from armc.backends.ethos_u.passes.rewriter import NpuRewriter, repairs
from armc.tosa.bounds import within
from armc.tosa.ir import INT32, Value


@repairs(RIGHT)
def shift_with_rounding(g: NpuRewriter, value: Value) -> Value | None:
    """a right shift that drops bits, which Vela makes round -> one that rounds, corrected"""
    if value.attrs.get("round"):
        return None
    op = functools.partial(g.elementwise, encoding=INT32)
    x, count = (folded(g, operand) for operand in value.inputs)
    if g.bounds(x)[0] >= -(2**30):
        return g.relabel(shifted_down(g, x, count), value.encoding)
    dropped = op(LEFT, op(LEFT, x, op("SUB", 31, count)), 1)  # its sign is the bit that rounds up
    excess = op("SUB", 1, is_not_negative(g, dropped))
    return op("SUB", rounded_shift(g, x, count), excess, encoding=value.encoding)


def _limits_of_clamp(g: NpuRewriter, value: Value) -> tuple[int, int] | None:
    """Those of a MINIMUM of a MAXIMUM, if they are scalars of 16 bits."""
    if value.op != "MINIMUM" or not g.private(value.inputs[0], "MAXIMUM"):
        return None
    ends = value.inputs[0].inputs[1], value.inputs[1]
    (low, at_most), (at_least, high) = map(g.bounds, ends)
    is_clamp = all(end.size == 1 for end in ends) and low == at_most <= at_least == high
    return (low, high) if is_clamp and within((low, high), INT16.limits) else None


@repairs("MINIMUM")
def clamp_in_16_bits(g: NpuRewriter, value: Value) -> Value | None:
    """MAXIMUM and MINIMUM of int32 with small scalars -> a RESCALE that saturates, and CLAMP"""
    if (limits := _limits_of_clamp(g, value)) is None:
        return None
    narrow = g.clamp(g.rescale(squeezed(g, value.inputs[0].inputs[0]), 1, INT16), *limits)
    return g.relabel(g.widen(narrow), value.encoding)


@repairs("MAXIMUM", "MINIMUM")
def extremes_by_sign(g: NpuRewriter, value: Value) -> Value | None:
    """MAXIMUM or MINIMUM of int32 -> a choice by the sign of the difference"""
    is_half_a_clamp = any(user.inputs[0] is value and _limits_of_clamp(g, user) for user in g.users[value])
    if is_half_a_clamp or absorbs_operands(g, value):
        return None
    a, b = (folded(g, x) for x in value.inputs)
    flags = is_not_negative(g, signed_like_difference(g, a, b))
    return g.relabel(chosen(g, flags, a, b) if value.op == "MAXIMUM" else chosen(g, flags, b, a), value.encoding)


@repairs("ABS")
def abs_by_sign(g: NpuRewriter, value: Value) -> Value:
    """ABS of int32 -> a product with the sign"""
    (x,) = value.inputs
    sign = g.elementwise("SUB", g.elementwise("MUL", is_not_negative(g, x), 2), 1)
    return g.elementwise("MUL", x, sign, encoding=value.encoding)


@repairs("REVERSE")
def reverse_by_halves(g: NpuRewriter, value: Value) -> Value | None:
    """REVERSE of int32, which would be a pool -> one of the high 16 bits and one of the low"""
    if value.dtype is not torch.int32:
        return None
    op, (x,) = functools.partial(g.elementwise, encoding=INT32), value.inputs
    high = op(RIGHT, x, 16)
    low = op("SUB", op("SUB", x, op("MUL", high, 1 << 16)), 1 << 15)
    halves = (g.rescale(half, 1, INT16) for half in (high, low))
    high, low = (g.widen(g.emit(value.op, [half], half.shape, half.encoding, **value.attrs)) for half in halves)
    return op("ADD", op("MUL", high, 1 << 16), op("ADD", low, 1 << 15), encoding=value.encoding)
