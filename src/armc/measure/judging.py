"""Measures a finished build against the float model, and says what the samples cannot show."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from armc.graph.network import Network
from armc.graph.symbol import inputs_of, is_float, outputs_of, shape_of
from armc.measure.calibration import FEWEST_SAMPLES, Calibration, closed_loop
from armc.measure.parts import logits_of, place_of
from armc.measure.score import Moments, OutputScore, Scorer, usable
from armc.measure.threads import in_order

_FEW_FEATURES = 32  # more may well have some that are always zero, as the corners of a picture are

_WILD = 32  # times the usual peak, which costs five bits

Step = Callable[[Sequence[Tensor]], Sequence[Tensor]]
Answers = tuple[int, Sequence[Tensor], Sequence[Tensor]]  # a sample's index, float's results, and the build's


@dataclass(frozen=True)
class Verdict:
    outputs: list[OutputScore]
    supported: list[bool]  # for each output, whether its score says anything about other data
    notes: list[str]  # on the samples

    @property
    def worst_sqnr(self) -> float:
        return min((sqnr for output in self.outputs if (sqnr := output.worst_sqnr) is not None), default=math.inf)

    @property
    def is_lost(self) -> bool:
        return any(part.is_lost for output in self.outputs for part in output.parts)


def judge(network: Network, calibration: Calibration, candidate: Step) -> Verdict:
    """The candidate takes and gives what the network's graph does. It carries its own state through all samples."""
    signals: Sequence[Moments | None] = [*calibration.signals] or [None] * len(network.outputs)
    nodes = outputs_of(network.graph)
    scorers = [Scorer(port.name, y, signal) for port, y, signal in zip(network.outputs, nodes, signals, strict=False)]
    # The rare samples are all judged, and the others stand for all that are not rare.
    judged = calibration.judged(network.graph)
    weights = dict.fromkeys(judged, (len(calibration.samples) - len(calibration.rare)) / len(judged))
    weights |= dict.fromkeys(calibration.rare, 1.0)
    undefined: dict[str, None] = {}
    for index, expected, actual in answers(network, calibration, candidate, sorted(weights)):
        for scorer, floats, ours in zip(scorers, expected, actual, strict=False):
            scorer.add(floats, ours, weights[index])
            if floats.isnan().any() or not usable(floats * 1.0).any():
                undefined[scorer.name] = None
    outputs = [scorer.score() for scorer in scorers]
    notes = [
        f"The float model gives NaN or infinity in {name} on some samples, which do not count." for name in undefined
    ]
    held_out = len(judged) if calibration.held_out else 0
    supported = [_is_supported(node, held_out) for node in nodes[: len(outputs)]]
    return Verdict(outputs, supported, [*notes, *_doubts(network, calibration, outputs)])


def answers(network: Network, calibration: Calibration, candidate: Step, wanted: Sequence[int]) -> Iterator[Answers]:
    def both(sample: tuple[int, list[Tensor]]) -> Answers:
        index, inputs = sample
        return index, network.reference(inputs), candidate(inputs)

    if not calibration.carried:
        yield from in_order(both, ((index, calibration.inputs(index)) for index in wanted))
        return
    calls = closed_loop(candidate, map(calibration.inputs, range(wanted[-1] + 1)), calibration.carried_pairs)
    for index, actual in enumerate(calls):
        if index in wanted:
            yield index, network.reference(calibration.inputs(index)), actual


def _is_supported(output: Node, held_out: int) -> bool:
    return held_out * math.prod(shape_of(output)) >= FEWEST_SAMPLES


def _constant_inputs(network: Network, calibration: Calibration) -> Iterator[str]:
    for place, (port, node) in enumerate(zip(network.inputs, inputs_of(network.graph), strict=False)):
        where = ""
        if place not in calibration.constant_inputs:
            if not is_float(node) or math.prod(shape_of(node)) > _FEW_FEATURES:
                continue
            values = torch.stack([calibration.inputs(index)[place] for index in calibration.fitted])
            if not (is_constant := (values == values[0]).all(0)).any():
                continue
            where = place_of(is_constant)
        yield f"Input {port.name}{where} is the same in all samples, so other values of it may be clipped."


def _growing_states(network: Network, calibration: Calibration) -> Iterator[str]:
    for state in network.states:
        values = calibration.carried.get(state.input, [])
        if len(values) > FEWEST_SAMPLES and values[0].is_floating_point():
            peaks = torch.stack([x.abs().max() for x in values]).cummax(0).values
            if peaks[-1] > 1.1 * peaks[3 * len(peaks) // 4] > 1.1**2 * peaks[len(peaks) // 2]:
                yield f"{state.name} still grows when the samples end, so it may be clipped. Give a longer run."


def _is_always_certain(node: Node, signal: Moments) -> bool:
    """Whether these are probabilities that are, on all samples together, less undecided than one of a half."""
    undecided = signal.samples * (signal.mean * (1 - signal.mean) - signal.variance)
    return logits_of(node) is not None and bool(undecided.min() >= -1e-6 and 0 < undecided.sum() < 0.25)


def _outliers(calibration: Calibration, place: int, name: str) -> Iterator[str]:
    """Rare samples are never clipped, so a glitch sets the ranges. Only the user can tell it from an event."""

    def peak(index: int) -> float:
        x = calibration.inputs(index)[place]
        return x.abs().where(usable(x), 0).max().item() if x.is_floating_point() else 0.0

    usual = max(map(peak, calibration.held_out)) if calibration.rare else 0.0
    if wild := [index for index in calibration.rare if 0 < _WILD * usual < peak(index)]:
        yield (
            f"Sample {wild[0]}, counting from 0, has the extreme value {peak(wild[0]):.4g} in {name}, where others "
            f"reach {usual:.4g}. It makes every range coarse and the SQNR flattering; if it is a glitch, leave it out."
        )


def _doubts(network: Network, calibration: Calibration, outputs: Sequence[OutputScore]) -> Iterator[str]:
    if not network.inputs:
        return
    if not calibration.held_out:
        count = len(calibration.fitted)
        found = "The samples are all the same" if count == 1 else f"There are only {count} different samples"
        yield f"{found}, so other data may be clipped and the error was not measured. Give at least {FEWEST_SAMPLES}."
        return
    yield from _constant_inputs(network, calibration)
    yield from _growing_states(network, calibration)
    for place, port in enumerate(network.inputs):
        yield from _outliers(calibration, place, port.name)
    for output, node in zip(outputs, outputs_of(network.graph), strict=False):
        if not _is_supported(node, len(calibration.judged(network.graph))):
            yield f"Too few samples were held out to measure the error of {output.name}. Give at least 32."
    for output, node, signal in zip(outputs, outputs_of(network.graph), calibration.signals, strict=False):
        if _is_always_certain(node, signal):
            yield f"No sample is a close call for {output.name}, so on close calls its error may be much larger."
    for output in outputs:
        if output.worst_sqnr is None and output.worst_matches is None:
            yield f"The float model's {output.name} is the same on all samples, so its error was not measured."
