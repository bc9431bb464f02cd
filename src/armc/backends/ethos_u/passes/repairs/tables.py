"""Keeps a lookup table from being overwritten before it is used."""

import torch

from armc.backends.ethos_u.passes.copies import copied
from armc.backends.ethos_u.passes.elementwise import is_widened
from armc.backends.ethos_u.passes.rewriter import NARROW, NpuRewriter, repairs
from armc.tosa.convolution import CONVOLUTIONS
from armc.tosa.executor import ELEMENTWISE
from armc.tosa.ir import Value

_LEAST_MACS_WITH_TABLE_MEMORY = 128
_MAX_CHAINED = 3  # operations after the first of a chain


@repairs("TABLE")
def copy_before_tables(g: NpuRewriter, value: Value) -> Value | None:
    """TRANSPOSE or MATMUL, then TABLE, on a U55 with no memory set aside for tables -> a copy between them"""
    (x,) = value.inputs
    writer = g.before(x, "RESHAPE", "RESCALE", "CLAMP")
    if g.target.macs >= _LEAST_MACS_WITH_TABLE_MEMORY or writer.op not in ("TRANSPOSE", "MATMUL"):
        return None
    return g.repeat(value, copied(g, x))


def _uses_a_table_twice(g: NpuRewriter) -> bool:
    if "table twice" not in g.seen:
        tables = [value.attrs["table"].numpy().tobytes() for value in g.graph.operators() if value.op == "TABLE"]
        g.seen["table twice"] = len(set(tables)) < len(tables)
    return g.seen["table twice"]


@repairs("TRANSPOSE", "MATMUL", "REDUCE_SUM")
def forget_tables(g: NpuRewriter, value: Value) -> Value | None:
    """TRANSPOSE or MATMUL on such a U55, after which Vela would count on a table that it overwrote -> a copy first"""
    # Any other operation without a table makes Vela load the next table anew.
    is_plain_sum = value.op == "REDUCE_SUM" and value.attrs["axis"] == len(value.shape) - 1
    if g.target.macs >= _LEAST_MACS_WITH_TABLE_MEMORY or is_plain_sum or not _uses_a_table_twice(g):
        return None

    def after_plain_operation(x: Value) -> Value:
        if is_widened(x):
            return x if (source := after_plain_operation(x.inputs[0])) is x.inputs[0] else g.repeat(x, source)
        writer = g.before(x, "RESHAPE", "RESCALE", "CLAMP")
        is_plain = g.private(writer, *CONVOLUTIONS, *ELEMENTWISE - {"TABLE"})
        return x if is_plain or x.is_constant else copied(g, x)

    operands = tuple(map(after_plain_operation, value.inputs))
    return None if operands == value.inputs else g.repeat(value, *operands)


def _next_table_of_chain(g: NpuRewriter, value: Value) -> Value | None:
    chained = 0
    while g.readers[value] == len(g.users[value]) == 1 and chained <= _MAX_CHAINED:
        (value,) = g.users[value]
        if value.op == "TABLE":
            return value if chained else None
        if value.op not in (*ELEMENTWISE, "RESHAPE"):
            return None
        if value.op not in ("RESCALE", "CLAMP", "RESHAPE"):
            chained += 1
    return None


@repairs("TABLE", "RESCALE")
def unchain_tables(g: NpuRewriter, value: Value) -> Value | None:
    """two tables in one chain of a U85, of which one takes all the memory for tables -> two chains"""
    table = value if value.op == "TABLE" else value.inputs[0]
    if table.op != "TABLE" or value.dtype not in NARROW or (following := _next_table_of_chain(g, value)) is None:
        return None
    entries = table.attrs["table"], following.attrs["table"]
    if all(each.dtype is torch.int8 for each in entries) or torch.equal(*entries):
        return None
    stored = g.repeat(value, *value.inputs)  # Vela does not chain a tensor that is read twice
    return g.rescale(g.elementwise("MAXIMUM", g.widen(stored), g.widen(stored)), 1, value.encoding)
