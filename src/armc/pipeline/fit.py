"""Quantizes a network's pieces until the whole is as accurate as it has to be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from armc.artifacts.manifest import OutputError
from armc.backends.backend import Backend
from armc.errors import BudgetError
from armc.graph.symbol import is_float, outputs_of
from armc.pipeline import budgets
from armc.pipeline.division import Division
from armc.pipeline.judging import judge
from armc.pipeline.pieces import LoweredPiece, Piece, lower_piece
from armc.pipeline.settings import Settings
from armc.quantize.distillation import distill
from armc.quantize.post_training import Quantized
from armc.registry import Tally

NOISE_SQNR = 6.0  # below it an output is more error than answer
_ATTEMPTS = 3


@dataclass(frozen=True)
class Attempt:
    pieces: Sequence[LoweredPiece]
    errors: list[OutputError]
    reached: float  # by the worst output, in dB
    is_tuned: bool = False
    notes: tuple[str, ...] = ()


def fit(division: Division, is_real: bool, settings: Settings, backend: Backend) -> Attempt:
    """The quantizer predicts its error and the pieces' errors add up, so a miss is made up by asking for more."""
    if not settings.target.integer:
        return _judged(division, [lower_piece(piece, None, piece.tally, backend) for piece in division.pieces])
    asked = settings.profile.quantization.min_sqnr if settings.min_sqnr is None else settings.min_sqnr
    needed = NOISE_SQNR if is_real else -math.inf
    needed = needed if asked is None else asked
    has_choices = any(piece.route.source != "none" for piece in division.pieces)
    best = -math.inf
    for _ in range(_ATTEMPTS if has_choices else 1):
        attempt = _attempt(division, asked, settings, backend)
        if attempt.reached >= needed:
            return attempt
        best = max(best, attempt.reached)
        asked = (asked or 20) + min(needed - attempt.reached, 6) + 1
    blamed = attempt.pieces[0].quantized if len(attempt.pieces) == 1 else None
    raise BudgetError(budgets.missed_accuracy(needed, best, blamed))


def _attempt(division: Division, min_sqnr: float | None, settings: Settings, backend: Backend) -> Attempt:
    """Fine-tuned graphs are kept only if they do better on the held-out samples."""
    results = [_quantize(piece, min_sqnr) for piece in division.pieces]
    plain = _judged(division, [lower_piece(*result, backend) for result in results])
    if not settings.qat_steps:
        return plain
    tuned = _judged(division, [lower_piece(piece, _tuned(piece, q), tally, backend) for piece, q, tally in results])
    note = f"Fine-tuning took the held-out samples from {plain.reached:.1f} to {tuned.reached:.1f} dB"
    if tuned.reached > plain.reached:
        return replace(tuned, is_tuned=True, notes=(f"{note}.",))
    return replace(plain, notes=(f"{note}, so it was discarded.",))


def _quantize(piece: Piece, min_sqnr: float | None) -> tuple[Piece, Quantized, Tally]:
    piece.settings.progress("Quantizing")
    tally, policy = piece.tally.copy(), replace(piece.route.policy, min_sqnr=min_sqnr)
    return piece, piece.route.quantize(policy, tally), tally


def _tuned(piece: Piece, quantized: Quantized) -> Quantized:
    steps, progress = piece.settings.qat_steps, piece.settings.progress
    graph = distill(quantized.graph, piece.network.graph, piece.route.calibration, steps, progress)
    return replace(quantized, graph=graph)


def _judged(division: Division, pieces: Sequence[LoweredPiece]) -> Attempt:
    errors = judge(division.network, division.calibration, division.joined(pieces))
    pairs = zip(errors, outputs_of(division.network.graph), strict=False)
    return Attempt(pieces, errors, min((error.sqnr for error, y in pairs if is_float(y)), default=math.inf))
