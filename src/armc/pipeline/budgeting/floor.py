"""The accuracy below which no build is written."""

import math
from dataclasses import dataclass

from armc.measure.score import NOISE_SQNR
from armc.pipeline.budgeting.candidates import Candidate, Job

_DEFAULT_SQNR = 15.0
_DEFAULT_LOSS = 16.0  # dB below the exact build; a model that quantizes well is often one whose small errors matter
_DEFAULT_MISMATCHES = 3.0  # points below the exact build, for indices and decisions
_MARGIN = 1.0  # dB; the cheapest of several builds that pass on a few samples has often been lucky


@dataclass(frozen=True)
class Floor:
    sqnr: float = -math.inf
    matches: float | None = None
    top1_drop: float | None = None
    is_default: bool = False

    def __str__(self) -> str:
        terms = [f"{self.sqnr:.3g} dB{' by default' if self.is_default else ''}"] if self.sqnr > -math.inf else []
        terms += [] if self.matches is None else [f"{self.matches:.1f}% equal"]
        terms += [] if self.top1_drop is None else [f"{self.top1_drop:g} points of top-1 lost"]
        return ", ".join(terms) or "none"

    @property
    def safe_sqnr(self) -> float:
        return self.sqnr + _MARGIN

    def shortfall(self, candidate: Candidate) -> str | None:
        """How the candidate misses it, to follow "it"."""
        if candidate.sqnr < self.sqnr:
            return f"reaches {candidate.sqnr:.1f} dB against float"
        if self.matches is not None and candidate.matches is not None and candidate.matches < self.matches:
            return f"gives {candidate.matches:.1f}% of float's answers"
        if self.sqnr >= NOISE_SQNR and candidate.attempt.verdict.is_lost:
            return "misses most of float's answers of one kind"
        if self.top1_drop is not None and (classes := candidate.classes) and round(classes.drop, 2) > self.top1_drop:
            return f"loses {classes.drop:.1f} points of top-1 on {classes.count} held-out samples"
        return None

    def holds_safely(self, candidate: Candidate) -> bool:
        """With room for chance in the held-out samples."""
        if candidate.sqnr < self.safe_sqnr or self.shortfall(candidate):
            return False
        if self.top1_drop is None or (classes := candidate.classes) is None:
            return True
        return classes.drop + classes.uncertainty <= self.top1_drop


def asked_sqnr(job: Job) -> float | None:
    settings = job.settings
    return settings.profile.quantization.min_sqnr if settings.min_sqnr is None else settings.min_sqnr


def floor_for(job: Job, exact: Candidate) -> Floor:
    """What the user asked for, and the default for whatever that does not measure."""
    asked, drop = asked_sqnr(job), job.settings.max_top1_drop
    matches = None if exact.matches is None else exact.matches - _DEFAULT_MISMATCHES
    if asked is not None:
        return Floor(asked, matches if asked > NOISE_SQNR else None, drop)
    if _top1_says_all(job, exact):
        return Floor(NOISE_SQNR, matches, drop)
    if exact.sqnr == math.inf:
        return Floor(NOISE_SQNR, matches, drop, is_default=True)
    return Floor(round(max(_DEFAULT_SQNR, exact.sqnr - _DEFAULT_LOSS), 1), matches, drop, is_default=True)


def _top1_says_all(job: Job, exact: Candidate) -> bool:
    """Not with other outputs, nor if one held-out sample is worth more than the whole allowance."""
    drop = job.settings.max_top1_drop
    if drop is None or len(job.network.outputs) > 1 or exact.classes is None:
        return False
    return exact.classes.count * drop >= 100
