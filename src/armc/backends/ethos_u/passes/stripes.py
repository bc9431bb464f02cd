"""Computes large tensors a few rows at a time, so that they are never whole in SRAM.

Vela cascades plain chains by itself, but stops at a reshape, a concatenation or a tensor with two readers.
"""

import itertools
import math

from armc.backends.ethos_u.passes.rewriter import WHOLE_GRAPH, NpuRewriter
from armc.registry import rewrites
from armc.tosa.builder import replaced
from armc.tosa.convolution import CONVOLUTIONS, rows_of_kernel
from armc.tosa.executor import ELEMENTWISE
from armc.tosa.ir import Graph, Value, ancestors

Rows = tuple[int, int]

_WINDOWED = (*CONVOLUTIONS, "MAX_POOL2D")
_MAX_STRIPES = 8


def _stored_bytes(value: Value) -> int:
    """Accumulators and widened operands exist only inside the NPU."""
    return value.size * value.dtype.itemsize if value.dtype.itemsize < 4 and not value.is_constant else 0


def largest_tensor(graph: Graph) -> int:
    return max((_stored_bytes(value) for value in graph.operators() if value not in graph.outputs), default=0)


def _is_image(value: Value) -> bool:
    return len(value.shape) == 4 and value.shape[0] == 1


def _window(value: Value, rows: Rows) -> Rows:
    """The input rows that some rows of a convolution or pool read, padding included."""
    extent, stride = rows_of_kernel(value), value.attrs["stride"][0]
    return rows[0] * stride - value.attrs["pad"][0], (rows[1] - 1) * stride + extent - value.attrs["pad"][0]


