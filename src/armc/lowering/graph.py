"""Lowers a whole graph, and chooses the layout of its inputs and outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from armc.errors import CannotLowerError, Refusal
from armc.graph.symbol import inputs_of, is_constant, origin_of, outputs_of, shape_of
from armc.lowering import elementwise, functions, movement, reductions, weighted, wide  # noqa: F401  (they declare the rules)
from armc.lowering.context import RULES, Context
from armc.lowering.view import View, channels_last
from armc.tosa import ir

_NO_RULE = "TOSA has no such operator and no pass rewrites it; replace it, or add a pass to a profile"


@dataclass
class Lowered:
    graph: ir.Graph  # it has every input of the ATen graph, used or not
    inputs: list[View]
    outputs: list[View]
    views: dict[Node, View]
    slack: dict[Node, float]
    refusals: list[Refusal]


def lower(graph: Graph, pairs: Sequence[tuple[int, int]] = (), float_dtype: torch.dtype = torch.float32) -> Lowered:
    """`pairs` are inputs and outputs that carry one state, and so need one layout."""
    inputs = inputs_of(graph)
    choices = [(tuple(range(rank)), channels_last(rank)) for rank in (len(shape_of(node)) for node in inputs)]
    if _keeps_layout(graph):
        return _lower(graph, [plain for plain, _ in choices], pairs, float_dtype)
    orders = [both[len(both[0]) > 3] for both in choices]  # images are usually convolved, and sequences usually not
    best = _lower(graph, orders, pairs, float_dtype)
    movable = [i for i, view in enumerate(best.inputs) if not all(map(view.is_stored_as, choices[i]))]
    for trial in [movable] + ([[index] for index in movable] if 1 < len(movable) <= 4 else []):
        if not trial or not _transposed_elements(best):
            break
        other = [choices[i][order == choices[i][0]] if i in trial else order for i, order in enumerate(orders)]
        candidate = _lower(graph, other, pairs, float_dtype)
        if _transposed_elements(candidate) < _transposed_elements(best):
            best, orders = candidate, other
    return best


def _keeps_layout(graph: Graph) -> bool:
    """A TFLite file's inputs and outputs lie as its firmware already expects them."""
    return any(node.meta.get("keeps_layout") for node in inputs_of(graph))


def _transposed_elements(lowered: Lowered) -> int:
    return sum(value.size for value in lowered.graph.operators() if value.op == "TRANSPOSE")


def _lower(
    graph: Graph, orders: list[tuple[int, ...]], pairs: Sequence[tuple[int, int]], dtype: torch.dtype
) -> Lowered:
    g, refusals = Context(dtype), []
    g.rounds_twice = any(node.meta.get("rounds_twice") for node in inputs_of(graph))
    views: dict[Node, View] = {}
    given: dict[Node, View] = {}
    stranded: list[View] = []  # what only refused operators read must still meet the target's limits
    order_of = dict(zip(inputs_of(graph), orders, strict=True))
    for node in graph.nodes:
        if node.op == "output":
            continue
        g.node, g.origin = node, origin_of(node)
        try:
            views[node] = _input(g, order_of[node]) if node in order_of else _lower_node(g, node, views)
            if node in order_of:
                given[node], views[node] = views[node], views[node].as_image(g)
        except CannotLowerError as error:
            stranded += [views[x] for x in node.all_input_nodes if x in views]
            if all(isinstance(operand.meta["val"], torch.Tensor) for operand in node.all_input_nodes):
                refusals.append(Refusal(g.origin, node.meta.get("refusal", str(error))))
            if isinstance(node.meta["val"], torch.Tensor):  # go on, to find every refusal in one run
                stand_in = node.meta.get(
                    "encoding", ir.INT32 if not g.node.meta["val"].is_floating_point() else g.float_encoding
                )
                views[node] = View.dense(
                    g.input(g.shape, ir.BOOL if node.meta["val"].dtype is torch.bool else stand_in)
                )
    inputs = [given.get(node, views[node]) for node in order_of]
    fixed = {output: inputs[index].order for index, output in pairs}
    outputs: list[View] = []
    for index, node in enumerate(outputs_of(graph)):
        g.origin = origin_of(node)
        plain = tuple(range(len(shape_of(node))))
        outputs.append(_output(g, views[node], fixed.get(index, plain if _keeps_layout(graph) else None)))
    tosa = ir.Graph([view.value for view in inputs], [view.value for view in (*outputs, *stranded)])
    return Lowered(tosa, inputs, outputs, views, g.slack, refusals)


def _check_shape(shape: ir.Shape) -> None:
    if 0 in shape:
        raise CannotLowerError(f"a tensor of shape {list(shape)} is empty, which TOSA does not allow")


def _within_rank(shape: Sequence[int]) -> ir.Shape:
    """The same elements in the same order, with the outer axes merged if there are more than TOSA allows."""
    return tuple(shape) if len(shape) <= movement.MAX_RANK else (math.prod(shape[:-3]), *shape[-3:])


def _input(g: Context, order: tuple[int, ...]) -> View:
    _check_shape(g.shape)
    plain = tuple(sorted(order))
    view = View(g.input((), g.out), g.shape, order)
    order = g.node.meta.get("fixed_order") or (plain if view.is_stored_as(plain) else order)
    return View(g.input(_within_rank([g.shape[axis] for axis in order]), g.out), g.shape, order)


def _lower_node(g: Context, node: Node, views: dict[Node, Any]) -> View:
    if not is_constant(node) and (node.target not in RULES or not all(x in views for x in node.all_input_nodes)):
        raise CannotLowerError(_NO_RULE)
    _check_shape(g.shape)
    if not is_constant(node):
        return RULES[node.target](g, *map_arg(node.args, views.__getitem__), **node.kwargs)
    data = node.meta["val"]
    if g.out.dtype is torch.float16:  # a finite constant stays finite
        data = data.where(data.isinf(), data.clamp(-65504, 65504))
    if data.dtype is torch.int64 and not torch.equal(data.int().long(), data):
        raise CannotLowerError(f"the constant {data.abs().max().item()} does not fit TOSA's 32-bit integers")
    return View(g.constant(g.out.encode(data).reshape(_within_rank(g.shape)), g.out), g.shape, tuple(range(data.dim())))


def _output(g: Context, view: View, order: tuple[int, ...] | None) -> View:
    """Plain or channels-last; no other reshuffle is pushed onto the firmware."""
    if order is None:
        plain, last = tuple(range(len(view.shape))), channels_last(len(view.shape))
        order = last if view.is_stored_as(last) and not view.is_stored_as(plain) else plain
    view = view.ordered(g, order)
    return View(g.reshape(view.value, _within_rank(view.stored_shape)), view.shape, order)
