"""Rounding a layer's weights so that the errors cancel in its output."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from armc.graph.symbol import aten
from armc.measure.patches import patches_of

_MAX_COLUMNS = 1024  # wider layers are cut into blocks that do not compensate for one another
_PANEL = 32


class Layer:
    """One weight tensor, the nodes that apply it, and the statistics of what it multiplies."""

    def __init__(self, nodes: Sequence[Any]) -> None:
        self.nodes = list(nodes)
        first = nodes[0]
        self.weight: Tensor = first.args[1].meta["val"]
        self.groups = first.args[6] if first.target is aten.conv2d.default else 1
        self.columns = self.weight[0].numel()
        self.taps = math.prod(self.weight.shape[2:])
        self.blocks = math.ceil(self.columns / _MAX_COLUMNS)
        self.width = math.ceil(self.columns / self.blocks)
        self.stays_fine = any(node.meta.get("finest") for node in nodes)
        self.count = 0
        self._sum = torch.zeros(self.groups * self.blocks, self.width)
        self._products = torch.zeros(self.groups * self.blocks, self.width, self.width)

    def _blocked(self, rows: Tensor) -> Tensor:
        """[groups, rows, columns] -> [groups * blocks, width, rows]"""
        padded = F.pad(rows, (0, self.blocks * self.width - self.columns))
        return padded.unflatten(2, (self.blocks, self.width)).permute(0, 2, 3, 1).flatten(0, 1)

    def _unblocked(self, blocks: Tensor) -> Tensor:
        """[groups * blocks, width, rows] -> [groups * rows, columns]"""
        rows = blocks.unflatten(0, (self.groups, self.blocks)).permute(0, 3, 1, 2).flatten(2)
        return rows[..., : self.columns].flatten(0, 1)

    def sample(self, node: Node, batch: Tensor, share: float, generator: torch.Generator) -> Tensor:
        """Some of what the weights multiply, for `add`. `share` is the part of all samples that this batch is."""
        wanted = math.ceil(max(4 * self.width, min(48 * self.width, 2048)) * share)
        patches = patches_of(node, batch)
        total = math.prod(patches.shape[:3])
        chosen = torch.randint(total, (wanted,), generator=generator) if total > 2 * wanted else torch.arange(total)
        rows = patches[torch.unravel_index(chosen, patches.shape[:3])].reshape(len(chosen), self.groups, -1)
        return self._blocked(rows.transpose(0, 1).contiguous().nan_to_num(0, 0, 0))

    def add(self, columns: Tensor) -> None:
        self.count += columns.shape[2]
        self._sum += columns.sum(2)
        self._products.baddbmm_(columns, columns.mT)

    @cached_property
    def mean(self) -> Tensor:
        return self._sum / self.count

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The order of the columns, and U and D of their covariance U D Uᵀ, with U unit upper triangular."""
        covariance = torch.baddbmm(self._products / self.count, self.mean[..., None], self.mean[:, None], alpha=-1)
        variance = covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
        # The fewer the rows, the more of the correlation is chance; and a quiet column may be loud on other data.
        doubt = max(self.width / (self.width + 4 * self.count), 0.01)
        floor = (
            doubt * 0.25 * variance.mean(1, True)
            + (1e-3 + 1 / self.count) * self.mean**2
            + 1e-4 * variance.mean()
            + 1e-30
        )
        covariance = covariance * (1 - doubt) + torch.diag_embed(doubt * variance + floor)
        order = variance.argsort(dim=1, stable=True)  # rising, because the last column is rounded first
        ordered = _rows(_rows(covariance, order).mT, order)
        lower, failed = torch.linalg.cholesky_ex(ordered)
        if failed.any():
            lower = torch.diag_embed(ordered.diagonal(dim1=1, dim2=2).abs().sqrt())
        roots = lower.diagonal(dim1=1, dim2=2)
        return order.flip(1), (lower / roots[:, None]).flip(1, 2), roots.square()

    def exposure(self, compensated: bool) -> Tensor:
        """Per output channel, the variance of the output's error if each weight errs with variance 1."""
        variances = self._factors[2] if compensated else self._products.diagonal(dim1=1, dim2=2) / self.count
        return variances.reshape(self.groups, -1).sum(1).repeat_interleave(len(self.weight) // self.groups).double()

    @cached_property
    def grid(self) -> Tensor | None:
        """The steps at which the weights are small whole numbers, as those of pooling are."""
        rows = self.weight.flatten(1)
        if rows.shape[1] > 8 and rows[0].unique().numel() > 0.9 * min(rows.shape[1], 255):
            return None
        steps = rows.abs().where(rows != 0, torch.inf).amin(1).nan_to_num(posinf=1.0)
        multiples = rows / steps[:, None]
        is_whole = multiples.abs().max() <= 127 and (multiples - multiples.round()).abs().max() < 1e-4
        return steps if is_whole and rows.shape[1] > 1 else None

    @cached_property
    def deviation(self) -> Tensor:
        return self.weight.flatten(1).square().mean(1).sqrt()

    @cached_property
    def finest(self) -> Tensor:
        steps = self.weight.flatten(1).abs().amax(1) / 127 if self.grid is None else self.grid
        return steps.where(steps > 1e-30, steps.max().clamp(min=1e-8))

    @property
    def trial_steps(self) -> Tensor:
        """Typical ones, at which the effect of rounding is measured."""
        return self.finest if self.grid is not None else self.finest.maximum(self.deviation / 8)

    @cached_property
    def pruning(self) -> tuple[Tensor, Tensor]:
        """The two weights to keep of every four input channels, and for each output the step that errs as much."""
        order, _, variances = self._factors
        unexplained = self._unblocked(_rows(variances.flip(1)[..., None], order.argsort(1)))
        losses = (self.weight.flatten(1).square() * unexplained).reshape(len(self.weight), -1, 4, self.taps)
        kept = losses.argsort(dim=2, stable=True).argsort(2) >= 2
        return kept.flatten(1), (12 * losses.where(~kept, 0).sum((1, 2, 3)) / unexplained.sum()).sqrt()

    def round(self, steps: Tensor, compensated: bool, pruned: bool = False) -> tuple[Tensor, Tensor]:
        """The rounded weights, and what to add to the bias."""
        scaled = self.weight.flatten(1) / steps[:, None]
        if not compensated or self.grid is not None:
            nearest = scaled.round().clamp(-127, 127) * steps[:, None]
            return nearest.reshape(self.weight.shape), torch.zeros(len(steps))
        order, upper, _ = self._factors
        exact = self._blocked(scaled.unflatten(0, (self.groups, -1)))
        kept = None
        if self.groups == 1 and is_two_of_four(self.weight):
            kept = _rows(self._blocked(self.weight.flatten(1)[None] != 0), order)
        elif pruned:
            kept = _rows(self._blocked(self.pruning[0][None]), order)
        whole = _rows(_round_in_turn(_rows(exact, order), upper, kept), order.argsort(1))
        drift = (self.mean[:, None] @ (exact - whole)).reshape(self.groups, self.blocks, -1).sum(1).flatten()
        return (self._unblocked(whole) * steps[:, None]).reshape(self.weight.shape), drift * steps


def is_two_of_four(weight: Tensor) -> bool:
    """Whether every four input channels have two zeros, which halves a U85's cycles."""
    return weight.shape[1] % 4 == 0 and bool(weight.unflatten(1, (-1, 4)).count_nonzero(2).max() <= 2)


def _rows(matrices: Tensor, order: Tensor) -> Tensor:
    """Each matrix with its rows in its own order."""
    places = order + torch.arange(len(order))[:, None] * order.shape[1]
    return matrices.contiguous().flatten(0, 1).index_select(0, places.flatten()).reshape(matrices.shape)


def _round_in_turn(exact: Tensor, upper: Tensor, kept: Tensor | None) -> Tensor:
    """Each column makes up for the errors of those before it, as far as the inputs are correlated."""
    whole, errors, feedback = torch.empty_like(exact), torch.empty_like(exact), upper.mT.contiguous()
    for start in range(0, exact.shape[1], _PANEL):
        end = min(start + _PANEL, exact.shape[1])
        wanted = torch.baddbmm(exact[:, start:end], feedback[:, start:end, :start], errors[:, :start])
        for column in range(start, end):
            here = slice(column, column + 1)
            value = torch.baddbmm(
                wanted[:, column - start, None], feedback[:, here, start:column], errors[:, start:column]
            )
            value.round_().clamp_(-127, 127)
            whole[:, here] = value if kept is None else value.mul_(kept[:, here])
            errors[:, here] = exact[:, here] - value
    return whole
