"""The linear algebra of a cut. A weight is [outputs, columns], and a covariance is that of the columns.

Changing a weight by D adds an error of D C Dᵀ to the layer's output, so each function keeps that small.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import cholesky, eigh, solve

from armc.graph.primitives import channel_axis
from armc.graph.symbol import shape_of
from armc.measure.patches import patches_of

_RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 10.0)  # the least is about the noise of 8-bit inputs
_PLENTY = 24  # rows for each column, from which a fit cannot learn them by heart
_CLAMP_ROUNDS = 6
_SPARSE_ROUNDS = 24


def rows_of(layer: Any, x: Tensor, results: Sequence[Tensor] = ()) -> list[Tensor]:
    """At some places, in the samples' order: what the weights multiply, and tensors of the result's shape."""
    patches = patches_of(layer, x)
    total = math.prod(patches.shape[:3])
    wanted = min(max(_PLENTY * math.prod(shape_of(layer.args[1])[1:]), 8192), 20_000)
    chosen = torch.randperm(total, generator=torch.Generator().manual_seed(0))[:wanted].sort().values
    places = torch.unravel_index(chosen, patches.shape[:3])
    outputs = [y.movedim(1 + channel_axis(layer), -1).reshape(*patches.shape[:3], -1) for y in results]
    return [each[places].flatten(1).nan_to_num(0, 0, 0) for each in (patches, *outputs)]


def damped(covariance: Tensor, ridge: float) -> Tensor:
    """A column that was quiet on the samples may be loud on other data, so it gets no large weight either."""
    variance = covariance.diagonal().double()
    return covariance.double() + torch.diag(ridge * (variance + 0.25 * variance.mean()) + 1e-30)


def covariance_of(centred: Tensor) -> Tensor:
    """The fewer the rows, the more of their correlation is chance."""
    rows, columns = centred.shape
    return damped(centred.T @ centred / rows, _RIDGES[0] + min(0.2 * (columns / rows) ** 2, 1)).float()


def refitted(x: Tensor, weight: Tensor, wanted: Tensor, nearest: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """A weight near the given one that makes `wanted` of the centred rows, and the mean that it has to add.

    `nearest` gives, for some results, the closest ones that are as good as `wanted`: a ReLU forgives much.
    """
    products, plain = x.T @ x, x @ weight.T
    lower = cholesky(damped(products, _best_ridge(x, products, wanted - plain)))
    change = torch.zeros_like(weight.T)
    for turn in range(_CLAMP_ROUNDS):
        aim = nearest(plain + x @ change + wanted.mean(0)) if turn else wanted
        if turn and torch.equal(aim, wanted):
            break
        wanted = aim
        change = torch.cholesky_solve((x.T @ (wanted - wanted.mean(0) - plain)).double(), lower).float()
    return weight + change.T, wanted.mean(0)


def _best_ridge(x: Tensor, products: Tensor, missing: Tensor) -> float:
    """The last quarter of the rows judges what was fitted to the others."""
    if len(x) >= _PLENTY * x.shape[1]:
        return _RIDGES[0]
    split, missing = len(x) * 3 // 4, missing - missing.mean(0)
    known, right = products.double() - (x[split:].T @ x[split:]).double(), (x[:split].T @ missing[:split]).double()

    def error(ridge: float) -> float:
        change = solve(known + damped(products, ridge) - products, right).float()
        return (x[split:] @ change - missing[split:]).square().sum().item()

    return min(_RIDGES, key=error)


def two_of_four(weight: Tensor, covariance: Tensor, taps: int) -> Tensor:
    """By ADMM, which takes turns between the least error and the pattern, and so also finds which two to keep."""
    spread = covariance.diagonal().sqrt()
    scaled, correlation = weight * spread, covariance / spread / spread[:, None]
    pulled = scaled @ correlation
    values, vectors = eigh(correlation)
    sparse, debt, kept = scaled, torch.zeros_like(scaled), torch.ones_like(scaled)
    stiffness = 0.03
    for turn in range(_SPARSE_ROUNDS):
        dense = (pulled + stiffness * (sparse - debt)) @ vectors / (values.clamp(min=0) + stiffness) @ vectors.T + debt
        growth = 1.25 if turn < _SPARSE_ROUNDS * 2 // 3 else 0.75
        if growth > 1:
            kept = _largest_two(dense, taps)
        sparse = dense * kept
        debt = (dense - sparse) / growth
        stiffness *= growth
    return sparse / spread


def _largest_two(weight: Tensor, taps: int) -> Tensor:
    sizes = weight.abs().unflatten(1, (-1, taps))
    fours = F.pad(sizes, (0, 0, 0, -sizes.shape[1] % 4)).unflatten(1, (-1, 4))
    return (fours.argsort(dim=2, stable=True).argsort(2) >= 2).flatten(1, 2)[:, : sizes.shape[1]].flatten(1)


def directions(weight: Tensor, covariance: Tensor, gain: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`after[:, :r] @ before[:r]` is the best weight of rank r, and its error is the sum of `energies[r:]`."""
    root = gain.sqrt()[:, None]
    energies, vectors = eigh(((weight * root) @ covariance @ (weight * root).T).double())
    vectors = vectors.flip(1).float()
    return vectors / root, vectors.T @ (weight * root), energies.flip(0).clamp(min=0)


class Surgeon:
    """Takes groups of columns out of one weight, and moves the others to make up for them: optimal brain surgeon."""

    def __init__(self, weight: Tensor, covariance: Tensor, gain: Tensor, columns: Tensor) -> None:
        self.weight, self.gain, self.columns = weight.double(), gain.double(), columns
        self.inverse = torch.cholesky_inverse(cholesky(damped(covariance, 1e-5)))

    def errors(self, groups: Tensor) -> Tensor:
        """Of removing each of them alone."""
        columns = self.columns[groups]
        parts = self.weight.T[columns]
        return (parts * solve(self.inverse[columns[:, :, None], columns[:, None]], parts)).sum(1) @ self.gain

    def remove(self, groups: Tensor) -> float:
        """Gives the error that it adds."""
        columns = self.columns[groups].flatten()
        parts, shares = self.weight[:, columns], torch.linalg.inv(self.inverse[columns[:, None], columns])
        moves = shares @ self.inverse[columns]
        self.weight = self.weight - parts @ moves
        self.inverse.addmm_(self.inverse[:, columns], moves, alpha=-1)
        return (((parts @ shares) * parts).sum(1) @ self.gain).item()


def removals(surgeons: Sequence[Surgeon], count: int) -> Iterator[tuple[Tensor, float]]:
    """The groups that remain and the error so far, as the least missed go. Each multiple of 8 is passed."""
    alive, error = torch.arange(count), 0.0
    most = 1 << min(max(count // 48, 1).bit_length() - 1, 3)
    while len(alive) > 2:
        order = torch.stack([surgeon.errors(alive) for surgeon in surgeons]).sum(0).argsort(stable=True)
        number = min((len(alive) - 1) % most + 1, len(alive) - 2)
        error += sum(surgeon.remove(alive[order[:number]]) for surgeon in surgeons)
        alive = alive[order[number:]]
        yield alive, error
