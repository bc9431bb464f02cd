"""Limits on memory, cycles and error: how they steer the search, and what is said when one is missed."""

import math
from collections.abc import Sequence

from armc.artifacts.containers.pte.file import write
from armc.artifacts.containers.pte.program import plan_memory, runtime_bytes
from armc.artifacts.containers.pte.wiring import CpuPart, wire
from armc.artifacts.manifest import Manifest
from armc.backends.ethos_u.search import Goal
from armc.errors import BudgetError
from armc.pipeline.settings import Settings
from armc.quantize.post_training import Quantized

_BLOB_OVERHEAD = 512  # block headers, padding, and the records of inputs and outputs


def _limits(settings: Settings) -> tuple[float, float, float]:
    target = settings.target
    pairs = (settings.max_sram, target.sram_budget), (settings.max_flash, target.flash_budget), (settings.max_cycles,)
    sram, flash, cycles = (next((limit for limit in pair if limit is not None), math.inf) for pair in pairs)
    return sram, flash, cycles


def goal(settings: Settings, manifest: Manifest, cpu_parts: Sequence[CpuPart] = ()) -> Goal:
    """The limits, less what the .pte and the runtime take whatever the schedule."""
    (sram, flash, cycles), count = _limits(settings), len(manifest.partitions)
    empty = wire(manifest, *[b""] * count, cpu_parts=cpu_parts)
    fixed_flash = len(write(empty)) + count * _BLOB_OVERHEAD
    fixed_sram = 0 if settings.target.dedicated_sram else plan_memory(empty)[1] + runtime_bytes(empty) + 16
    return Goal(settings.optimize, sram - fixed_sram - fixed_flash * manifest.pte_in_sram, flash - fixed_flash, cycles)


def check(settings: Settings, manifest: Manifest) -> None:
    estimate, missed = manifest.estimate, []
    assert estimate is not None
    coarser = "a lower --min-sqnr allows coarser weights"
    smaller = "a smaller input shrinks it"
    if manifest.pte_in_sram:
        smaller += f". The .pte takes {estimate.flash:,}, which --memory-mode Shared_Sram keeps out of SRAM"
    figures = (
        ("bytes of SRAM", estimate.fast_scratch if settings.target.dedicated_sram else estimate.ram, "sram", smaller),
        ("bytes of flash", estimate.flash, "weight_bytes", coarser),
        ("cycles", estimate.cycles, "cycles", coarser),
    )
    for (unit, used, field, remedy), limit in zip(figures, _limits(settings), strict=True):
        if used > limit:
            worst = max(manifest.layers, key=lambda layer: getattr(layer, field), default=None)
            blame = f" {worst.module} takes the most, {getattr(worst, field):,}; {remedy}." if worst else ""
            missed.append(f"the best build takes {used:,} {unit}, and the limit is {limit:,}.{blame}")
    if missed:
        raise BudgetError("\n".join(missed))


def missed_accuracy(needed: float, reached: float, quantized: Quantized | None) -> str:
    shares = quantized.noise_shares if quantized else {}
    blame = f" Most of the error arises in {max(shares, key=shares.__getitem__)}." if shares else ""
    return (
        f"the best build reaches {reached:.1f} dB against float, and {needed:g} dB are needed.{blame}"
        " Try --profile int16, --qat-steps, more calibration samples, or a lower --min-sqnr."
    )
