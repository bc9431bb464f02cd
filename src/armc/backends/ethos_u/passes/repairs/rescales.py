"""Leaves no RESCALE of a narrow tensor that Vela must place by itself.

Vela merges such a RESCALE into the operator before it, and then loses that operator's saturation or clips the wider
result to the narrower range. As an operand of an elementwise operation or a sum, a RESCALE is safe and free.
"""

import torch

from armc.backends.ethos_u.passes.elementwise import as_product, is_widened
from armc.backends.ethos_u.passes.int32 import folded
from armc.backends.ethos_u.passes.rewriter import NARROW, NpuRewriter, repairs
from armc.lowering.elementwise import COARSE_FACTOR
from armc.tosa.builder import factors_of, scalar
from armc.tosa.ir import INT32, Encoding, Value

_SCALING_ON_U85 = ("ADD", "SUB", "MAXIMUM", "MINIMUM", "EQUAL", "GREATER", "GREATER_EQUAL")


def _narrowing(g: NpuRewriter, value: Value) -> Value | None:
    """The RESCALE to 8 or 16 bits that alone reads `value`."""
    users = g.users[value]
    if g.readers[value] == len(users) == 1 and users[0].op == "RESCALE" and users[0].dtype in NARROW:
        return None if users[0].attrs["per_channel"] else users[0]
    return None


def absorbs_operands(g: NpuRewriter, value: Value) -> bool:
    """Whether the NPU reads the operands in their narrow type, and widens them as a part of this operation."""
    if not all(is_widened(x) and not x.attrs["per_channel"] and g.bounds(x) != INT32.limits for x in value.inputs):
        return False
    dtype, *others = {x.inputs[0].dtype for x in value.inputs}
    low, *_, high = sorted(2 * [factors_of(x).item() for x in value.inputs])
    if others:
        return False
    if low == high == 1 and value.op in ("ADD", "SUB", "MUL", "REDUCE_SUM"):
        return True
    if g.target.family == "u85":
        return value.op in _SCALING_ON_U85
    if (narrowing := _narrowing(g, value)) is None:
        return False
    if value.op in ("ADD", "SUB"):
        return (low.is_integer() and low < 2**15) if low == high else high == COARSE_FACTOR[dtype]
    keeps_type = narrowing.dtype is dtype and low == high == factors_of(narrowing).item() == 1
    return keeps_type and value.op in ("MAXIMUM", "MINIMUM")


@repairs("RESCALE")
def rescale_by_product(g: NpuRewriter, value: Value) -> Value | None:
    """a RESCALE of a narrow tensor that is no operand -> that of a product with 1"""
    is_alone = value.dtype in NARROW or value in g.graph.outputs
    if value.inputs[0].dtype not in NARROW or value.attrs["per_channel"] or not is_alone:
        return None
    return as_product(g, value)


@repairs()
def widen_explicitly(g: NpuRewriter, value: Value) -> Value | None:
    """an operand that is widened for several operators, or for one that cannot do it -> its own, or a product with 1"""
    if not any(x.dtype is torch.int32 and is_widened(x) and not x.attrs["per_channel"] for x in value.inputs):
        return None
    if absorbs_operands(g, value):
        operands = tuple(g.repeat(x, *x.inputs) if g.readers[x] > 1 else x for x in value.inputs)
        return None if operands == value.inputs else g.repeat(value, *operands)

    def explicit(x: Value) -> Value:
        if not is_widened(x) or x.attrs["per_channel"]:
            return x
        if (as_product, x) not in g.seen:
            g.seen[as_product, x] = folded(g, x) if x.inputs[0].is_constant else as_product(g, x)
        return g.seen[as_product, x]

    return g.repeat(value, *map(explicit, value.inputs))


@repairs("MUL")
def multiply_in_16_bits(g: NpuRewriter, value: Value) -> Value | None:
    """MUL of two operands that are widened to int32 -> MUL of int16"""
    # TOSA lets a product of int32 wrap, so Vela stores it whole and applies the RESCALE after it in a second pass.
    if not all(map(is_widened, value.inputs)):
        return None

    def in_16_bits(x: Value) -> Value:
        if x.inputs[0].dtype is torch.int16:
            return x.inputs[0]
        attrs = x.attrs | {"output_zp": scalar(0, torch.int16)}
        return Value("RESCALE", x.inputs, x.shape, Encoding(torch.int16), attrs, x.origin)  # a constant too stays int8

    return g.repeat(value, *map(in_16_bits, value.inputs))
