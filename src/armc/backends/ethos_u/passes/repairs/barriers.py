"""Copies between operators that Vela would join and then get wrong.

Vela turns SLICE, CONCAT and PAD into windows on the operator beside them, and a RESHAPE into a change of the tensor's
own shape. Its later rewrites forget both. So only operators that it does not rewrite may touch them.
"""

import math

import torch

from armc.backends.ethos_u.passes.copies import copied
from armc.backends.ethos_u.passes.elementwise import as_stored, is_widened
from armc.backends.ethos_u.passes.rewriter import NARROW, NpuRewriter, repairs
from armc.tosa.builder import Builder, replaced
from armc.tosa.cleanup import under_reshapes
from armc.tosa.convolution import CONVOLUTIONS
from armc.tosa.executor import ELEMENTWISE
from armc.tosa.ir import Graph, Value

_JOINING = ("CONCAT", "PAD", "TILE")
_MOVING = (*_JOINING, "SLICE", "RESHAPE", "TRANSPOSE", "REVERSE", "GATHER")


def _copy_under(g: NpuRewriter, x: Value, source: Value) -> Value:
    """`x`, which is made of `source` by widening and reshaping, made of a copy of it."""
    return copied(g, x) if x is source else g.repeat(x, _copy_under(g, x.inputs[0], source))


def _is_fused_rescale(g: NpuRewriter, value: Value) -> bool:
    """Whether a RESCALE of an accumulator is sure to become the output stage of the operator before it."""
    (x,) = value.inputs
    if g.private(x, *CONVOLUTIONS, "MATMUL", "REDUCE_SUM", "RESIZE"):
        return True
    is_narrow_operation = x.op == "TABLE" or all(map(is_widened, x.inputs))
    return g.private(x, *ELEMENTWISE - {"RESCALE"}) and is_narrow_operation and value.dtype in NARROW


def _keeps_windows(g: NpuRewriter, value: Value) -> bool:
    """Whether Vela hands the operator to the NPU as it is, so that it can read and write a part of a tensor."""
    x = value.inputs[0]
    is_one_image = math.prod(x.shape[:-3]) == 1
    match value.op:
        case "CONV2D" | "DEPTHWISE_CONV2D" | "MAX_POOL2D" | "AVG_POOL2D":
            has_multiplier = value.op == "DEPTHWISE_CONV2D" and value.shape[3] > x.shape[3]
            is_native = max(value.attrs.get("dilation", (1,))) <= 2 and max(value.attrs["stride"]) <= 3
            return is_native and not has_multiplier
        case "REDUCE_MAX":
            return is_one_image and value.attrs["axis"] == len(x.shape) - 2
        case "RESIZE":
            return is_one_image
        case "MATMUL":
            return g.target.family == "u85" and is_one_image
    return value.op in ELEMENTWISE


@repairs()
def copy_slices(g: NpuRewriter, value: Value) -> Value | None:
    """a SLICE whose reader would lose it -> a copy of the slice"""
    sources = [under_reshapes(as_stored(x)) for x in value.inputs]
    if all(source.op != "SLICE" for source in sources):
        return None
    if value.op in (*_JOINING, "SLICE", "RESHAPE", "GATHER") or _keeps_windows(g, value):
        return None
    pairs = zip(value.inputs, sources, strict=True)
    return g.repeat(value, *(_copy_under(g, x, source) if source.op == "SLICE" else x for x, source in pairs))


def _loses_its_place(g: NpuRewriter, piece: Value) -> bool:
    writer = under_reshapes(piece)
    if not writer.inputs or g.readers[writer] > 1 or writer.op in (*_JOINING, "SLICE", "TRANSPOSE", "GATHER"):
        return False
    while writer.op in ("CLAMP", "TABLE", "RESCALE"):  # they become a part of the operator before them
        writer = under_reshapes(writer.inputs[0])
        if not writer.inputs or g.readers[writer] > 1 or writer.op in (*_JOINING, "SLICE"):
            return False
    is_chained_alone = g.target.family == "u85" and writer.op in ("ABS", "CLZ", "LOGICAL_NOT")  # in its input's shape
    return is_chained_alone or not _keeps_windows(g, writer)


