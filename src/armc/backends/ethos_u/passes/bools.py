"""The U55 and U65 have no bool, no comparison and no SELECT. Here a bool is an 8-bit 0 or 1, in the same byte."""

import torch

from armc.backends.ethos_u.passes.int32 import chosen, signed_like_difference
from armc.backends.ethos_u.passes.rewriter import NpuRewriter
from armc.registry import rewrites
from armc.tosa.ir import Encoding, Value

_FLAG = Encoding(torch.int8)
_TESTS = {"EQUAL": torch.eq, "GREATER": torch.gt, "GREATER_EQUAL": torch.ge}


def read_as_flag(x: Value) -> None:
    if x.op == "INPUT" and x.dtype is torch.bool:
        x.encoding = _FLAG
        x.attrs = {"bounds": (0, 1)}


@rewrites("npu")
def bools_to_integers(g: NpuRewriter, value: Value) -> Value | None:
    """comparisons, logic and SELECT -> integer arithmetic on 0 and 1"""
    for x in value.inputs:
        read_as_flag(x)
    if any(x.dtype is torch.bool for x in value.inputs):  # another pass has just made it; the next sweep converts it
        return None
    if value.op == "SELECT":
        return _select(g, *value.inputs)
    if value.op == "CAST" and value.inputs[0].dtype is value.dtype is torch.int8:
        return g.relabel(value.inputs[0], value.encoding)
    if value.dtype is not torch.bool:
        return None
    if value.is_constant:
        return g.constant(value.data.to(torch.int8))
    if value.op in _TESTS:
        difference = g.rescale(signed_like_difference(g, *value.inputs), 1, _FLAG)
        return _test(g, difference, _TESTS[value.op](torch.arange(-128, 128), 0))
    if value.op in ("CAST", "LOGICAL_NOT"):
        return _test(g, value.inputs[0], (torch.arange(-128, 128) != 0) ^ (value.op == "LOGICAL_NOT"))
    if value.op.startswith("LOGICAL"):
        op = {"LOGICAL_AND": "MINIMUM", "LOGICAL_OR": "MAXIMUM", "LOGICAL_XOR": "SUB"}[value.op]
        result = g.rescale(g.elementwise(op, *map(g.widen, value.inputs)), 1, _FLAG)
        return _test(g, result, torch.arange(-128, 128) != 0) if op == "SUB" else result
    attrs = {key: attr.to(torch.int8) if key == "pad_const" else attr for key, attr in value.attrs.items()}
    return g.emit(value.op, value.inputs, value.shape, _FLAG, **attrs)


def _test(g: NpuRewriter, x: Value, truth: torch.Tensor) -> Value:
    return g.table(x, truth.to(torch.int8), _FLAG)


def _select(g: NpuRewriter, condition: Value, a: Value, b: Value) -> Value:
    """min(a, ceiling) and min(b, the opposite ceiling) are each the chosen value or the lowest one."""
    lowest, highest = a.encoding.limits
    if a.dtype is torch.int32:
        return chosen(g, g.widen(condition), a, b)
    bare = Encoding(a.dtype)

    def by_flag(if_set: int, if_clear: int) -> Value:
        entries = torch.where(torch.arange(-128, 128) != 0, if_set, if_clear)
        if a.dtype is torch.int8:
            return g.table(condition, entries.to(torch.int8), bare)
        knots = torch.where(torch.arange(-256, 257) != 0, if_set, if_clear).to(torch.int16)
        knots[257:259] = torch.tensor(
            [(2 * if_clear + if_set) // 3, (if_clear + 2 * if_set) // 3]
        )  # a slope fits 16 bits
        return g.table(g.rescale(condition, 3 * 128, bare), knots.where(torch.arange(513) >= 256, if_clear), bare)

    def extreme(op: str, x: Value, y: Value) -> Value:
        return g.rescale(g.elementwise(op, g.widen(g.relabel(x, bare)), g.widen(g.relabel(y, bare))), 1, bare)

    if all(x.is_constant and x.size == 1 for x in (a, b)):
        return g.relabel(by_flag(int(a.data), int(b.data)), a.encoding)
    parts = extreme("MINIMUM", a, by_flag(highest, lowest)), extreme("MINIMUM", b, by_flag(lowest, highest))
    return g.relabel(extreme("MAXIMUM", *parts), a.encoding)
