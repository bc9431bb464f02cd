"""The scale and zero point of every tensor, once it is known which have 16 bits."""

import math
from collections.abc import Set
from typing import Any

import torch
from torch.fx import Node

from armc.graph.formulas import formula_of, is_continuous
from armc.graph.primitives import HUGE, WEIGHTED, is_square
from armc.graph.symbol import aten, is_constant, is_float, scalar_of, shape_of, sole_user
from armc.measure.score import noise_of
from armc.quantize.groups import Group
from armc.quantize.ranges import encoding_for, observed_range
from armc.quantize.statistics import Statistics
from armc.tosa.ir import Encoding


def headroom(statistics: Statistics, group: Group) -> float:
    """Sixteen bits have range to spare, unless the tensor is very sensitive or feeds a table's 512 knots."""
    formulas = [formula for leaf in group.leaves for user in leaf.users if (formula := formula_of(user))]
    slack = math.sqrt(noise_of(50) / (statistics.noise([group]) + 1e-30))
    most = 3.0
    if formulas:  # between two knots, the error of a continuous function grows with the square of their distance
        most = min(max(1.5, 4 * math.sqrt(slack)), most) if all(map(is_continuous, formulas)) else 1.5
    is_signal = any(node.meta.get("wide") for node in group.members)
    least = 1.5 if is_signal else 1  # a clipped signal is heard in every band
    return max(least, min(128 * slack, most))


def encodings(statistics: Statistics, wide: Set[Group]) -> dict[Node, Encoding]:
    """Of every float tensor but weights, biases and scalars."""
    shared = statistics.narrow | {group: _wide_encoding(statistics, group) for group in wide if not group.pinned}
    found = {node: group.member_encoding(node, shared[group]) for node, group in statistics.group_of.items()}
    found |= {node: exact for node in found if (exact := _exact_squares(statistics, node, found))}
    for node in statistics.graph.nodes:
        if is_constant(node) and is_float(node) and node not in found and scalar_of(node) is None:
            users = [user for user in node.users if user.target not in WEIGHTED]
            partners = {statistics.group_of.get(x) for user in users for x in user.all_input_nodes}
            if "fixed_encoding" in node.meta:
                found[node] = node.meta["fixed_encoding"]
            elif users:
                data = node.meta["val"].where(node.meta["val"].abs() < HUGE / 10, 0)
                found[node] = encoding_for((data.min().item(), data.max().item()), bool(wide & partners))
    return found


def _wide_encoding(statistics: Statistics, group: Group) -> Encoding:
    return encoding_for(observed_range(group, statistics.histograms), True, headroom(statistics, group))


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