def _needs(value: Value, rows: Rows) -> list[Rows | None] | None:
    """For each input, the rows that these rows of `value` come from, or None if it is read whole."""
    (start, end), x, height = rows, value.inputs[0], value.shape[1]
    if value.op in _WINDOWED:
        first, last = _window(value, rows)
        return [(max(first, 0), min(last, x.shape[1])), None, None][: len(value.inputs)]
    if value.op in ELEMENTWISE or (value.op == "CONCAT" and value.attrs["axis"] > 1):
        return [rows if operand.shape[1] == height else None for operand in value.inputs]
    if value.op == "CONCAT":
        tops = [0, *itertools.accumulate(piece.shape[1] for piece in value.inputs)]
        return [(max(start, top) - top, min(end, bottom) - top) for top, bottom in itertools.pairwise(tops)]
    if value.op == "SLICE":
        return [(start + value.attrs["start"][1], end + value.attrs["start"][1])]
    if value.op == "RESIZE":
        factor, halo = height // x.shape[1], value.attrs["mode"] == "BILINEAR"
        return [(max(start // factor - halo, 0), min(math.ceil(end / factor) + halo, x.shape[1]))]
    if value.op == "RESHAPE" and height % x.shape[1] == 0:
        return [(start * x.shape[1] // height, math.ceil(end * x.shape[1] / height))]
    if value.op == "RESHAPE" and x.shape[1] % height == 0:
        return [(start * x.shape[1] // height, end * x.shape[1] // height)]
    keeps_rows = (
        (value.op == "TRANSPOSE" and value.attrs["perms"][:2] == (0, 1))
        or (value.op == "PAD" and not any(value.attrs["padding"][:4]))
        or (value.op.startswith("RE") and value.attrs.get("axis", 0) > 1)
    )
    return [rows] if keeps_rows else None


def _can_stripe(value: Value) -> bool:
    if not value.inputs or not _is_image(value) or not _is_image(value.inputs[0]) or value.shape[1] < 2:
        return False
    if value.op in _WINDOWED:  # a stripe must not read padding alone
        windows = (_window(value, (row, row + 1)) for row in (0, value.shape[1] - 1))
        return all(last > 0 and first < value.inputs[0].shape[1] for first, last in windows)
    return _needs(value, (0, 1)) is not None


def _stripe(g: NpuRewriter, region: list[Value], rows: Rows) -> Value:
    """Some rows of the last value of `region`. Rows that two stripes need are computed twice, to keep them apart."""
    wanted = {region[-1]: rows}
    for value in filter(wanted.__contains__, reversed(region)):
        for x, part in zip(value.inputs, _needs(value, wanted[value]) or (), strict=True):
            first, last = part or (0, x.shape[1] if _is_image(x) else 1)
            if first < last:
                known = wanted.get(x, (first, last))
                wanted[x] = min(known[0], first), max(known[1], last)
    made: dict[Value, tuple[Value, int]] = {}  # each value's rows, and the number of the first

    def rows_of(x: Value, part: Rows | None) -> Value:
        source, top = made.get(x, (x, 0))
        return source if part is None else g.narrow(source, 1, part[0] - top, part[1] - part[0])

    for value in filter(wanted.__contains__, region):
        parts, g.origin = _needs(value, wanted[value]) or [], value.origin
        inputs = [
            rows_of(x, part) for x, part in zip(value.inputs, parts, strict=True) if not part or part[0] < part[1]
        ]
        made[value] = _compute(g, value, inputs, wanted[value], parts[0] or rows)
    return rows_of(region[-1], rows)


def _compute(g: NpuRewriter, value: Value, inputs: list[Value], rows: Rows, given: Rows) -> tuple[Value, int]:
    """At least `rows` of a value, from the rows `given` of its input, and the number of the first."""
    attrs, (start, end), (first, last), height = dict(value.attrs), rows, given, value.inputs[0].shape[1]
    if value.op == "SLICE":
        columns = g.narrow(inputs[0], 2, attrs["start"][2], value.shape[2])
        return g.narrow(columns, 3, attrs["start"][3], value.shape[3]), start
    if value.op == "CONCAT":
        return g.concat(inputs, attrs["axis"]), start
    if value.op in _WINDOWED:
        first, last = _window(value, rows)
        attrs["pad"] = (max(-first, 0), max(last - height, 0), *attrs["pad"][2:])
    elif attrs.get("mode") == "BILINEAR":
        numerator, denominator = attrs["scale"][:2]
        offset = attrs["offset"][0] + start * denominator - first * numerator
        border = offset + (end - start - 1) * denominator - (last - first - 1) * numerator
        attrs |= {"offset": (offset, attrs["offset"][1]), "border": (border, attrs["border"][1])}
    elif value.op in ("RESHAPE", "RESIZE"):  # they give whole blocks of rows
        start, end = first * value.shape[1] // height, last * value.shape[1] // height
    shape = replaced(value.shape, 1, end - start)
    return g.emit(
        value.op, inputs, shape, value.encoding, **attrs | ({"shape": shape} if "shape" in attrs else {})
    ), start


def _transient(graph: Graph, limit: int) -> set[Value]:
    """The values that exist only in stripes: those too large to keep, and those that Vela fuses into their readers."""
    readers = graph.users()
    transient: set[Value] = set()
    from_large: set[Value] = set()
    for value in graph.operators():
        users = readers.get(value, [])
        if value not in graph.outputs and all(map(_can_stripe, [value, *users])):
            # Branches that soon meet again must end in one region, or each would compute what they share.
            rejoins = from_large.intersection(value.inputs) and not {*_WINDOWED, "RESHAPE"} & {u.op for u in users}
            if rejoins or _stored_bytes(value) > limit:
                from_large.add(value)
            if value in from_large or not _stored_bytes(value):
                transient.add(value)
    for value in reversed(graph.operators()):  # the pieces of a large tensor are together as large as it is
        users = readers.get(value, [])
        if value in transient or value in graph.outputs or len(users) != 1 or not _can_stripe(value):
            continue
        if users[0] in from_large and users[0].op in ("CONCAT", "RESHAPE", "CLAMP", "TABLE"):
            from_large.add(value)
            transient.add(value)
    return transient


@rewrites("npu", WHOLE_GRAPH)
def compute_in_stripes(g: NpuRewriter, limit: int) -> list[Value]:
    """operators on large images -> the same on a few rows at a time, then CONCAT"""
    transient = _transient(g.graph, limit)
    replacements: dict[Value, Value] = {}
    for value in g.graph.operators():
        value.inputs = tuple(replacements.get(x, x) for x in value.inputs)
        if value in transient or not transient.intersection(value.inputs):
            continue
        region = ancestors([value], {x for inner in (*transient, value) for x in inner.inputs} - {*transient, value})
        largest = max(map(_stored_bytes, region[:-1]))
        count = min(math.ceil(2.5 * largest / limit), _MAX_STRIPES, value.shape[1] // 2)
        if largest > limit and count > 1:
            # The MAC array takes two rows at once.
            height, bottom = 2 * math.ceil(value.shape[1] / count / 2), value.shape[1]
            stripes = [_stripe(g, region, (top, min(top + height, bottom))) for top in range(0, bottom, height)]
            replacements[value] = g.concat(stripes, 1)
    g.graph.outputs = [replacements.get(y, y) for y in g.graph.outputs]
    return list(replacements)
