"""What transforms share: looking at a few tensors' values, and replacing a node."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.driver import erase_unused
from armc.graph.evaluation import evaluate
from armc.graph.symbol import node_of, origin_of
from armc.measure.calibration import Calibration


def values_of(graph: Graph, calibration: Calibration, nodes: Collection[Node], most: int = 16) -> dict[Node, Tensor]:
    """On at most this many samples, which lie along a new first axis."""
    batches: dict[Node, list[Tensor]] = {node: [] for node in nodes}
    for batch in calibration.batches(graph, calibration.spread(most)) if nodes else ():
        evaluate(graph, batch, lambda node, y: batches[node].append(y) if node in batches else None)
    return {node: torch.cat(found) for node, found in batches.items()}


def replace_node(old: Node, build: Callable[[], Tensor]) -> Node:
    """`build` must make primitives only. They belong to the layer of `old`."""
    following = old.next
    with old.graph.inserting_before(following), torch.inference_mode():
        new = node_of(old.graph, build())
    created = [following.prev]
    while created[-1] is not old:
        created[-1].meta.setdefault("origin", origin_of(old))
        created.append(created[-1].prev)
    old.replace_all_uses_with(new)
    erase_unused(created)
    return new
