"""The measure of error, for the optimizer, the report, the gates and `armc verify`.

Signal is what varies from sample to sample, so an offset is none. Each part of an output counts on its own. Indices
and decisions are right or wrong.
"""

import math

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.fx import Node

from armc.graph.primitives import HUGE
from armc.measure.parts import Kind, bands_of, labels_of, parts_of, place_of

NOISE_SQNR = 6.0  # below it an output is more error than answer
_LEAST_AGREEMENT = 50.0
_EXACT = 999.0
_FEWEST_VALUES = 7  # that vary freely, below which chance decides a figure


def noise_of(sqnr: float) -> float:
    return 10 ** (-sqnr / 10)


class Score(BaseModel):
    name: str
    sqnr: float | None  # dB against float, limited to ±999; None for indices, and where float never varies
    cosine: float
    max_error: float
    matches: float | None = None  # of indices and decisions, the percentage that equal float's
    is_lost: bool = False  # more error than answer


class OutputScore(Score):
    groups: list[Score]  # of an output that has several parts
    agreement: float | None = None  # in percent, of the top class with the float model's
    top1: float | None = None  # in percent, against the labels
    float_top1: float | None = None

    @property
    def parts(self) -> list[Score]:
        return self.groups or [self]

    @property
    def worst_sqnr(self) -> float | None:
        return min((part.sqnr for part in self.parts if part.sqnr is not None), default=None)

    @property
    def worst_matches(self) -> float | None:
        return min((part.matches for part in self.parts if part.matches is not None), default=None)


def _real(x: Tensor) -> Tensor:
    """With a last axis for the real and imaginary parts."""
    return torch.view_as_real(x.resolve_conj()).double() if x.is_complex() else x.double()[..., None]


def usable(x: Tensor) -> Tensor:
    """Where a float result is a number, and no mask's stand-in for infinity."""
    return x.abs() < HUGE / 10


class Moments:
    """The mean and variance of each element over samples."""

    def __init__(self) -> None:
        self.samples = 0
        self._first = self._counts = self._sums = self._squares = torch.zeros(())

    def add(self, batch: Tensor) -> None:
        values = _real(batch)
        if not self.samples:  # sums of differences keep their digits beside a large offset
            self._first = values[0].where(usable(values[0]), 0)
        differences = (values - self._first).where(usable(values), 0)
        self.samples += len(batch)
        self._counts = self._counts + usable(values).sum(0)
        self._sums = self._sums + differences.sum(0)
        self._squares = self._squares + differences.square().sum(0)

    @property
    def mean(self) -> Tensor:
        return (self._first + self._sums / self._counts.clamp(min=1))[..., 0]

    @property
    def variance(self) -> Tensor:
        """What varies only in float32's last digits is constant."""
        counts = self._counts.clamp(min=1)
        variance = (self._squares / counts - (self._sums / counts).square()).sum(-1)
        return variance.where(variance > (2e-7 * self.mean).square(), 0)


def _totals(parts: Tensor, values: Tensor) -> Tensor:
    return parts.flatten().bincount(values.flatten().double())


def error_weights(node: Node, moments: Moments) -> tuple[Tensor, Tensor]:
    """Each element's part, and weights that turn a sample's squared errors into a sum of noise-to-signal ratios.

    Parts of one scale, such as the steps of a sequence, share a term of the sum.
    """
    parts = parts_of(labels_of(node), moments.mean, moments.variance, moments.samples)
    signals = _totals(parts, moments.variance)
    signals = signals.where(signals > 0, _totals(parts, moments.mean.square()))  # a constant must be right too
    bands = bands_of((signals / parts.flatten().bincount()).sqrt())
    sharing = bands.bincount((signals > 0).double())[bands]
    return parts, (1 / (signals * sharing)).nan_to_num(0, 0).clamp(max=HUGE).float()[parts]


