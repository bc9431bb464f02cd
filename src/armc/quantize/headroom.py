"""Wider ranges, for when the samples were made up."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.fx import Graph

from armc.graph.primitives import WEIGHTED
from armc.graph.symbol import aten
from armc.measure.hardware import elements
from armc.quantize.groups import find_groups

_SMALL = 2048  # elements, up to which a tensor gets all of the headroom


def add_headroom(graph: Graph, pairs: Sequence[tuple[int, int]], headroom: float) -> None:
    """Made-up samples reach the real extremes somewhere in a large tensor, but not in pooled features or logits."""
    for node in graph.nodes:
        node.meta.pop("range", None)  # so that tables are accurate for every input
    for group in dict.fromkeys(find_groups(graph, pairs).values()):
        is_capped = all(leaf.target is aten.clamp.default and leaf.args[2] is not None for leaf in group.leaves)
        if is_capped or not any(node.target in (*WEIGHTED, aten.sum.dim_IntList) for node in group.sources):
            continue
        if group.pinned or any("given" in node.meta for node in group.members):
            continue
        factor = 1 + headroom * min(1, _SMALL / max(map(elements, group.sources)))
        for node in group.members:
            encoding = node.meta["encoding"]
            is_one_sided = encoding.zero_point in encoding.limits
            zero_point = encoding.zero_point if is_one_sided else round(encoding.zero_point / factor)
            scale = torch.tensor(encoding.scale * factor).item()
            node.meta["encoding"] = replace(encoding, scale=scale, zero_point=zero_point)
