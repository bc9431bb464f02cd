"""The scale and zero point of every tensor, once it is known which have 16 bits."""

import math
from collections.abc import Set
from typing import Any

import torch
from torch.fx import Node

from armc.graph.formulas import formula_of, is_continuous
from armc.graph.primitives import is_square
from armc.graph.symbol import aten, shape_of, sole_user
from armc.measure.score import noise_of
from armc.quantize.groups import Group
from armc.quantize.ranges import constant_encoding, group_encoding, observed_range
from armc.quantize.statistics import Statistics, has_own_encoding
from armc.tosa.ir import Encoding


def headroom(statistics: Statistics, group: Group) -> float:
    """Sixteen bits have range to spare, unless the tensor is very sensitive or feeds a table's 512 knots."""
    formulas = [formula for leaf in group.leaves for user in leaf.users if (formula := formula_of(user))]
    slack = math.sqrt(noise_of(50) / (statistics.narrow_noise[group] + 1e-30))
    most = 3.0
    if formulas:  # between two knots, the error of a continuous function grows with the square of their distance
        most = min(max(1.5, 4 * math.sqrt(slack)), most) if all(map(is_continuous, formulas)) else 1.5
    # A clipped signal is heard in every band, and a clipped state in every call that follows.
    is_signal = any(node.meta.get("wide") for node in group.members)
    least = 1.5 if is_signal or (group.is_input and group.is_output) else 1
    return max(least, min(128 * slack, most))


def encodings(statistics: Statistics, wide: Set[Group]) -> dict[Node, Encoding]:
    """Of every float tensor but weights, biases and scalars."""
    shared = statistics.narrow | {group: _wide_encoding(statistics, group) for group in wide if not group.pinned}
    found = {node: group.member_encoding(node, shared[group]) for node, group in statistics.group_of.items()}
    found |= {node: exact for node in found if (exact := _exact_squares(statistics, node, found))}
    for node in statistics.graph.nodes:
        if has_own_encoding(node, statistics.group_of):
            partners = {statistics.group_of.get(x) for user in node.users for x in user.all_input_nodes}
            found[node] = constant_encoding(node, bool(wide & partners))
    return found


def _wide_encoding(statistics: Statistics, group: Group) -> Encoding:
    return group_encoding(group, observed_range(group, statistics.histograms), True, headroom(statistics, group))


def _exact_squares(statistics: Statistics, node: Any, found: dict[Node, Encoding]) -> Encoding | None:
    """32 bits for squares on their way into a sum, if one loud row would round a quiet row's to nothing."""
    total = sole_user(node)
    if (
        "fixed_encoding" in node.meta
        or not is_square(node)
        or total not in statistics.histograms
        or not _sums_channels(total)
    ):
        return None
    count, x = shape_of(node)[-1], found[node.args[0]]
    if found[node].step < min(statistics.histograms[total].lows) / count / 8 or count > 4096:
        return None
    # The sum of the largest squares must still fit.
    return Encoding(torch.int32, torch.tensor(x.step**2 * (4 * count if x.dtype is torch.int16 else 1)).item())


def _sums_channels(node: Any) -> bool:
    return node.target is aten.sum.dim_IntList and list(node.args[1]) == [len(shape_of(node)) - 1]
