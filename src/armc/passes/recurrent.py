"""Recurrent layers, unrolled over time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from armc.errors import CannotLowerError
from armc.graph.symbol import arguments, aten, is_constant
from armc.registry import rewrites
from armc.torch_compat import (
    name_of,
)

MAX_STEPS = 1024

State = list[Tensor]
Cell = Callable[[State, State], State]  # from what goes into the gates, and the state


def _lstm(gates: State, state: State) -> State:
    write, keep, candidate, read = gates
    memory = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return [read.sigmoid() * memory.tanh(), memory]


def _gru(gates: State, state: State) -> State:
    reset, keep, from_input, from_state = gates
    candidate = (from_input + reset.sigmoid() * from_state).tanh()
    return [candidate + keep.sigmoid() * (state[0] - candidate)]


_CELLS: dict[str, tuple[Cell, int]] = {
    "lstm": (_lstm, 4),
    "gru": (_gru, 3),
    "rnn_tanh": (lambda gates, _: [gates[0].tanh()], 1),
    "rnn_relu": (lambda gates, _: [gates[0].relu()], 1),
}


def _sweep(kind: str, x: Tensor, state: State, weights: list[Any], backwards: bool = False) -> tuple[State, State]:
    """One layer in one direction."""
    cell, count = _CELLS[kind]
    *parameters, projection = weights
    input_weights, state_weights, input_biases, state_biases = (
        (torch.zeros(len(weights[0])) if part is None else part).chunk(count) for part in parameters
    )
    # The input's part is computed for all steps at once, so that its weights are read once. Where they are few,
    # they join the state's instead, which saves a sum for each gate and the memory for every step's part.
    is_joined = (len(x) == 1 or 4 * x.shape[-1] <= state[0].shape[-1]) and all(map(is_constant, parameters[:2]))
    summed = count - (kind == "gru")  # its candidate needs the two parts apart
    joined = [torch.cat([state_weights[gate], input_weights[gate]], 1) for gate in range(summed * is_joined)]
    from_input = {gate: F.linear(x, input_weights[gate], input_biases[gate]) for gate in range(len(joined), count)}
    outputs = {}
    for step in sorted(range(len(x)), reverse=backwards):
        both = torch.cat([state[0], x[step]], -1)
        gates = [F.linear(both, weight, input_biases[gate] + state_biases[gate]) for gate, weight in enumerate(joined)]
        for gate, part in from_input.items():
            parts = part[step], F.linear(state[0], state_weights[gate], state_biases[gate])
            gates += [parts[0] + parts[1]] if gate < summed else parts
        state = cell(gates, state)
        if projection is not None:
            state[0] = F.linear(state[0], projection)
        outputs[step] = state[0]
    return [outputs[step] for step in range(len(x))], state


@rewrites("aten", aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def unroll_recurrent_layers(node: Node) -> State:
    """lstm, gru, rnn -> their cells, step by step"""
    x, initial, parameters, has_bias, layers, _, _, bidirectional, batch_first = arguments(node)
    x, initial = x.transpose(0, 1) if batch_first else x, [initial] if isinstance(initial, Tensor) else initial
    if len(x) > MAX_STEPS:
        raise CannotLowerError(f"{len(x)} steps exceed the {MAX_STEPS} that are unrolled; pass the state in and out")
    directions, finals = 1 + bidirectional, []
    count = len(parameters) // (layers * directions)
    for layer in range(layers):
        halves = []
        for index in range(layer * directions, (layer + 1) * directions):
            weights = list(parameters[index * count : (index + 1) * count])
            weights = [*weights[:2], *([] if has_bias else [None, None]), *weights[2:], None][:5]
            kind, state = name_of(node.target), [part[index] for part in initial]
            outputs, state = _sweep(kind, x, state, weights, backwards=index % directions == 1)
            halves.append(torch.stack(outputs))
            finals.append(state)
        x = torch.cat(halves, -1)
    return [x.transpose(0, 1) if batch_first else x, *(torch.stack(parts) for parts in zip(*finals, strict=True))]


@rewrites("aten", aten.lstm_cell, aten.gru_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell)
def decompose_recurrent_cells(node: Node) -> Tensor | State:
    """lstm_cell, gru_cell, rnn_cell -> linear layers and gates"""
    x, state, *weights = arguments(node)
    kind, single = name_of(node.target).removesuffix("_cell"), isinstance(state, Tensor)
    _, state = _sweep(kind, x[None], [state] if single else list(state), [*weights, None])
    return state[0] if single else state
