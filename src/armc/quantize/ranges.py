"""What values each tensor takes, and the range that stores them best."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.errors import InputError
from armc.graph.formulas import formula_of, lookup
from armc.graph.primitives import EXTREMES, HUGE
from armc.graph.symbol import aten, is_constant, origin_of
from armc.quantize.groups import Group, is_ceiling, shared_inputs
from armc.tosa.ir import Encoding

Range = tuple[float, float]

_BINS = 1024
_MAX_COUNTED = 1 << 15  # elements per sample; the extremes are always exact
_MASK_DEPTH = 10.0  # exp(-10) is below the step of an 8-bit weight in attention
_CEILING = 1e4  # beyond any logit
_CLIPPING_WEIGHT = 2.0  # clipping errs in one direction, on the values that matter most


@dataclass
class Histogram:
    points: Tensor = field(default_factory=lambda: torch.zeros(0))
    counts: Tensor = field(default_factory=lambda: torch.zeros(0))
    lows: list[float] = field(default_factory=list)  # per sample
    highs: list[float] = field(default_factory=list)
    zeros: float = 0.0  # they are stored exactly
    is_masked: bool = False
    byte_scales: tuple[float, ...] = (1.0, 255.0)  # those tops of a range on whose 256 steps every value lies

    def add(self, node: Node, batch: Tensor) -> None:
        as_stored = sorted(range(1, batch.dim()), key=lambda dim: -batch.stride()[dim])
        rows = batch.permute(0, *as_stored).reshape(len(batch), -1)
        lows, highs = rows.amin(1), rows.amax(1)
        if not (lows.min() > -HUGE / 10 and highs.max() < HUGE / 10):
            if node.op == "placeholder" and rows.isnan().any():
                raise InputError(f"the samples of {origin_of(node).layer} hold NaN")
            self.is_masked |= bool(lows.min() <= -HUGE / 10)
            rows = rows.where(rows.abs() < HUGE / 10, 0)
            lows, highs = rows.amin(1), rows.amax(1)
        self.byte_scales = tuple(top for top in self.byte_scales if node.op == "placeholder" and _are_bytes(rows / top))
        self.lows += lows.tolist()
        self.highs += highs.tolist()
        low, high = min(self.lows), max(self.highs)
        stride = _coprime_stride(rows.shape[1])
        counted = rows[:, ::stride].contiguous()
        counts = torch.histc(counted, _BINS, low, high) * stride if low < high else torch.zeros(_BINS)
        width = (high - low) / _BINS
        moved = ((self.points - low) / (width or 1)).long().clamp(0, _BINS - 1)
        self.points = low + (torch.arange(_BINS) + 0.5) * width
        self.counts = counts.index_add(0, moved, self.counts)
        self.zeros += (counted.numel() - counted.count_nonzero().item()) * stride if 0 in (low, high) else 0

    def tail(self, side: int) -> tuple[float, float]:
        """The extreme on one side, and the scale of the exponential by which a new sample may pass it."""
        extremes = torch.tensor(self.highs if side > 0 else self.lows, dtype=torch.float64) * side
        # The gaps between the largest extremes estimate that scale, and vanish where the values are bounded.
        top = extremes.sort(descending=True).values[: max(2, len(extremes) // 2)]
        scale = (top[:-1] - top[-1]).mean().item() if len(top) > 1 else 0.1 * abs(top[0].item())
        return top[0].item() * side, scale


def _are_bytes(x: Tensor) -> bool:
    return bool(x.min() >= 0 and x.max() <= 1 and (x * 255 - (x * 255).round()).abs().max() < 1e-3)


def _coprime_stride(length: int) -> int:
    """A stride that visits every channel."""
    stride = math.ceil(length / _MAX_COUNTED)
    while math.gcd(stride, length) > 1:
        stride += 1
    return stride


def _outside_users(group: Group, leaf: Node) -> list[Node]:
    return [user for user in leaf.users if leaf not in shared_inputs(user) or user not in group.members]


def required_range(group: Group, histograms: dict[Node, Histogram]) -> Range:
    """What must be stored whatever the samples show: zero, constants that may be chosen, and room below a mask."""
    values = [0.0]
    for node in group.members:
        if is_ceiling(node):
            values += [-_CEILING, _CEILING]
        elif is_constant(node) and not all(user.target in EXTREMES for user in node.users):
            usable = node.meta["val"][node.meta["val"].abs() < HUGE / 10]
            values += [bound.item() for bound in usable.aminmax()] if usable.numel() else []
        elif node.target is aten._to_copy.default and node.all_input_nodes[0].meta["val"].dtype is torch.bool:
            values.append(1 / group.gains.get(node, 1.0))
        elif node in group.leaves and histograms[node].is_masked:
            if any(user.target is aten.sub.Tensor for user in node.users):
                peaks = [
                    histograms[user] for user in node.users if user.target is aten.amax.default and user in histograms
                ]
                values.append(min((peaks or [histograms[node]])[0].lows) - _MASK_DEPTH)
            elif any(formula_of(user) for user in node.users):
                values.append(-0.7 * _MASK_DEPTH)
            for total in (histograms[u] for u in node.users if u.target is aten.add.Tensor and u in histograms):
                values.append(min(total.lows) - max(total.highs) - 2 * _MASK_DEPTH)
    return min(values), max(values)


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
    for top in (top for leaf in group.leaves if leaf in histograms for top in histograms[leaf].byte_scales):
        low, high = observed_range(group, histograms)
        if low == 0 and top / 4 < high <= top:  # pixels, which the firmware can then pass on as they are
            return 0, top
    if group.is_output or any(_decides(user) for leaf in group.leaves for user in leaf.users):
        return observed_range(group, histograms, 1.5)
    fractions = torch.logspace(-1.5, 0, 64)
    lows, highs = (fractions * widest[0]).clamp(max=required[0]), (fractions * widest[1]).clamp(min=required[1])
    cost = torch.zeros(len(lows), len(highs))
    for leaf in (leaf for leaf in group.leaves if leaf in histograms):
        formulas = {formula_of(user) for user in _outside_users(group, leaf)}
        formula = formulas.pop() if len(formulas) == 1 else None
        cost += _errors(
            histograms[leaf], (lambda x, f=formula: lookup(x, f)) if formula else (lambda x: x), lows, highs
        )
    if not cost.isfinite().all() or not cost.any():
        return observed_range(group, histograms)
    low, high = divmod(int(cost.argmin()), len(highs))
    return lows[low].item(), highs[high].item()


def _decides(user: Node) -> bool:
    """Whether `user` turns floats into integers or bools, which a clipped value could flip."""
    return user.op == "call_function" and not user.meta["val"].is_floating_point()


def _errors(histogram: Histogram, reader: Any, lows: Tensor, highs: Tensor) -> Tensor:
    """The relative squared error for every pair of bounds."""
    beyond = torch.tensor([0.0, 0.5, 1.5, 2.5, 3.5, 4.5])
    likelihood = torch.cat([torch.ones(1), torch.exp(-beyond[1:])])
    tails = [
        extreme + side * scale * beyond * (extreme * side > 0)
        for side in (-1, 1)
        for extreme, scale in [histogram.tail(side)]
    ]
    points, counts = torch.cat([histogram.points, *tails]), torch.cat([histogram.counts, likelihood, likelihood])
    exact, half = reader(points), (histogram.points[1] - histogram.points[0]) / 2
    slopes = ((reader(points + half) - reader(points - half)) / (2 * half)).nan_to_num(0, 0, 0)
    rounding = (counts * slopes**2).sum() * (1 - histogram.zeros / counts.sum()).clamp(min=0.01)
    below = ((reader(lows)[:, None] - exact) ** 2).where(points < lows[:, None], 0) @ counts
    above = ((reader(highs)[:, None] - exact) ** 2).where(points > highs[:, None], 0) @ counts
    steps = (highs - lows[:, None]) / 255
    errors = rounding * steps**2 / 12 + _CLIPPING_WEIGHT * (below[:, None] + above)
    return errors / ((counts * exact**2).sum() / counts.sum() + 1e-30) if half > 0 else errors * 0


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