@repairs("CONCAT", "PAD")
def copy_before_concat(g: NpuRewriter, value: Value) -> Value | None:
    """a piece whose writer would lose its place in the whole -> a copy of the piece"""
    pieces = tuple(copied(g, x) if _loses_its_place(g, x) else x for x in value.inputs)
    return None if pieces == value.inputs else g.repeat(value, *pieces)


@repairs("RESCALE")
def isolate_rescales(g: NpuRewriter, value: Value) -> Value | None:
    """a RESCALE of int32 that is an operation of its own -> copies between it and any slice, piece or reshape"""
    (x,) = value.inputs
    if x.dtype is not torch.int32 or _is_fused_rescale(g, value):
        return None
    if under_reshapes(x).op in (*_JOINING, "SLICE"):
        return g.repeat(value, copied(g, x))
    if any(user.op in ("RESHAPE", "SLICE", "CONCAT", "PAD") for user in g.users[value]):
        return copied(g, g.repeat(value, x))
    return None


@repairs(*ELEMENTWISE)
def copy_reshaped_operands(g: NpuRewriter, value: Value) -> Value | None:
    """an operand that Vela would read in the shape that another reader gives it -> a copy"""
    if g.target.family == "u85":
        exposed = len(value.inputs) if value.op == "SELECT" else 0
    else:  # where both operands are broadcast, Vela expands the first by an operation of its own
        exposed = 1 if all(x.size < value.size for x in value.inputs) else 0

    def safe(x: Value) -> Value:
        stored = as_stored(x)
        is_reshaped = any(user.op == "RESHAPE" for user in g.users[stored])
        is_shared_view = stored.op == "RESHAPE" and g.readers[stored.inputs[0]] > 1
        return _copy_under(g, x, stored) if is_reshaped or is_shared_view else x

    operands = (*map(safe, value.inputs[:exposed]), *value.inputs[exposed:])
    return None if operands == value.inputs else g.repeat(value, *operands)


@repairs(*ELEMENTWISE)
def spread_first_scalars(g: NpuRewriter, value: Value) -> Value | None:
    """a scalar as the first operand above rank 4, which Vela takes for the whole tensor -> a row of it"""
    first = as_stored(value.inputs[0])
    if len(value.shape) <= 4 or first.size > 1 or value.size == 1 or len(value.inputs) != 2:
        return None
    axis = max(axis for axis, length in enumerate(value.shape) if length > 1)
    row = g.expand(first, replaced(first.shape, axis, value.shape[axis]))
    operand = row if first is value.inputs[0] else g.repeat(value.inputs[0], row, shape=row.shape)
    return g.repeat(value, operand, value.inputs[1])


@repairs("REVERSE")
def copy_before_reverse(g: NpuRewriter, value: Value) -> Value | None:
    """a convolution that would write its channels in reverse, for which Vela may find no block size -> a copy"""
    (x,) = value.inputs
    writer = g.before(x, "RESCALE", "CLAMP", "TABLE")
    is_fused = writer.op in (*CONVOLUTIONS, "MATMUL") and value.attrs["axis"] == len(x.shape) - 1
    return g.repeat(value, copied(g, x)) if is_fused else None


def with_all_copies(graph: Graph) -> Graph:
    """A slow form that leaves Vela nothing to join: a copy on either side of each operator that moves data."""
    twins = {x: x for x in graph.inputs}
    for value in graph.operators():
        g, operands = Builder(value.origin), [twins[x] for x in value.inputs]
        if value.op in _MOVING:
            twins[value] = copied(g, g.repeat(value, *(x if x.is_constant else copied(g, x) for x in operands)))
        else:
            twins[value] = Value(value.op, tuple(operands), value.shape, value.encoding, value.attrs, value.origin)
    return Graph(graph.inputs, [twins[y] for y in graph.outputs])
