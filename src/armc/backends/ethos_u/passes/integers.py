"""The U55 and U65 have no divider and no bitwise logic. Shifts, sums and products do the same, and never overflow."""

import functools
import itertools

from armc.backends.ethos_u.passes.int32 import LEFT, RIGHT, folded, is_not_negative, shifted_down
from armc.backends.ethos_u.passes.rewriter import NpuRewriter
from armc.registry import rewrites
from armc.tosa.ir import INT32, Value


def _bits(x: Value) -> int:
    """From this bit on, all are the sign."""
    return min(8 * (x.inputs[0] if x.op == "RESCALE" else x).dtype.itemsize, 31)


@rewrites("npu", "INTDIV")
def long_division(g: NpuRewriter, value: Value) -> Value:
    """INTDIV -> one shift and subtraction for each bit of the quotient"""
    op = functools.partial(g.elementwise, encoding=INT32)
    x, y = (folded(g, operand) for operand in value.inputs)
    signs = [op("SUB", op("MUL", is_not_negative(g, operand), 2), 1) for operand in (x, y)]
    dividend, divisor = (op("MUL", v, op("MUL", sign, -1)) for v, sign in zip((x, y), signs, strict=True))
    # Both are now negative, where -2**31 fits too. The quotient is 1 + (|x| - |y|) // |y|, or 0 if that is negative.
    rest = op("SUB", divisor, dividend)
    quotient, bits = is_not_negative(g, rest), _bits(x)
    rest = op("MUL", rest, quotient)
    if y.is_constant and y.size == 1 and (size := abs(int(y.data))) > 1:  # a product leaves only two bits to find
        estimate = op("SUB", g.rescale(rest, 1 / size, INT32), 2)
        estimate = op("MUL", estimate, is_not_negative(g, estimate))
        quotient, rest, bits = op("ADD", quotient, estimate), op("ADD", rest, op("MUL", estimate, divisor)), 2
    for bit in reversed(range(bits)):
        surplus = op("ADD", shifted_down(g, rest, g.full_like(rest, bit)), divisor)
        digit = op("MUL", is_not_negative(g, surplus), 1 << bit)
        quotient, rest = op("ADD", quotient, digit), op("ADD", rest, op("MUL", digit, divisor))
    return g.relabel(op("MUL", quotient, op("MUL", *signs)), value.encoding)


@rewrites("npu", "BITWISE_AND", "BITWISE_OR", "BITWISE_XOR")
def bitwise_by_fields(g: NpuRewriter, value: Value) -> Value:
    """bitwise operators -> a sum over the bits, or over the runs of equal bits of a constant"""
    op = functools.partial(g.elementwise, encoding=INT32)
    x, y = sorted((folded(g, operand) for operand in value.inputs), key=lambda operand: operand.is_constant)
    cuts = list(range(max(_bits(x), _bits(y)) + 1))
    if y.is_constant:
        cuts = [0, *(bit for bit in range(1, 32) if ((y.data >> bit ^ y.data >> bit - 1) & 1).any())]
    upper = {bit: op(LEFT, op(RIGHT, x, bit), bit) if bit else x for bit in cuts}
    both = op("MUL", upper[cuts[-1]], op("MUL", op(RIGHT, y, 31), -1))
    for low, high in itertools.pairwise(cuts):
        is_set = op("SUB", op(RIGHT, y, low), op("MUL", op(RIGHT, y, low + 1), 2))
        both = op("ADD", both, op("MUL", op("SUB", upper[low], upper[high]), is_set))
    if value.op != "BITWISE_AND":  # x - (x & y) has no bit in common with y
        both = op("ADD", op("SUB", x, both), y if value.op == "BITWISE_OR" else op("SUB", y, both))
    return g.relabel(both, value.encoding)
