"""Samples for the rows of an embedding that the user's samples never look up."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from armc.graph.primitives import has
from armc.graph.symbol import aten, inputs_of, is_constant, is_float

_MOST_SAMPLES = 16

Variation = tuple[int, int, Tensor]  # a sample's index, the place of an input, and other tokens for it


def _tables(graph: Graph) -> dict[int, list[Tensor]]:
    """By the place of an input, the constants whose rows it selects, each as a matrix."""
    tables: dict[int, list[Tensor]] = {}
    lookups: Any = graph.find_nodes(op="call_function", target=aten.index_select.default)
    for table, axis, index in (node.args for node in lookups):
        while has(index, "moves") or index.target is aten._to_copy.default:
            index = index.all_input_nodes[0]
        if is_constant(table) and is_float(table) and index.op == "placeholder":
            rows = table.meta["val"].movedim(axis, 0)
            tables.setdefault(inputs_of(graph).index(index), []).append(rows.reshape(len(rows), -1))
    return tables


def samples_with_unseen_rows(
    graph: Graph, inputs: Callable[[int], list[Tensor]], fitted: Sequence[int]
) -> list[Variation]:
    """Fitted samples in which every other token is one with a larger row than any that they have."""
    invented = []
    for place, tables in _tables(graph).items():
        count = min(map(len, tables))
        seen = torch.cat([inputs(index)[place].flatten().long().unique() for index in fitted]).unique()
        if count < max(map(len, tables)) or seen.min() < 0 or seen.max() >= count:
            continue  # its columns are of different kinds
        sizes = torch.stack([size for rows in tables for size in (rows.abs().amax(1), rows.norm(dim=1))])
        excess = (sizes / sizes[:, seen].amax(1, True)).nan_to_num(0).amax(0)
        tokens = excess.argsort(descending=True, stable=True)[: int((excess > 1).sum())]
        per_sample = (inputs(fitted[0])[place].numel() + 1) // 2
        for number, some in enumerate(tokens.split(per_sample)[:_MOST_SAMPLES] if len(tokens) else ()):
            base = fitted[number % len(fitted)]
            mixed = inputs(base)[place].clone(memory_format=torch.contiguous_format)
            mixed.view(-1)[: 2 * len(some) : 2] = some.to(mixed.dtype)
            invented.append((base, place, mixed))
    return invented
