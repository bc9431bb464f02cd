"""The range that stores a tensor best, and the encoding for a range."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.graph.formulas import formula_of, lookup
from armc.graph.primitives import EXTREMES, has, is_below_maximum
from armc.graph.symbol import aten, is_constant, shape_of
from armc.measure.hardware import elements
from armc.quantize.groups import Group, is_ceiling, shared_inputs
from armc.quantize.histograms import Histogram, is_near
from armc.tosa.ir import Encoding

Range = tuple[float, float]

MASK_DEPTH = 10.0  # exp(-10) is below the step of an 8-bit weight in attention
CEILING = 1e4  # beyond any logit
_CLOSE_CLASSES = 3  # that may tie in a softmax, even if no sample is a close call
_FEW_LEAVES = 4
_TAIL_SHARE = 0.5  # most tails fall faster than an exponential
_CLIPPING_WEIGHT = 2.0  # clipping errs in one direction, on the values that matter most


def _outside_users(group: Group, leaf: Node) -> list[Node]:
    return [user for user in leaf.users if leaf not in shared_inputs(user) or user not in group.members]


def required_range(group: Group, histograms: dict[Node, Histogram]) -> Range:
    """What must be stored in any case: zero, rare events, constants that may be chosen, and room below a mask."""
    values = [0.0, *(value for leaf in group.leaves if leaf in histograms for value in histograms[leaf].reserved)]
    for node in group.members:
        if is_ceiling(node):
            values += [-CEILING, CEILING]
        elif is_constant(node) and not all(user.target in EXTREMES for user in node.users):
            usable = node.meta["val"][is_near(node, node.meta["val"])]
            values += [bound.item() for bound in usable.aminmax()] if usable.numel() else []
        elif node.target is aten._to_copy.default and node.all_input_nodes[0].meta["val"].dtype is torch.bool:
            values.append(1 / group.gains.get(node, 1.0))
        elif terms := _softmax_terms(node):
            values.append(min(terms, _CLOSE_CLASSES) / group.gains.get(node, 1.0))
        elif choices := _choices(node):
            values.append((choices - 1) / group.gains.get(node, 1.0))
        elif node in group.leaves and histograms[node].masked_sides:
            values += _room_for_mask(node, histograms)
    return min(values), max(values)


def _room_for_mask(node: Node, histograms: dict[Node, Histogram]) -> Iterator[float]:
    """How far the range must go for saturated values to still mask."""
    sides = histograms[node].masked_sides
    if -1 in sides and any(user.target is aten.sub.Tensor for user in node.users):
        peaks = [histograms[user] for user in node.users if user.target is aten.amax.default and user in histograms]
        yield min((peaks or [histograms[node]])[0].lows) - MASK_DEPTH
    elif -1 in sides and any(formula_of(user) for user in node.users):
        yield -0.7 * MASK_DEPTH
    for user in (user for user in node.users if user in histograms):
        is_subtracted = user.target is aten.sub.Tensor and user.args[1] is node and 1 in sides
        if is_subtracted or (user.target is aten.add.Tensor and -1 in sides):
            depth = max(histograms[user].highs) - min(histograms[user].lows) + 2 * MASK_DEPTH
            yield depth if is_subtracted else -depth


def _softmax_terms(node: Any) -> int:
    """How many powers `node` adds up, if it is the sum of a softmax."""
    if node.target is not aten.sum.dim_IntList or not formula_of(powers := node.args[0]):
        return 0
    return elements(powers) // elements(node) if is_below_maximum(powers.args[0]) else 0


def _choices(node: Any) -> int:
    """How many values `node` can take, if it is an index as a float."""
    if node.target is not aten._to_copy.default:
        return 0
    while has(node.args[0], "moves") and len(node.args[0].all_input_nodes) == 1:
        node = node.args[0]
    index = node.args[0]
    return shape_of(index.args[0])[index.args[1]] if index.target is aten.argmax.default else 0


def observed_range(group: Group, histograms: dict[Node, Histogram], headroom: float = 0.0) -> Range:
    """The extremes, and `headroom` times the scale of each tail."""
    low, high = required_range(group, histograms)
    for leaf in (leaf for leaf in group.leaves if leaf in histograms):
        (least, below), (most, above) = histograms[leaf].tail(-1), histograms[leaf].tail(1)
        low = min(low, least - headroom * below if least < 0 else 0)
        high = max(high, most + headroom * above if most > 0 else 0)
    return low, high


def clipped_range(group: Group, histograms: dict[Node, Histogram]) -> Range:
    """The 8-bit range with the least squared error on new samples, measured after the tables that read the tensor."""
    required, widest = required_range(group, histograms), observed_range(group, histograms, 4.0)
    for top in (top for leaf in group.leaves if leaf in histograms for top in sorted(histograms[leaf].byte_scales)):
        low, high = observed_range(group, histograms)
        if low == 0 and top / 4 < high <= top:  # pixels, which the firmware can then pass on as they are
            return 0, top
    if any(_decides(user) for leaf in group.leaves for user in leaf.users):
        return observed_range(group, histograms, 1.5)
    if group.is_output:  # its extremes are what the user may be looking for
        required = observed_range(group, histograms)
    fractions = torch.logspace(-1.5, 0, 64)
    lows, highs = (fractions * widest[0]).clamp(max=required[0]), (fractions * widest[1]).clamp(min=required[1])
    cost = torch.zeros(len(lows), len(highs))
    leaves = [leaf for leaf in group.leaves if leaf in histograms]
    # The steps of a recurrent layer are alike, and together they show their tails better than each does.
    pooled = _tails([histograms[leaf] for leaf in leaves]) if len(leaves) > _FEW_LEAVES else None
    for leaf in leaves:
        formulas = {formula_of(user) for user in _outside_users(group, leaf)}
        formula = formulas.pop() if len(formulas) == 1 else None
        reader = partial(lookup, formula=formula or ())
        cost += _errors(histograms[leaf], pooled or _tails([histograms[leaf]]), reader, lows, highs)
    if not cost.isfinite().all() or not cost.any():
        return observed_range(group, histograms)
    low, high = divmod(int(cost.argmin()), len(highs))
    return lows[low].item(), highs[high].item()


def _decides(user: Node) -> bool:
    """Whether `user` turns floats into integers or bools, which a clipped value could flip."""
    return user.op == "call_function" and not user.meta["val"].is_floating_point()


def _tails(histograms: Sequence[Histogram]) -> tuple[Tensor, Tensor]:
    """Values from the extremes on that new samples may take, and how often each would be counted in one histogram."""
    lows = [min(column) for column in zip(*(each.lows for each in histograms), strict=True)]
    highs = [max(column) for column in zip(*(each.highs for each in histograms), strict=True)]
    beyond, points = torch.tensor([0.0, 0.5, 1.5, 2.5, 3.5, 4.5]), []
    for side in (-1, 1):
        extreme, scale = replace(histograms[0], lows=lows, highs=highs).tail(side)
        points.append(extreme + side * scale * beyond if extreme * side > 0 else torch.full_like(beyond, extreme))
    likelihood = torch.cat([torch.ones(1), _TAIL_SHARE * torch.exp(-beyond[1:])])
    return torch.cat(points), likelihood.repeat(2) / len(histograms)


def _errors(histogram: Histogram, tails: tuple[Tensor, Tensor], reader: Any, lows: Tensor, highs: Tensor) -> Tensor:
    """The relative squared error for every pair of bounds."""
    points, counts = torch.cat([histogram.points, tails[0]]), torch.cat([histogram.counts, tails[1]])
    exact, half = reader(points), (histogram.points[1] - histogram.points[0]) / 2
    slopes = ((reader(points + half) - reader(points - half)) / (2 * half)).nan_to_num(0, 0, 0)
    rounding = (counts * slopes**2).sum() * (1 - histogram.zeros / counts.sum()).clamp(min=0.01)
    below = ((reader(lows)[:, None] - exact) ** 2).where(points < lows[:, None], 0) @ counts
    above = ((reader(highs)[:, None] - exact) ** 2).where(points > highs[:, None], 0) @ counts
    steps = (highs - lows[:, None]) / 255
    errors = rounding * steps**2 / 12 + _CLIPPING_WEIGHT * (below[:, None] + above)
    return errors / ((counts * exact**2).sum() / counts.sum() + 1e-30) if half > 0 else errors * 0


def group_encoding(group: Group, bounds: Range, wide: bool, headroom: float = 1.0) -> Encoding:
    """With a power of two for a scale, whole numbers come back exactly."""
    encoding = encoding_for(bounds, wide, headroom)
    return (
        replace(encoding, scale=2.0 ** math.ceil(math.log2(encoding.step))) if group.gives_whole_numbers else encoding
    )


def constant_encoding(node: Node, wide: bool) -> Encoding:
    data = node.meta["val"].where(is_near(node, node.meta["val"]), 0)
    return node.meta.get("fixed_encoding") or encoding_for((data.min().item(), data.max().item()), wide)


def encoding_for(bounds: Range, wide: bool, headroom: float = 1.0) -> Encoding:
    """Scales are float32, as the firmware and PyTorch hold them."""
    low, high = min(bounds[0], 0.0), max(bounds[1], 0.0)
    if high - low < 1e-12:
        high = 1.0
    if wide:  # TOSA's int16 has no zero point
        return Encoding(torch.int16, torch.tensor(max(-low, high) * headroom / 32767).item())
    zero_point = round(-low / (high - low) * 255)
    zero_point = min(max(zero_point, low < 0), 255 - (high > 0))
    scale = max(-low / zero_point if zero_point > 8 else 0, high / (255 - zero_point) if zero_point < 247 else 0)
    return Encoding(torch.int8, torch.tensor(max(scale, (high - low) / 255)).item(), zero_point - 128)
