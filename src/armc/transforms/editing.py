"""What transforms share: looking at a few tensors' values, and replacing a node."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.driver import erase_unused
from armc.graph.evaluation import evaluate
from armc.graph.primitives import WEIGHTED, axis_after, channel_axis, views_above
from armc.graph.symbol import node_of, origin_of, sole_user
from armc.measure.calibration import Calibration


def values_of(graph: Graph, calibration: Calibration, nodes: Collection[Node], most: int = 16) -> dict[Node, Tensor]:
    """On at most this many samples, which lie along a new first axis."""
    batches: dict[Node, list[Tensor]] = {node: [] for node in nodes}
    for batch in calibration.batches(graph, calibration.spread(most)) if nodes else ():
        evaluate(graph, batch, lambda node, y: batches[node].append(y) if node in batches else None)
    return {node: torch.cat(found) for node, found in batches.items()}


def replace_nodes(nodes: Sequence[Node], build: Callable[[], Sequence[Tensor]]) -> list[Node]:
    """`build` must make primitives only. They go after the first of the nodes, and belong to its layer."""
    first, following = nodes[0], nodes[0].next
    with first.graph.inserting_before(following), torch.inference_mode():
        results = [node_of(first.graph, y) for y in build()]
    created = [following.prev]
    while created[-1] is not first:
        created[-1].meta.setdefault("origin", origin_of(first))
        created.append(created[-1].prev)
    for old, new in zip(nodes, results, strict=True):
        old.replace_all_uses_with(new)
    erase_unused([*nodes, *created])
    return results


def replace_node(node: Node, build: Callable[[], Tensor]) -> Node:
    return replace_nodes([node], lambda: [build()])[0]


def layer_under(node: Node) -> tuple[Node, int] | None:
    """The layer that `node` is a private view of, and the axis of `node` that its channels are on."""
    layer, views = views_above(node)
    if layer.target not in WEIGHTED or not sole_user(layer):
        return None
    axis: int | None = channel_axis(layer)
    for view in reversed(views):
        axis = None if axis is None else axis_after(view, axis)
    return None if axis is None else (layer, axis)
