"""State that the caller passes in and gets back: as declared, or else as the samples suggest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from armc.config_files import nearest
from armc.errors import InputError
from armc.frontend.data import Sample
from armc.graph.network import Network, Port, State
from armc.graph.symbol import dtype_of, inputs_of, is_float, outputs_of, shape_of

NO_STATE = "none"
_CALLS_COMPARED = 4


def with_callers_state(
    network: Network, samples: Sequence[Sample], declared: Sequence[str]
) -> tuple[Network, list[str]]:
    """Also gives a sentence for each guess. A declaration turns guessing off."""
    if declared:
        states = [_declared(network, text, samples[0]) for text in declared if text.lower() != NO_STATE]
        if len({state.input for state in states}) < len(states) or len({s.output for s in states}) < len(states):
            raise InputError("--state names an input or an output twice; give each once")
        return replace(network, states=[*network.states, *states]), []
    states = _guessed(network, samples)
    notes = [
        f"{state.name} was taken for state that {network.outputs[state.output].name} gives back. Confirm that with "
        f"--state {state.name}:{network.outputs[state.output].name}, or deny it with --state {NO_STATE}."
        for state in states
    ]
    return replace(network, states=[*network.states, *states]), notes


def _declared(network: Network, text: str, first: Sample) -> State:
    given, colon, returned = text.partition(":")
    if not colon:
        raise InputError(f"--state takes INPUT:OUTPUT, each a name or a position, such as h:output_1; not '{text}'")
    place, output = _position("input", given, network.inputs), _position("output", returned, network.outputs)
    x, y = inputs_of(network.graph)[place], outputs_of(network.graph)[output]
    if not _are_alike(x, y):
        raise InputError(
            f"--state {text}: the input is {_described(x)} and the output {_described(y)}; "
            "name an output that can be passed back as it is"
        )
    return State(network.inputs[place].name, place, output, first[place], "caller")


def _position(role: str, text: str, ports: Sequence[Port]) -> int:
    names, text = [port.name for port in ports], text.strip()
    if text in names:
        return names.index(text)
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    raise InputError(f"--state: the model has no {role} '{text}'; {nearest(text, names)}")


def _described(node: Node) -> str:
    return f"{str(dtype_of(node)).removeprefix('torch.')}{list(shape_of(node))}"


def _are_alike(x: Node, y: Node) -> bool:
    return shape_of(x) == shape_of(y) and dtype_of(x) is dtype_of(y)


def _guessed(network: Network, samples: Sequence[Sample]) -> list[State]:
    """The strongest evidence goes first. The first input is the signal, whatever it looks like."""
    candidates = list(_candidates(network))
    if not candidates:
        return []
    results = _first_results(network, samples)
    found: list[State] = []
    for shows_state in (_was_fed_back, _is_always_zero, _is_of_like_magnitude):
        for place, output in candidates:
            is_free = all(place != state.input and output != state.output for state in found)
            if is_free and shows_state(samples, place, [result[output] for result in results]):
                if shows_state is not _is_of_like_magnitude:
                    found.append(State(network.inputs[place].name, place, output, samples[0][place], "caller"))
                elif output > 0:  # the samples are no run of calls, so each keeps its own value
                    found.append(State(network.inputs[place].name, place, output, None, "caller"))
    return found


def _candidates(network: Network) -> Iterator[tuple[int, int]]:
    """Inputs and outputs of one shape, where the output depends on the input. The first output comes last."""
    inputs, outputs = inputs_of(network.graph), outputs_of(network.graph)
    order = sorted(range(len(network.outputs)), key=lambda output: output == 0)
    for place in range(1, len(network.inputs)):
        reached = {inputs[place]}
        for node in network.graph.nodes:
            if not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
        for output in order:
            if is_float(inputs[place]) and outputs[output] in reached and _are_alike(inputs[place], outputs[output]):
                yield place, output


def _first_results(network: Network, samples: Sequence[Sample]) -> list[list[Tensor]]:
    held, results = list(network.state.values()), []
    for index in range(min(len(samples), _CALLS_COMPARED)):
        results.append(network.reference([*samples[index], *held]))
        held = results[-1][len(network.outputs) :]
    return results


def _was_fed_back(samples: Sequence[Sample], place: int, results: list[Tensor]) -> bool:
    following = [samples[index][place] for index in range(1, len(results))]
    return any(x.any() for x in following) and all(
        torch.allclose(x, y, rtol=1e-3, atol=1e-3 * y.abs().max().item())
        for x, y in zip(following, results, strict=False)
    )


def _is_always_zero(samples: Sequence[Sample], place: int, results: list[Tensor]) -> bool:
    return not any(sample[place].any() for sample in samples)


def _is_of_like_magnitude(samples: Sequence[Sample], place: int, results: list[Tensor]) -> bool:
    given = max(samples[index][place].abs().max().item() for index in range(len(results)))
    return given / 4 < max(y.abs().max().item() for y in results) < 4 * given
