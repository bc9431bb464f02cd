"""Recurrent layers, unrolled over time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from armc.errors import CannotLowerError
from armc.passes.graph import arguments, aten
from armc.registry import rewrites

MAX_STEPS = 1024

State = list[Tensor]
Cell = Callable[[State, State, State], State]  # the gates' parts from the input and from the state, and the state


def _lstm(from_input: State, from_state: State, state: State) -> State:
    write, keep, candidate, read = (a + b for a, b in zip(from_input, from_state, strict=True))
    memory = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return [read.sigmoid() * memory.tanh(), memory]


def _gru(from_input: State, from_state: State, state: State) -> State:
    reset, keep = ((from_input[gate] + from_state[gate]).sigmoid() for gate in (0, 1))
    candidate = (from_input[2] + reset * from_state[2]).tanh()
    return [candidate + keep * (state[0] - candidate)]


_CELLS: dict[str, tuple[Cell, int]] = {
    "lstm": (_lstm, 4),
    "gru": (_gru, 3),
    "rnn_tanh": (lambda a, b, _: [(a[0] + b[0]).tanh()], 1),
    "rnn_relu": (lambda a, b, _: [(a[0] + b[0]).relu()], 1),
}


def _sweep(kind: str, x: Tensor, state: State, weights: list[Any], backwards: bool = False) -> tuple[State, State]:
    """One layer in one direction. The input's part is computed for all steps at once, so its weights are read once."""
    cell, gates = _CELLS[kind]
    input_weight, state_weight, input_bias, state_bias, projection = weights

    def per_gate(weight: Tensor, bias: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        return list(
            zip(weight.chunk(gates), (torch.zeros(len(weight)) if bias is None else bias).chunk(gates), strict=True)
        )

    from_input = [F.linear(x, *gate) for gate in per_gate(input_weight, input_bias)]
    recurrent, outputs = per_gate(state_weight, state_bias), {}
    for step in sorted(range(len(x)), reverse=backwards):
        state = cell([part[step] for part in from_input], [F.linear(state[0], *gate) for gate in recurrent], state)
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
            kind, state = node.target._opname, [part[index] for part in initial]  # type: ignore[union-attr]
            outputs, state = _sweep(kind, x, state, weights, backwards=index % directions == 1)
            halves.append(torch.stack(outputs))
            finals.append(state)
        x = torch.cat(halves, -1)
    return [x.transpose(0, 1) if batch_first else x, *(torch.stack(parts) for parts in zip(*finals, strict=True))]


@rewrites("aten", aten.lstm_cell, aten.gru_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell)
def decompose_recurrent_cells(node: Node) -> Tensor | State:
    """lstm_cell, gru_cell, rnn_cell -> linear layers and gates"""
    x, state, *weights = arguments(node)
    kind, single = node.target._opname.removesuffix("_cell"), isinstance(state, Tensor)  # type: ignore[union-attr]
    _, state = _sweep(kind, x[None], [state] if single else list(state), [*weights, None])
    return state[0] if single else state