class Scorer:
    """Adds up an output's error, sample by sample. `signal` may know more samples than are scored."""

    def __init__(self, name: str, node: Node, signal: Moments | None = None) -> None:
        self.name, self.labels = name, labels_of(node)
        self.scored = Moments()
        self.signal = signal or self.scored
        self.is_decision = node.meta["val"].dtype is torch.bool
        self.is_whole = not node.meta["val"].is_floating_point()
        self.weight = 0.0
        self.sums = torch.zeros(7, *self.labels.piece.shape, dtype=torch.float64)
        self.largest = torch.zeros(self.labels.piece.shape, dtype=torch.float64)

    def add(self, expected: Tensor, actual: Tensor, weight: float = 1.0) -> None:
        """`weight` is the number of samples that this one stands for. What is not finite in float does not count."""
        self.scored.add(expected[None])
        counts = usable(_real(expected))
        floats, ours = (_real(y).where(counts, 0) for y in (expected, actual))
        errors = (floats - ours).norm(dim=-1).nan_to_num(HUGE, HUGE)
        is_true = (floats[..., 0] != 0) & self.is_decision
        agrees = _agreement(floats[..., 0], ours[..., 0], self.is_whole and not self.is_decision)
        products = [(a * b).sum(-1) for a, b in ((floats, floats), (ours, ours), (floats, ours))]
        self.sums += weight * torch.stack([errors.square(), *products, agrees, is_true, agrees & is_true])
        self.weight += weight
        self.largest = self.largest.maximum(errors)

    def score(self) -> OutputScore:
        variance = self.signal.variance
        parts = parts_of(self.labels, self.signal.mean, variance, self.signal.samples)
        members = [parts == part for part in parts.unique()]
        groups = [self._score(place_of(each), each, variance) for each in members] if len(members) > 1 else []
        whole = self._score(self.name, torch.ones_like(parts, dtype=torch.bool), variance)
        return OutputScore(**whole.model_dump(), groups=groups)

    def _score(self, name: str, members: Tensor, variance: Tensor) -> Score:
        noise, floats, ours, product, agreeing, trues, found = (x[members].sum().item() for x in self.sums)
        signal, size = variance[members].sum().item(), int(members.sum())
        freedom = (self.signal.samples - 1) * size
        if self.signal.samples == 1 and size > _FEWEST_VALUES:  # then the elements are all that varies
            signal, freedom = self.signal.mean[members].var(correction=0).item() * size, size - 1
        sqnr = _decibels(signal, noise / self.weight)
        is_lost = sqnr is not None and sqnr < NOISE_SQNR
        matches = None
        if (self.labels.kind[members] == Kind.INDEX).all():
            total = self.weight * size
            matches = 100 * agreeing / total
            # Always saying no agrees with a rare event nearly always, so each answer is counted on its own.
            answers = [(found, trues), (agreeing - found, total - trues)]
            shares = [100 * right / count for right, count in answers if count > _FEWEST_VALUES]
            is_lost = min(shares, default=100) < _LEAST_AGREEMENT and (is_lost or self.is_decision)
            sqnr = None
        cosine = product / math.sqrt(floats * ours) if 0 < floats * ours < math.inf else float(noise == 0)
        return Score(
            name=name,
            sqnr=sqnr,
            cosine=round(cosine, 6),
            max_error=self.largest[members].max().item(),
            matches=None if matches is None else round(matches, 2),
            is_lost=is_lost and freedom >= _FEWEST_VALUES,
        )


def _decibels(signal: float, noise: float) -> float | None:
    if not signal:
        return None
    return round(max(-_EXACT, min(10 * math.log10(signal / noise), _EXACT)), 2) if noise else _EXACT


def _agreement(floats: Tensor, ours: Tensor, may_be_ranking: bool) -> Tensor:
    """In a ranking, such as the indices of topk, near ties swap. So an index may be a few places off."""
    agrees = floats == ours
    if not may_be_ranking or floats.dim() == 0 or not (floats.sort().values.diff() > 0).all():
        return agrees
    ordered, places = ours.sort()
    nearest = torch.searchsorted(ordered.contiguous(), floats.contiguous()).clamp(max=ours.shape[-1] - 1)
    distance = (places.gather(-1, nearest) - torch.arange(ours.shape[-1])).abs()
    return agrees | ((ordered.gather(-1, nearest) == floats) & (distance <= math.ceil(ours.shape[-1] / 4)))
