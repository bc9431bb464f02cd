"""Values that lie far from the rest and only stand for something: a mask's -1e4, or -999 for a missing reading.

If the results stay the same when such values are made huge, their size does not matter. They then saturate, and leave
the range to the other values. `meta["near"]` holds the bounds between which a tensor's values count.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.evaluation import evaluate
from armc.graph.formulas import formula_of, lookup
from armc.graph.powers import then
from armc.graph.primitives import COMPARISONS, HUGE
from armc.graph.symbol import aten, is_constant, set_constant
from armc.measure.calibration import Calibration
from armc.quantize.groups import Group
from armc.quantize.histograms import Histogram, is_near

_SMALLEST_CODE = 16.0
_TRIED_SAMPLES = 8
_GAP = 4  # values are far from this fraction of the code on


def pushed(node: Node, x: Tensor) -> Tensor | None:
    """A visitor that makes far values huge."""
    return x.where(is_near(node, x), x.sign() * HUGE) if "near" in node.meta else None


def pushed_constants(graph: Graph) -> dict[Node, Tensor]:
    """A threshold stays where it is, between the far values and the others."""
    constants = [node for node in graph.nodes if is_constant(node) and not _is_threshold(node)]
    return {node: data for node in constants if (data := pushed(node, node.meta["val"])) is not None}


def _is_threshold(constant: Node) -> bool:
    return all(user.target in (aten.gt.Tensor, aten.ge.Tensor) for user in constant.users)


def _codes(histogram: Histogram) -> Iterator[tuple[float, list[int]]]:
    """Each extreme that recurs exactly and has a wide gap before it, and the places of the samples that hold it."""
    for extremes, extreme in ((histogram.lows, min(histogram.lows)), (histogram.highs, max(histogram.highs))):
        places = [place for place, value in enumerate(extremes) if value == extreme]
        if abs(extreme) >= _SMALLEST_CODE and len(places) > 1:
            shares = histogram.points / extreme
            if not histogram.counts[(shares.abs() > 1 / 8) & (shares.abs() < 1 / 2)].any():
                yield extreme, places


def mark_far_values(
    graph: Graph,
    calibration: Calibration,
    samples: Sequence[int],
    groups: Sequence[Group],
    histograms: dict[Node, Histogram],
) -> bool:
    """Whether any were found. `samples` are those that the histograms have seen, in order."""
    found = False
    for group in (group for group in groups if not group.pinned):
        for leaf in (leaf for leaf in group.leaves if leaf in histograms):
            for code, places in _codes(histograms[leaf]):
                batch = next(calibration.batches(graph, [samples[place] for place in places[:_TRIED_SAMPLES]]))
                found |= _try_marking(graph, group, code / _GAP / group.gains.get(leaf, 1.0), batch)
    return found


def _try_marking(graph: Graph, group: Group, bound: float, batch: Sequence[Tensor]) -> bool:
    metas = {node: dict(node.meta) for node in group.members}
    for node in group.members:
        low, high = node.meta.get("near", (-HUGE / 10, HUGE / 10))
        own = bound * group.gains.get(node, 1.0)
        node.meta["near"] = (own, high) if bound < 0 else (low, own)
    exact, changed = evaluate(graph, batch), evaluate(graph, batch, pushed, pushed_constants(graph))
    if all(map(_are_alike, exact, changed, strict=True)):
        return True
    for node, meta in metas.items():
        node.meta = meta
    return False


def _are_alike(exact: Tensor, changed: Tensor) -> bool:
    exact, changed = exact.double(), changed.double()
    return bool(
        torch.isclose(changed, exact, 1e-4, 1e-4 * exact.nan_to_num(0, 0, 0).std(correction=0).item(), True).all()
    )


def reserve_codes(group: Group, histograms: dict[Node, Histogram]) -> None:
    """Where far values are told from the others, the ends of the range are theirs alone, and read as they would be."""
    marked = [leaf for leaf in group.leaves if "near" in leaf.meta]
    for leaf in (leaf for leaf in marked if leaf in histograms):
        histogram = histograms[leaf]
        edges = {-1: min(*histogram.lows, 0), 1: max(*histogram.highs, 0)}
        margin = (edges[1] - edges[-1]) / 4 or 1.0
        for side, bound in zip((-1, 1), leaf.meta["near"], strict=True):
            if abs(bound) < HUGE / 10 and _move_thresholds(leaf, edges[side] + side * margin, bound * _GAP):
                histogram.reserved.append(edges[side] + 2 * side * margin)


def _move_thresholds(leaf: Node, threshold: float, code: float) -> bool:
    """Makes all beyond `threshold` read as `code` would. Whether any reader tells the two apart."""
    tells_apart = False
    for user in list(leaf.users):
        if user.target in COMPARISONS:
            tells_apart = True
            for constant in (x for x in user.all_input_nodes if is_constant(x) and _is_threshold(x)):
                data = constant.meta["val"]
                set_constant(constant, data.clamp(min=threshold) if code < 0 else data.clamp(max=threshold))
        elif (formula := formula_of(user)) and lookup(torch.tensor([threshold, code]), formula).diff().abs() > 1e-3:
            tells_apart = True
            operands = ("step", 0), ("number", threshold)
            is_far = ("gt", operands[::-1] if code < 0 else operands)
            user.target = lookup
            user.args = leaf, then((is_far, ("where", (("step", 1), ("number", code), ("step", 0)))), formula)
    return tells_apart
