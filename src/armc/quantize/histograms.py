"""What values a tensor takes on the samples."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from armc.errors import InputError
from armc.graph.primitives import HUGE
from armc.graph.symbol import origin_of

_BINS = 1024
_MAX_COUNTED = 1 << 15  # elements per sample; the extremes are always exact


def is_near(node: Node, x: Tensor) -> Tensor:
    """Where a tensor's values count for its range. The others saturate."""
    low, high = node.meta.get("near", (-HUGE / 10, HUGE / 10))
    return (x > low) & (x < high)


@dataclass
class Histogram:
    points: Tensor
    counts: Tensor
    lows: list[float]  # per sample
    highs: list[float]
    zeros: float  # they are stored exactly
    masked_sides: set[int]  # the signs of the huge values, which are not counted
    byte_scales: set[float]  # those tops of a range on whose 256 steps every value lies
    reserved: list[float] = field(default_factory=list)  # what the range must hold, however rare

    @classmethod
    def of(cls, node: Node, batch: Tensor) -> Histogram:
        as_stored = sorted(range(1, batch.dim()), key=lambda dim: -batch.stride()[dim])
        rows = batch.permute(0, *as_stored).reshape(len(batch), -1)
        lows, highs = rows.amin(1), rows.amax(1)
        sides = {side for side, extreme in ((-1, lows.min()), (1, highs.max())) if side * extreme >= HUGE / 10}
        if not (lows.min() > -HUGE / 10 and highs.max() < HUGE / 10):
            if node.op == "placeholder" and rows.isnan().any():
                raise InputError(f"the samples of {origin_of(node).layer} hold NaN")
            rows = rows.where(rows.abs() < HUGE / 10, 0)
            lows, highs = rows.amin(1), rows.amax(1)
        low, high = lows.min().item(), highs.max().item()
        stride = _coprime_stride(rows.shape[1])
        counted = rows[:, ::stride].contiguous()
        counts = torch.histc(counted, _BINS, low, high) if low < high else torch.full([_BINS], counted.numel() / _BINS)
        zeros = counted.numel() - counted.count_nonzero().item() if 0 in (low, high) else 0
        tops = {top for top in (1.0, 255.0) if node.op == "placeholder" and _are_bytes(rows / top)}
        return cls(_centres(low, high), counts * stride, lows.tolist(), highs.tolist(), zeros * stride, sides, tops)

    def merge(self, other: Histogram, is_unusual: bool) -> None:
        """What unusual samples reach beyond all before them is reserved."""
        low, high = min(self.lows), max(self.highs)
        if is_unusual:
            self.reserved += [value for value in (min(other.lows), max(other.highs)) if not low <= value <= high]
        low, high = min(low, *other.lows), max(high, *other.highs)
        bins = ((torch.cat([self.points, other.points]) - low) / ((high - low) / _BINS or 1)).long().clamp(0, _BINS - 1)
        self.counts = torch.zeros(_BINS).index_add(0, bins, torch.cat([self.counts, other.counts]))
        self.points = _centres(low, high)
        self.lows += other.lows
        self.highs += other.highs
        self.zeros += other.zeros
        self.masked_sides |= other.masked_sides
        self.byte_scales &= other.byte_scales

    def tail(self, side: int) -> tuple[float, float]:
        """The extreme on one side, and the scale of the exponential by which a new sample may pass it."""
        extremes = torch.tensor(self.highs if side > 0 else self.lows, dtype=torch.float64) * side
        # The gaps between the largest extremes estimate that scale, and vanish where the values are bounded.
        # Only the very largest count, since samples may be of a loud and a quiet kind.
        top = extremes.sort(descending=True).values[: math.isqrt(len(extremes)) + 1]
        scale = (top[:-1] - top[-1]).mean().item() if len(top) > 1 else 0.1 * abs(top[0].item())
        return top[0].item() * side, scale


def _centres(low: float, high: float) -> Tensor:
    return low + (torch.arange(_BINS) + 0.5) * ((high - low) / _BINS)


def _are_bytes(x: Tensor) -> bool:
    return bool(x.min() >= 0 and x.max() <= 1 and (x * 255 - (x * 255).round()).abs().max() < 1e-3)


def _coprime_stride(length: int) -> int:
    """A stride that visits every channel."""
    stride = math.ceil(length / _MAX_COUNTED)
    while math.gcd(stride, length) > 1:
        stride += 1
    return stride
