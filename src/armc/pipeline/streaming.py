"""The stage behind `--stream`: the network of one call, and the samples cut into calls."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from torch.fx import Node

from armc.artifacts.manifest import Stream, StreamedOutput
from armc.backends.ethos_u.targets import resolve_target
from armc.errors import InputError
from armc.frontend.data import LazySamples, Sample
from armc.frontend.models import Model
from armc.graph.network import Network, network_of
from armc.graph.symbol import inputs_of, shape_of
from armc.measure.equivalence import Equivalence
from armc.pipeline.data import Data
from armc.pipeline.profile import load_profile
from armc.pipeline.rewriting import changed, check_rules, rewrite
from armc.pipeline.settings import Settings
from armc.registry import Pass, Tally
from armc.transforms.streaming.network import cut_into_calls, streamed
from armc.transforms.streaming.operators import RECURRENT
from armc.transforms.streaming.timeline import StepError

# These would hide time: they cut it up, or move work across the slices that pad it.
_LATER = ("hoist-slices", "split-heads", "fold-sums-into-weights")
_CHECKED_WINDOWS = 3
_MOST_CALLS = 2048  # each needs the state from the one before, so they cannot be calibrated in batches
_LEAST_WINDOWS = 16


def stream_network(network: Network, data: Data, settings: Settings, tally: Tally) -> tuple[Network, Data, Stream]:
    axis, step, window = _parse(settings.stream or "", network)
    if network.states:
        raise InputError(
            f"--stream is for a model of whole windows, and this one has the state {network.states[0].name}"
        )
    early = [_sparing_recurrent_layers(rule) for rule in settings.profile.passes("aten") if rule.name not in _LATER]
    rewritten = rewrite(network, replace(settings, dump=None), [early])
    windows = [data.samples[index] for index in range(min(len(data.samples), _CHECKED_WINDOWS))]
    if not network.given:
        check_rules(rewritten, Equivalence(network.reference, windows, rewritten.imported).fault_in)
    tally.add(rewritten.tally)
    try:
        result = streamed(rewritten.network, axis, step, windows)
    except StepError as error:
        least = _least_step(rewritten.network, axis, step * error.factor, window, windows[0])
        raise InputError(f"--stream: the model's strides need a step such as {least}, and not {step}") from None
    if result.fault:
        raise changed("streaming", result.fault)
    outputs = [StreamedOutput(axis=flow.axis, delay=flow.delay) for flow in result.flows]
    rate = settings.sample_rate
    record = Stream(axis=axis, step=step, window=window, delay=result.delay, sample_rate=rate, outputs=outputs)
    return result.network, replace(data, samples=as_calls(_some(data.samples, window // step), record)), record


def as_streamed(model: Model, windows: Sequence[Sample], stream: Stream) -> tuple[Model, Sequence[Sample]]:
    """The float model and the calls that a streamed build is held against."""
    target = resolve_target("tosa-fp")
    settings = Settings(target, load_profile(target.default_profile), stream=f"{stream.axis}:{stream.step}")
    network, *_ = stream_network(network_of(model.program, model.input_names), Data(windows), settings, Tally())
    calls = as_calls(windows, stream)
    return replace(model, program=network, example=calls[0]), calls


def _sparing_recurrent_layers(rule: Pass) -> Pass:
    def function(node: Node, **options: Any) -> Any:
        return None if node.target in RECURRENT else rule.function(node, **options)

    return rule if rule.traced else replace(rule, function=function)


def as_calls(windows: Sequence[Sample], stream: Stream) -> Sequence[Sample]:
    """The windows one after another, as one signal."""
    calls = stream.window // stream.step

    def read(index: int) -> Sample:
        return cut_into_calls(window(index // calls), stream.axis, stream.step, index % calls)

    window = lru_cache(1)(windows.__getitem__)
    return LazySamples(len(windows) * calls, read)


def _some(windows: Sequence[Sample], calls: int) -> Sequence[Sample]:
    count = min(len(windows), max(_MOST_CALLS // calls, _LEAST_WINDOWS))
    return LazySamples(count, lambda index: windows[index * len(windows) // count])


def _parse(text: str, network: Network) -> tuple[int, int, int]:
    if not (match := re.fullmatch(r"\s*(-?\d+)\s*:\s*(\d+)\s*", text)):
        raise InputError(f"--stream takes AXIS:STEP, such as 1:160 for 160 positions of axis 1 a call; not '{text}'")
    axis, step = map(int, match.groups())
    shape = shape_of(inputs_of(network.graph)[0]) if network.inputs else ()
    if not -len(shape) <= axis < len(shape):
        raise InputError(f"--stream: the first input has the shape {list(shape)}, and so no axis {axis}")
    if not 0 < step <= shape[axis] or shape[axis] == 1:
        raise InputError(
            f"--stream: axis {axis} of {list(shape)} has {shape[axis]} positions; give time's axis and a step"
        )
    return axis % len(shape), step, shape[axis]


def _least_step(network: Network, axis: int, step: int, window: int, sample: Sample) -> int:
    while step <= window:
        try:
            streamed(network, axis, step, [sample])
            break
        except StepError as error:
            step *= error.factor
    return step
