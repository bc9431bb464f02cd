"""Computes large tensors a few rows at a time, so that they are never whole in SRAM.

Vela cascades plain chains by itself, but stops at a reshape, a concatenation or a tensor with two readers.
"""

import functools
import math

from armc.backends.ethos_u.passes.rewriter import WHOLE_GRAPH, NpuRewriter
from armc.backends.ethos_u.passes.rows import (
    WINDOWED,
    Rows,
    can_stripe,
    compute_rows,
    is_image,
    needs,
    partial_sum,
    sums_all_rows,
)
from armc.registry import rewrites
from armc.tosa.ir import Graph, Value, ancestors

_MAX_STRIPES = 8  # unless more are asked for


def _stored_bytes(value: Value) -> int:
    """Accumulators and widened operands exist only inside the NPU."""
    return value.size * value.dtype.itemsize if value.dtype.itemsize < 4 and not value.is_constant else 0


def largest_tensor(graph: Graph) -> int:
    return max((_stored_bytes(value) for value in graph.operators() if value not in graph.outputs), default=0)


def _stripe(g: NpuRewriter, region: list[Value], rows: Rows) -> Value:
    """Some rows of the last value of `region`. Rows that two stripes need are computed twice, to keep them apart."""
    wanted = {region[-1]: rows}
    for value in filter(wanted.__contains__, reversed(region)):
        for x, part in zip(value.inputs, needs(value, wanted[value]) or (), strict=True):
            first, last = part or (0, x.shape[1] if is_image(x) else 1)
            if first < last:
                known = wanted.get(x, (first, last))
                wanted[x] = min(known[0], first), max(known[1], last)
    made: dict[Value, tuple[Value, int]] = {}  # each value's rows, and the number of the first

    def rows_of(x: Value, part: Rows | None) -> Value:
        source, top = made.get(x, (x, 0))
        return source if part is None else g.narrow(source, 1, part[0] - top, part[1] - part[0])

    for value in filter(wanted.__contains__, region):
        parts, g.origin = needs(value, wanted[value]) or [], value.origin
        inputs = [
            rows_of(x, part) for x, part in zip(value.inputs, parts, strict=True) if not part or part[0] < part[1]
        ]
        made[value] = compute_rows(g, value, inputs, wanted[value], parts[0] or rows)
    return rows_of(region[-1], rows)


def _transient(graph: Graph, limit: int) -> set[Value]:
    """The values that exist only in stripes: those too large to keep, and those that Vela fuses into their readers."""
    readers = graph.users()
    transient: set[Value] = set()
    from_large: set[Value] = set()
    for value in graph.operators():
        users = readers.get(value, [])
        if value not in graph.outputs and can_stripe(value) and all(map(_reads_stripes, users)):
            # Branches that soon meet again must end in one region, or each would compute what they share.
            rejoins = from_large.intersection(value.inputs) and not {*WINDOWED, "RESHAPE"} & {u.op for u in users}
            if rejoins or _stored_bytes(value) > limit:
                from_large.add(value)
            if value in from_large or not _stored_bytes(value):
                transient.add(value)
    for value in reversed(graph.operators()):  # the pieces of a large tensor are together as large as it is
        users = readers.get(value, [])
        if value in transient or value in graph.outputs or len(users) != 1 or not can_stripe(value):
            continue
        if users[0] in from_large and users[0].op in ("CONCAT", "RESHAPE", "CLAMP", "TABLE"):
            from_large.add(value)
            transient.add(value)
    return _rejoined(graph, transient, from_large)


def _reads_stripes(value: Value) -> bool:
    return can_stripe(value) or sums_all_rows(value)


def _rejoined(graph: Graph, transient: set[Value], large: set[Value]) -> set[Value]:
    """Also the branches that leave a large tensor, up to where they meet again, so that it is computed once."""
    users, operators = graph.users(), graph.operators()
    for place, fork in enumerate(operators):
        if fork not in large or len(set(users[fork])) < 2:
            continue
        between, ends = [], set(users[fork])
        for value in filter(ends.__contains__, operators[place:]):
            if len(ends) == 1 or value in graph.outputs or not all(map(can_stripe, [value, *users[value]])):
                break
            between.append(value)
            ends.remove(value)
            ends.update(users[value])
        if len(ends) == 1:
            transient.update(between)
    return transient


@rewrites("npu", WHOLE_GRAPH)
def compute_in_stripes(g: NpuRewriter, limit: int, least_count: int) -> list[Value]:
    """operators on large images -> the same on a few rows at a time, then CONCAT"""
    transient = _transient(g.graph, limit)
    replacements: dict[Value, Value] = {}
    for value in g.graph.operators():
        value.inputs = tuple(replacements.get(x, x) for x in value.inputs)
        if value in transient or not transient.intersection(value.inputs):
            continue
        last = value if can_stripe(value) else value.inputs[0]
        region = ancestors([last], {x for inner in (*transient, value) for x in inner.inputs} - {*transient, value})
        largest = max(_stored_bytes(inner) for inner in region if inner is not value)
        count = min(max(min(math.ceil(2.5 * largest / limit), _MAX_STRIPES), least_count), last.shape[1] // 2)
        if largest <= limit or count < 2:
            continue
        # The MAC array takes two rows at once.
        height, bottom = 2 * math.ceil(last.shape[1] / count / 2), last.shape[1]
        cuts = [(top, min(top + height, bottom)) for top in range(0, bottom, height)]
        stripes = [_stripe(g, region, rows) for rows in cuts]
        if last is value:
            replacements[value] = g.concat(stripes, 1)
        else:
            terms = [partial_sum(g, value, *pair) for pair in zip(stripes, cuts, strict=True)]
            bias = g.constant(value.inputs[2].data.reshape(1, 1, 1, -1))
            replacements[value] = functools.reduce(functools.partial(g.elementwise, "ADD"), [*terms, bias])
    g.graph.outputs = [replacements.get(y, y) for y in g.graph.outputs]
    return list(replacements)
