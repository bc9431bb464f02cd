"""Moving slices towards the inputs, so that only what is used is computed, and each part has its own scale."""

import itertools
import math
from typing import Any

from torch import Tensor
from torch.fx import Node

from armc.graph.primitives import POINTWISE, PRIMITIVES, VIEWS, WEIGHTED, channel_axis, views_above
from armc.graph.symbol import arguments, aten, call_like, is_constant, shape_of
from armc.passes.folding import MAX_COMPARED
from armc.registry import rewrites

_MIN_CHANNELS = 8  # a narrower convolution leaves part of the MAC array idle
_MAX_PARTS = 16


def _is_plain_slice(node: Node) -> bool:
    args: Any = node.args
    if node.target is not aten.slice.Tensor or None in args:
        return False
    _, dim, start, end, step = args
    return step == 1 and min(dim, start) >= 0 and end - start == shape_of(node)[dim]


def _is_divided(source: Node) -> bool:
    """Whether nothing reads `source` but slices that do not overlap."""
    if len(source.users) > _MAX_PARTS or not all(map(_is_plain_slice, source.users)):
        return False
    windows: list[Any] = sorted({user.args[1:4] for user in source.users})
    return all(a[0] == b[0] and a[2] <= b[1] for a, b in itertools.pairwise(windows))


def _is_shuffled_cat(node: Any) -> bool:
    source, views = views_above(node.args[0])
    return source.target is aten.cat.default and any(view.target is aten.permute.default for view in (node, *views))


def _through_reshape(
    x: Tensor, shape: tuple[int, ...], dim: int, start: int, length: int
) -> tuple[int, int, int] | None:
    """The slice of `x` that holds a slice of its reshaped form."""
    outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    for axis in range(x.dim()):
        stride = math.prod(x.shape[axis + 1 :])
        if (
            math.prod(x.shape[:axis]) == outer
            and x.shape[axis] > 1
            and not (start * inner % stride or length * inner % stride)
        ):
            return axis, start * inner // stride, length * inner // stride
    return None


@rewrites("aten", aten.slice.Tensor)
def hoist_slices(node: Any) -> Tensor | None:
    """slice(op(x)) -> op(slice(x)), or a layer with fewer output channels"""
    if not _is_plain_slice(node) or node.args[0].op != "call_function" or 0 in shape_of(node):
        return None
    source, dim, start, end, _ = node.args
    merged = source.users if len(source.users) <= MAX_COMPARED else ()
    if sum(user.target is node.target and user.args == node.args for user in merged) > 1:
        return None  # equal slices are merged first, or each would get its own copy of the work
    length, op, shape = end - start, source.target, shape_of(source)
    if op is aten.cat.default and source.args[1] % len(shape) != dim and len(source.users) == 1:
        pieces, axis = arguments(source)
        return (
            call_like(source, [x.narrow(dim, start, length) for x in pieces], axis)
            if length == 1 and all(x.dim() == len(shape) for x in pieces)
            else None
        )
    if op is aten.cat.default and source.args[1] % len(shape) == dim:
        for piece in arguments(source)[0]:
            if piece.dim() == len(shape) and start >= 0 and start + length <= piece.shape[dim]:
                return piece.narrow(dim, start, length)
            start -= piece.shape[dim] if piece.dim() == len(shape) else 0
        return None
    if _is_plain_slice(source) and source.args[1] == dim:
        return arguments(source)[0].narrow(dim, source.args[2] + start, length)
    if op in VIEWS and length > 1 and _is_shuffled_cat(source):  # each part would need a shuffle of its own
        return None
    if op is aten.permute.default:
        x, order = arguments(source)
        return call_like(source, x.narrow(order[dim], start, length), order) if _is_divided(source) else None
    if op is aten.reshape.default:
        x = arguments(source)[0]
        window = _through_reshape(x, shape, dim, start, length)
        return x.narrow(*window).reshape(shape_of(node)) if window and _is_divided(source) else None
    if op in WEIGHTED and dim == channel_axis(source):
        x, weight, bias, *rest = arguments(source)
        is_wide = all(shape_of(user)[dim] >= _MIN_CHANNELS for user in source.users if _is_plain_slice(user))
        if not _is_divided(source) or bias is None or (rest and rest[3] > 1) or not (is_wide or len(source.users) == 1):
            return None
        return call_like(source, x, weight[start:end], bias[start:end], *rest)
    return _hoist_through_computation(source, dim, start, length)


def _ends_in_parts(node: Any, dim: int, length: int) -> bool:
    """Whether `node` is an elementwise function of something that is better computed in parts along `dim`."""
    rank = len(shape_of(node))
    while node.target in (*POINTWISE, aten.softmax.int) and (
        variables := [x for x in node.all_input_nodes if not is_constant(x)]
    ):
        node = max(variables, key=lambda x: (math.prod(shape_of(x)), -len(x.users)))
    source = node
    while source.target in VIEWS:
        source = source.args[0]
    if source.target is aten.bmm.default:
        return dim < rank - 2
    return node.target in WEIGHTED and dim == channel_axis(node) and length >= _MIN_CHANNELS


def _hoist_through_computation(source: Any, dim: int, start: int, length: int) -> Tensor | None:
    op, shape = source.target, shape_of(source)
    if op not in PRIMITIVES or not _is_divided(source):
        return None

    def part(x: Any) -> Any:
        axis = dim - len(shape)
        is_spanning = isinstance(x, Tensor) and x.dim() >= -axis and x.shape[axis] > 1
        return x.narrow(axis, start, length) if is_spanning else x

    # Separate parts cost more operators, which pays only if they end in separate layers.
    if len({user.args for user in source.users}) > 1 and not _ends_in_parts(source, dim, length):
        return None
    if op in POINTWISE:
        return call_like(source, *map(part, arguments(source)))
    x, *rest = arguments(source)
    if op is aten.bmm.default:
        return call_like(source, x if dim == 2 else part(x), rest[0] if dim == 1 else part(rest[0]))
    if op is aten.linear.default or (op is aten.softmax.int and rest[0] % len(shape) != dim):
        return call_like(source, part(x), *rest)
    if op in (aten.sum.dim_IntList, aten.amax.default) and rest[1]:
        return call_like(source, part(x), *rest)
    return None
