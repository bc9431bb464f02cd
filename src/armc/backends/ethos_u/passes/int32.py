"""Int32 arithmetic from what the U55 and U65 have at that width: ADD, SUB, MUL, CLZ, a left shift, and a right shift
that rounds. No step overflows."""

import functools

import torch

from armc.backends.ethos_u.passes.rewriter import NpuRewriter
from armc.tosa.bounds import within
from armc.tosa.executor import kernel_for
from armc.tosa.ir import INT32, Encoding, Value

LEFT, RIGHT = "LOGICAL_LEFT_SHIFT", "ARITHMETIC_RIGHT_SHIFT"
INT16 = Encoding(torch.int16)
_NEAR_ZERO = (-(2**22), 2**22)
_RESCALABLE = (-(2**29), 2**29 - 1)  # what TOSA lets a RESCALE by 1 take


def folded(g: NpuRewriter, x: Value) -> Value:
    """A widened constant as a plain one."""
    return g.constant(kernel_for(x)(x.inputs[0].data)) if x.op == "RESCALE" and x.inputs[0].is_constant else x


def rounded_shift(g: NpuRewriter, x: Value, count: Value | int) -> Value:
    return g.elementwise(RIGHT, x, count, encoding=INT32, round=True)


def is_not_negative(g: NpuRewriter, x: Value) -> Value:
    """1 or 0. Only a negative number has no leading zero."""
    return rounded_shift(g, g.elementwise("ADD", g.elementwise("CLZ", x), 31), 6)


def shifted_down(g: NpuRewriter, x: Value, count: Value) -> Value:
    """`x >> count`, for an `x` from which half the divisor can be taken."""
    minus_half = rounded_shift(g, g.elementwise(LEFT, -1, count), 1)
    return rounded_shift(g, g.elementwise("ADD", x, minus_half), count)


def squeezed(g: NpuRewriter, x: Value) -> Value:
    """Small enough to be rescaled: `x` itself up to 2**22, and beyond that something beyond it on the same side."""
    if within(g.bounds(x), (-(2**28), 2**28)):
        return x
    op = functools.partial(g.elementwise, encoding=INT32)
    high = g.widen(g.rescale(x, 2**-16, Encoding(torch.int8)))
    low = rounded_shift(g, op(LEFT, x, 16), 16)
    return op("ADD", op("MUL", high, 1 << 16), low)


def signed_like_difference(g: NpuRewriter, a: Value, b: Value) -> Value:
    """A value with the sign of `a - b`, small enough to be rescaled."""
    op = functools.partial(g.elementwise, encoding=INT32)
    if all(x.size < op("SUB", a, b).size and within(g.bounds(x), INT16.limits) for x in (a, b)):
        a, b = (
            g.widen(g.rescale(folded(g, x), 1, INT16)) for x in (a, b)
        )  # the large result is then never stored wide
    if within(g.bounds(difference := op("SUB", a, b)), _RESCALABLE):
        return difference
    if any(within(g.bounds(x), _NEAR_ZERO) for x in (a, b)):
        return op("SUB", squeezed(g, a), squeezed(g, b))
    # The sign bits decide, and where they are equal the other 31, whose difference cannot overflow.
    operands = [folded(g, x) for x in (a, b)]
    signs = [op("SUB", 1, is_not_negative(g, x)) for x in operands]
    low_a, low_b = (op("SUB", x, op(LEFT, sign, 31)) for x, sign in zip(operands, signs, strict=True))
    order = op("SUB", is_not_negative(g, op("SUB", low_a, low_b)), is_not_negative(g, op("SUB", low_b, low_a)))
    return op("ADD", op("MUL", op("SUB", signs[1], signs[0]), 2), order)


def chosen(g: NpuRewriter, flags: Value, a: Value, b: Value) -> Value:
    """`a` where the flag is 1, and `b` where it is 0."""
    op = functools.partial(g.elementwise, encoding=a.encoding)
    return op("ADD", op("MUL", a, flags), op("MUL", b, op("SUB", 1, flags)))
