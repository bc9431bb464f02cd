"""Quantizes a network's pieces until the whole is as accurate as it has to be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from armc.artifacts.manifest import OutputError
from armc.backends.backend import Backend
from armc.errors import BudgetError
from armc.measure.judging import Verdict, judge
from armc.measure.score import NOISE_SQNR, noise_of
from armc.pipeline import budgets
from armc.pipeline.division import Division
from armc.pipeline.pieces import LoweredPiece, Piece, lower_piece
from armc.pipeline.quantizer import Quantizer
from armc.pipeline.settings import Settings
from armc.quantize.distillation import distill
from armc.quantize.post_training import Quantized
from armc.registry import Tally

_UNSEEN_GAIN = 10.0  # dB
_ATTEMPTS = 3
_POOR_SQNR = 24.0  # below it, a build that is far worse than predicted gets a second try
_SURPRISE = 3.0  # times the predicted noise


@dataclass(frozen=True)
class Attempt:
    pieces: Sequence[LoweredPiece]
    verdict: Verdict
    is_tuned: bool = False
    notes: tuple[str, ...] = ()

    @property
    def reached(self) -> float:
        """By the worst part of any output, in dB."""
        return self.verdict.worst_sqnr

    @property
    def errors(self) -> list[OutputError]:
        """Without figures that the samples cannot support."""
        return [
            OutputError(name=output.name, sqnr=_rounded(output.worst_sqnr), matches=_rounded(output.worst_matches))
            if is_supported
            else OutputError(name=output.name, sqnr=None)
            for output, is_supported in zip(self.verdict.outputs, self.verdict.supported, strict=True)
        ]


def _rounded(figure: float | None) -> float | None:
    return None if figure is None else round(figure, 1)


def fit(division: Division, is_real: bool, settings: Settings, backend: Backend) -> Attempt:
    if settings.target.integer:
        attempt = _quantized(division, is_real, settings, backend)
    else:
        attempt = _judged(division, [lower_piece(piece, None, piece.tally, backend) for piece in division.pieces])
    if not is_real:
        return replace(attempt, verdict=replace(attempt.verdict, supported=[False] * len(attempt.verdict.outputs)))
    return replace(attempt, notes=(*attempt.verdict.notes, *attempt.notes))


def _quantized(division: Division, is_real: bool, settings: Settings, backend: Backend) -> Attempt:
    """The quantizer predicts its error and the pieces' errors add up, so a miss is made up by asking for more."""
    needed = settings.profile.quantization.min_sqnr if settings.min_sqnr is None else settings.min_sqnr
    has_choices = any(piece.route.source != "none" for piece in division.pieces)
    best = attempt_with(division, {"min_sqnr": needed}, settings, backend)
    if needed is None and is_real and has_choices and (doubt := _surprise(best)) > _SURPRISE:
        second = attempt_with(division, {"doubt": doubt}, settings, backend)
        best = second if second.reached > best.reached + 2 else best
    attempt, asked = best, needed
    for _ in range(_ATTEMPTS - 1 if has_choices else 0):
        if not _shortfall(attempt, needed, is_real, settings):
            break
        asked = 40 if asked is None else asked + min(max((needed or 0) - attempt.reached, 0), 6) + 1
        if len(division.pieces) > 1:  # a piece cannot see what the parts after it make of its error
            asked += _UNSEEN_GAIN
        attempt = attempt_with(division, {"min_sqnr": asked}, settings, backend)
        is_enough = not _shortfall(attempt, needed, is_real, settings)
        best = attempt if is_enough else max(best, attempt, key=lambda each: each.reached)
    if shortfall := _shortfall(best, needed, is_real, settings):
        raise BudgetError(shortfall)
    return best


def _surprise(attempt: Attempt) -> float:
    """How many times the predicted noise a poor build has. The prediction knows only small errors."""
    predicted = sum(piece.quantized.noise for piece in attempt.pieces if piece.quantized)
    return noise_of(attempt.reached) / predicted if predicted and attempt.reached < _POOR_SQNR else 1.0


def _shortfall(attempt: Attempt, needed: float | None, is_real: bool, settings: Settings) -> str | None:
    """Why the build will not do. Made-up samples prove nothing against it."""
    blamed = attempt.pieces[0].quantized if len(attempt.pieces) == 1 else None
    routes = [piece.piece.route for piece in attempt.pieces]
    can_tune = all(route.own is None and route.calibration.held_out for route in routes)
    remedies = budgets.accuracy_remedies(settings, is_real, can_tune)
    if needed is not None and attempt.reached < needed:
        return budgets.missed_accuracy(needed, attempt.reached, blamed, remedies)
    for output in attempt.verdict.outputs if is_real and needed is None else ():
        for part in (part for part in output.parts if part.is_lost):
            place = output.name + (part.name if output.groups else "")
            if part.sqnr is not None:
                return f"in {place}, {budgets.missed_accuracy(NOISE_SQNR, part.sqnr, blamed, remedies)}"
            return f"in {place}, the best build misses most of float's answers, or most of one kind. {remedies}"
    return None


def attempt_with(division: Division, aims: dict[str, Any], settings: Settings, backend: Backend) -> Attempt:
    """Fine-tuned graphs are kept only if they do better on the held-out samples."""
    results = [_quantize(piece, aims) for piece in division.pieces]
    plain = _judged(division, [lower_piece(*result, backend) for result in results])
    if not settings.qat_steps:
        return plain
    tuned = _judged(division, [lower_piece(piece, _tuned(piece, q), tally, backend) for piece, q, tally in results])
    note = f"Fine-tuning took the held-out samples from {plain.reached:.1f} to {tuned.reached:.1f} dB"
    if tuned.reached > plain.reached:
        return replace(tuned, is_tuned=True, notes=(f"{note}.",))
    return replace(plain, notes=(f"{note}, so it was discarded.",))


def _quantize(piece: Piece, aims: dict[str, Any]) -> tuple[Piece, Quantized, Tally]:
    tally = piece.tally.copy()
    return piece, Quantizer.with_settings(piece.settings).choose(piece, tally, **aims), tally


def _tuned(piece: Piece, quantized: Quantized) -> Quantized:
    steps, progress = piece.settings.qat_steps, piece.settings.progress
    graph = distill(quantized.graph, piece.network.graph, piece.route.calibration, steps, progress)
    return replace(quantized, graph=graph)


def _judged(division: Division, pieces: Sequence[LoweredPiece]) -> Attempt:
    return Attempt(pieces, judge(division.network, division.calibration, division.joined(pieces)))
