"""Limits on memory, cycles and error: how they steer the search, and what is said when one is missed."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from armc.artifacts.containers import container_named
from armc.artifacts.containers.interface import SCRATCH_REGION, Contents, NpuProgram
from armc.artifacts.manifest import Manifest, Partition, TensorSpec
from armc.artifacts.tensors import ALIGNMENT, align, byte_count
from armc.backends.ethos_u.search import Goal
from armc.backends.ethos_u.vela import Placement
from armc.errors import Origin, Refusal, UnsupportedError
from armc.pipeline.settings import Settings
from armc.quantize.post_training import Quantized

_PADDING = 128  # around one NPU program's commands and weights


def limits(settings: Settings) -> tuple[float, float, float]:
    target = settings.target
    pairs = (settings.max_sram, target.sram_budget), (settings.max_flash, target.flash_budget), (settings.max_cycles,)
    sram, flash, cycles = (next((limit for limit in pair if limit is not None), math.inf) for pair in pairs)
    return sram, flash, cycles


def goal(settings: Settings, manifest: Manifest, cpu_parts: Sequence[Any] = ()) -> Goal:
    """The limits, less what the container and its runtime take whatever the schedule. Refuses what they cannot hold."""
    _refuse_for_sdk(settings, manifest)
    sram, flash, cycles = limits(settings)
    contents = Contents(manifest, list(map(_empty_program, manifest.partitions)), cpu_parts)
    empty = container_named(manifest.container).write(contents)
    fixed_flash = empty.flash + _PADDING * len(manifest.partitions)
    if not settings.target.dedicated_sram:
        sram -= empty.planned + empty.runtime + ALIGNMENT
    if manifest.pte_in_sram:
        sram -= fixed_flash
    return Goal(settings.optimize, sram, flash - fixed_flash, cycles)


def _empty_program(partition: Partition) -> NpuProgram:
    nowhere = Placement((1,) * 6, 1, 0, SCRATCH_REGION)
    scratch = align(max(byte_count(spec.dtype, spec.shape) for spec in (*partition.inputs, *partition.outputs)), 32) + 1
    return NpuProgram(b"", b"", scratch, 0, [nowhere] * len(partition.inputs), [nowhere] * len(partition.outputs))


def _refuse_for_sdk(settings: Settings, manifest: Manifest) -> None:
    target = settings.target
    if target.sdk is None or container_named(manifest.container) is not container_named(target.container):
        return
    sdk = target.sdk

    def reasons(spec: TensorSpec, is_output: bool) -> Iterator[str]:
        if sdk.types and spec.dtype not in sdk.types:
            remedy = "give or return floats, such as the scores before an argmax"
            yield f"it is {spec.dtype}, and the board's SDK takes only {', '.join(sdk.types)}; {remedy}"
        if is_output and sdk.output_rank and len(spec.shape) > sdk.output_rank:
            yield f"it has {len(spec.shape)} axes, and the board's SDK takes {sdk.output_rank}; reshape it in the model"
        is_one_picture = len(spec.shape) == 4 and spec.shape[0] == 1 and spec.shape[-1] in sdk.picture_channels
        if manifest.takes_pixels(spec) and sdk.picture_channels and not is_one_picture:
            channels = " or ".join(map(str, sdk.picture_channels))
            yield f"it is {spec.shape}, and the board's SDK gives a batch of one picture with {channels} channels"

    tensors = [(spec, False) for spec in manifest.inputs] + [
        (spec, True) for spec in (*manifest.outputs, *manifest.state)
    ]
    refusals = [
        Refusal(Origin(operator=spec.name), why) for spec, is_output in tensors for why in reasons(spec, is_output)
    ]
    if refusals:
        raise UnsupportedError(target.board or target.name, refusals)


def used(settings: Settings, manifest: Manifest) -> tuple[int, int, int]:
    """What the limits apply to."""
    estimate = manifest.estimate
    assert estimate is not None
    return estimate.fast_scratch if settings.target.dedicated_sram else estimate.ram, estimate.flash, estimate.cycles


def missed(settings: Settings, manifest: Manifest) -> list[str]:
    """A line for each limit that the build exceeds."""
    amounts, lines = used(settings, manifest), []
    smaller = "; a smaller input shrinks it"
    if manifest.pte_in_sram:
        smaller += f". The model takes {amounts[1]:,}, which --memory-mode Shared_Sram keeps out of SRAM"
    terms = ("bytes of SRAM", "sram", smaller), ("bytes of flash", "weight_bytes", ""), ("cycles", "cycles", "")
    for (unit, field, remedy), amount, limit in zip(terms, amounts, limits(settings), strict=True):
        if amount > limit:
            worst = max(manifest.layers, key=lambda layer: getattr(layer, field), default=None)
            blame = f" {worst.module} takes the most, {getattr(worst, field):,}{remedy}." if worst else ""
            lines.append(f"the build takes {amount:,} {unit}, and the limit is {limit:,}.{blame}")
    return lines


def missed_accuracy(needed: float, reached: float, quantized: Quantized | None, remedies: str) -> str:
    shares = quantized.noise_shares if quantized else {}
    blame = f" Most of the error arises in {max(shares, key=shares.__getitem__)}." if shares else ""
    return f"the best build reaches {reached:.1f} dB against float, and {needed:g} dB are needed.{blame} {remedies}"


def accuracy_remedies(settings: Settings, is_real: bool, can_tune: bool) -> str:
    """Only those that this compile has not used, and that it would accept."""
    remedies = []
    if settings.profile.quantization.activations != 16:
        remedies.append("--profile int16")
    if can_tune and is_real and not settings.qat_steps:
        remedies.append("--qat-steps")
    remedies.append("more calibration samples" if is_real else "real samples with --calib")
    return f"Try {', '.join(remedies)}, or accept it with a lower --min-sqnr, down to 0."
