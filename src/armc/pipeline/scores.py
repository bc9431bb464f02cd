"""Adds up an output's error against float, sample by sample, as a whole and for each channel group."""

import math

import numpy as np
import torch
from torch.fx import Node

from armc.measure.sensitivity import parts_of
from armc.report.verification import OutputScore, Score


class Scorer:
    def __init__(self, name: str, node: Node) -> None:
        self.name, self.parts = name, parts_of(node).numpy()
        count = int(self.parts.max(initial=0)) + 1
        self.sums = np.zeros((4, count))  # of the squares of float, of ours and of the error, and of the products
        self.largest = np.zeros(count)

    def add(self, expected: torch.Tensor, actual: np.ndarray) -> None:
        """Elements that are not finite in float do not count."""
        pair = np.stack([expected.resolve_conj().numpy(), actual]).reshape(2, -1)
        (floats, ours), parts = np.where(np.isfinite(pair[0]), pair * np.float64(1), 0), self.parts.ravel()
        errors = np.nan_to_num(abs(floats - ours), nan=1e30, posinf=1e30)
        terms = abs(floats) ** 2, abs(ours) ** 2, errors**2, (floats * ours.conj()).real
        self.sums += [np.bincount(parts, term, len(self.largest)) for term in terms]
        np.maximum.at(self.largest, parts, errors)

    def score(self) -> OutputScore:
        """A group that is all zeros in float has no ratio."""
        groups = [
            _score(self._place(int(part)), self.sums[:, part], self.largest[part])
            for part in np.flatnonzero(self.sums[0])
        ]
        whole = _score(self.name, self.sums.sum(1), self.largest.max())
        return OutputScore(**whole.model_dump(), groups=groups if len(self.largest) > 1 else [])

    def _place(self, part: int) -> str:
        """Such as [:, 4:7]."""
        extents = zip(np.nonzero(np.atleast_1d(self.parts == part)), self.parts.shape, strict=False)
        return f"[{', '.join(':' if np.ptp(at) + 1 == size else f'{at.min()}:{at.max() + 1}' for at, size in extents)}]"


def _score(name: str, sums: np.ndarray, largest: float) -> Score:
    signal, ours, noise, product = sums
    sqnr = 10 * math.log10((signal + 1e-30) / noise) if noise else 999
    cosine = product / math.sqrt(signal * ours) if 0 < signal * ours < math.inf else float(noise == 0)
    return Score(name=name, sqnr=round(max(-999, min(sqnr, 999)), 2), cosine=round(cosine, 6), max_error=largest)
