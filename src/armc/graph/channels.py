"""Residual streams: tensors that are sums of layers' results, so that those layers can apply a matrix to them all."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.formulas import lookup
from armc.graph.primitives import POINTWISE, RESAMPLING, VIEWS, WEIGHTED, axis_after, channel_axis, is_depthwise
from armc.graph.symbol import aten, is_constant, is_float, set_constant, shape_of

Stream = dict[Any, int]  # each tensor, and the axis of its channels
Operands = Iterator[tuple[Node, int | None]]

_ALONG_ONE_AXIS = (aten.slice.Tensor, aten.cat.default, aten.index_select.default)


def weight_users(graph: Graph) -> list[list[Node]]:
    """The nodes that apply each weight tensor; the steps of a recurrent layer share one."""
    users: dict[object, list[Node]] = {}
    for node in (node for node in graph.nodes if node.target in WEIGHTED):
        weight = node.args[1].meta["val"].contiguous()
        users.setdefault((hashlib.sha1(weight.numpy()).digest(), weight.shape, node.args[6:]), []).append(node)
    return list(users.values())


def shared_layers(graph: Graph) -> set[Node]:
    """The layers whose weights another layer applies too, and which therefore cannot be changed alone."""
    return {node for users in weight_users(graph) if len(users) > 1 for node in users}


def mixes_channels(node: Any, axis: int) -> bool:
    return node.target in WEIGHTED and axis == channel_axis(node) and node.args[6:] in ((), (1,))


def _linear_operands(node: Any, axis: int) -> Operands:
    """The tensors that `node` is linear in, each with its channel axis. None says that it is not linear."""
    floats = list(filter(is_float, node.all_input_nodes))
    if node.target in VIEWS:
        axes = range(len(shape_of(node.args[0])))
        yield node.args[0], next((old for old in axes if axis_after(node, old) == axis), None)
    elif node.target is aten.mul.Tensor:
        spanning = [x for x in node.args if shape_of(x)[axis] > 1]
        yield spanning[0], axis if len(spanning) == 1 else None
    elif (
        node.target is aten.add.Tensor
        or (node.target in _ALONG_ONE_AXIS and node.args[1] != axis)
        or (node.target is aten.sum.dim_IntList and axis not in node.args[1])
    ):
        yield from ((x, axis if shape_of(x)[axis] > 1 else None) for x in floats)
    else:
        yield node, None


def channelwise_operands(node: Any, axis: int) -> Operands:
    """The same for an operator that treats each channel on its own, so that the channels may come in any order."""
    if node.target in (*POINTWISE, lookup):
        yield from ((x, axis) for x in node.all_input_nodes if shape_of(x)[axis : axis + 1] > (1,))
    elif axis == 1 and (node.target in RESAMPLING or is_depthwise(node)):
        yield node.args[0], axis
    else:
        yield from _linear_operands(node, axis)


def stream_of(
    start: Node,
    axis: int,
    readers: Callable[[Node, int], Collection[Node]],
    operands: Callable[[Node, int], Operands] = _linear_operands,
) -> Stream | None:
    """The stream that `start` is part of, if layers and constants write it and nothing but `readers` looks at it."""
    stream: Stream = {}
    pending: list[tuple[Any, int | None]] = [(start, axis)]
    while pending:
        member, place = pending.pop()
        if place is None or member.op == "output" or stream.get(member, place) != place:
            return None
        if "fixed_encoding" in member.meta:
            return None
        if member not in stream:
            stream[member] = place
            if shape_of(member)[place : place + 1] != (shape_of(start)[axis],) or shape_of(start)[axis] == 1:
                return None
            if not is_constant(member) and not mixes_channels(member, place):
                pending += operands(member, place)
            for user in member.users.keys() - set(readers(member, place)):
                moved = axis_after(user, place) if user.target in VIEWS else place
                pending.append((user, None if mixes_channels(user, place) else moved))
    return stream


def transform(stream: Stream, function: Callable[[Tensor], Tensor], readers: Collection[Any] = ()) -> None:
    """Apply a linear function of the last axis to the channels of the whole stream.

    If it is orthogonal, the layers among `readers` undo it by applying it to their weights.
    """
    for weight in (reader.args[1] for reader in readers):
        set_constant(weight, function(weight.meta["val"].movedim(1, -1)).movedim(-1, 1).contiguous())
    for member, axis in stream.items():
        if is_constant(member) or member.target in WEIGHTED:
            constants, place = ([member], axis) if is_constant(member) else (member.args[1:3], 0)
            for constant in constants:
                set_constant(constant, function(constant.meta["val"].movedim(place, -1)).movedim(-1, place))
