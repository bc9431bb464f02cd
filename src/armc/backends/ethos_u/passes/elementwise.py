"""Elementwise operators and reductions in the forms that take the fewest cycles."""

import math

import torch

from armc.backends.ethos_u.passes.copies import WORTH_A_PASS, copied, is_fresh
from armc.backends.ethos_u.passes.rewriter import NARROW, NpuRewriter, Recipe
from armc.registry import rewrites
from armc.tosa.builder import factors_of
from armc.tosa.ir import Value

_POOLED_CHANNELS = 8


def is_widened(x: Value) -> bool:
    return x.op == "RESCALE" and x.dtype is torch.int32 and x.inputs[0].dtype in NARROW


def as_stored(x: Value) -> Value:
    return x.inputs[0] if is_widened(x) else x


def as_product(g: NpuRewriter, rescale: Value) -> Value:
    """A RESCALE of a narrow tensor, as the output stage of a product with 1."""
    (x,), factors = rescale.inputs, factors_of(rescale)
    one = g.constant(torch.ones([1] * len(x.shape), dtype=x.dtype))
    if rescale.dtype is torch.int32 and factors.item() == 1:
        return g.elementwise("MUL", g.widen(x), g.widen(one), encoding=rescale.encoding)
    return g.rescale(g.elementwise("MUL", g.widen(x), g.widen(one)), factors, rescale.encoding)


@rewrites("npu", "RESCALE", "CLAMP", "TABLE")
def avoid_pooling_unit(g: NpuRewriter, value: Value) -> Value | None:
    """a RESCALE, CLAMP or TABLE with no operator to fuse into -> the same after an elementwise operator"""
    # Vela runs these alone as 1x1 pooling, which is slower than the elementwise unit and cannot be chained.
    (x,) = value.inputs
    if x.dtype not in NARROW or x.size < WORTH_A_PASS // 8:
        return None
    if value.op == "RESCALE":
        return None if value.dtype not in NARROW or value.attrs["per_channel"] else as_product(g, value)
    source = g.before(x, "RESHAPE", "TRANSPOSE")
    if is_fresh(g, source) and not (source.op == "RESCALE" and source.inputs[0].op == "TABLE"):
        return None
    return g.repeat(value, copied(g, x))


def _staged(g: NpuRewriter, constant: Value) -> Value:
    """Vela folds a copy of a constant away, but not a CONCAT of its halves."""
    x = g.reshape(constant, (1, 1, 1, -1) if constant.size <= 65536 else constant.shape)  # in long bursts
    axis, length = next((axis, length) for axis, length in enumerate(x.shape) if length > 1)
    halves = g.narrow(x, axis, 0, length // 2), g.narrow(x, axis, length // 2, (length + 1) // 2)
    return g.reshape(Value("CONCAT", halves, x.shape, x.encoding, {"axis": axis}, g.origin), constant.shape)


@rewrites("npu", "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM")
def stage_constants(g: NpuRewriter, value: Value) -> Value | None:
    """a constant operand in slow memory -> a copy of it in SRAM"""
    # The elementwise unit reads a broadcast operand again and again, in short bursts. A copy reads it once.
    x, constant = sorted(map(as_stored, value.inputs), key=lambda operand: operand.is_constant)
    is_broadcast = constant.is_constant and 1 < constant.size < value.size and x.dtype is constant.dtype
    if g.is_final or g.target.weight_bytes_per_cycle >= 2 or not is_broadcast or x.is_constant:
        return None

    def alike(x: Value, operand: Value) -> Value:
        """An operation that takes about as long."""
        if x.dtype not in NARROW:
            return g.elementwise("ADD", x, operand)
        op = "ADD" if value.op in ("ADD", "SUB") else "MAXIMUM"  # before the repairs, Vela would make two of a MUL
        return g.rescale(g.elementwise(op, g.widen(x), g.widen(operand)), 1, x.encoding)

    forms = [lambda x: alike(x, constant), lambda x: alike(x, _staged(g, constant))]
    if not g.cheapest((value.op, constant.shape), x, forms):
        return None

    def staged(operand: Value) -> Value:
        if as_stored(operand) is not constant:
            return operand
        return _staged(g, constant) if operand is constant else g.repeat(operand, _staged(g, constant))

    return g.repeat(value, *map(staged, value.inputs))


@rewrites("npu", "REDUCE_MAX")
def reduce_across_pixels(g: NpuRewriter, value: Value) -> Value | None:
    """REDUCE_MAX of the channels -> MAXIMUM of halves, TRANSPOSE, REDUCE_MAX of the width"""
    # The pooling unit works on 8 channels at a time, and reducing the channels leaves it one.
    (x,), axis = value.inputs, value.attrs["axis"]
    rows, length = math.prod(x.shape[:axis]), x.shape[axis]
    if rows * length != x.size or length < 4 or x.dtype not in NARROW or rows > 65536:
        return None
    if rows < _POOLED_CHANNELS:  # too few to transpose, so each row is cut into pixels
        depth = next((depth for depth in range(_POOLED_CHANNELS, length // 4) if length % depth == 0), None)
        if depth is None:
            return None
        return g.reduce("REDUCE_MAX", g.reduce("REDUCE_MAX", g.reshape(x, (1, rows, -1, depth)), 2), 3)

    def form(halvings: int) -> Recipe:
        def reduce(x: Value) -> Value:
            for _ in range(halvings):
                half = math.ceil(x.shape[axis] / 2)
                parts = (g.widen(g.narrow(x, axis, start, half)) for start in (0, x.shape[axis] - half))
                x = g.rescale(g.elementwise("MAXIMUM", *parts), 1, x.encoding)
            columns = g.reshape(g.shuffle(x, (rows, x.shape[axis]), (1, 0)), (1, 1, -1, rows))
            return g.reduce("REDUCE_MAX", columns, 2)

        return reduce

    forms = [form(halvings) for halvings in range(4) if halvings == 0 or length >> halvings >= 12]
    return forms[g.cheapest(value.op, x, forms) if len(forms) > 1 else 0](x)
