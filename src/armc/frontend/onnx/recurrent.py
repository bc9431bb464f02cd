"""Recurrent layers, loops and branches."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from armc.frontend.foreign.operands import (
    check_steps,
    either,
    numbers,
    require,
)
from armc.frontend.onnx.table import Context, reads
from armc.graph.symbol import is_constant

# Takes the sequence, the states and one direction's weights and biases; gives all steps and the last states.
Sweep = Callable[[Tensor, list[Tensor], list[Tensor]], Sequence[Tensor]]

_ONE_LAYER = (True, 1, 0.0, False, False, False)  # biases, layers, dropout, training, bidirectional, batch first


def _layer(
    sweep: Sweep,
    gates: list[int],
    usual: list[str],
    operands: Sequence[Any],
    initial: Sequence[Tensor | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Any = None,
    activation_beta: Any = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    """`gates` has ONNX's gates in PyTorch's order."""
    x, weights, recurrences, biases, lengths = operands
    directions, size = len(weights), recurrences.shape[2]
    names = [name.capitalize() for name in activations][: len(usual) * directions]
    require(names in ([], usual * directions), f"the choice of activations {', '.join(names)}")
    x = x.transpose(0, 1) if layout else x
    require(set(numbers(lengths, "lengths")) <= {len(x)}, "a sequence that is shorter than its tensor")
    biases = torch.zeros(directions, 2 * len(gates) * size) if biases is None else biases
    zeros = torch.zeros(directions, x.shape[1], size)
    states = [zeros if state is None else state.transpose(0, 1) if layout else state for state in initial]
    results = []
    for index in range(directions):
        is_backwards = direction == "reverse" or index == 1
        parts = (weights[index], recurrences[index], *biases[index].chunk(2))
        parameters = [torch.cat([part.chunk(len(gates))[gate] for gate in gates]) for part in parts]
        steps, *last = sweep(x.flip(0) if is_backwards else x, [s[index : index + 1] for s in states], parameters)
        results.append([steps.flip(0) if is_backwards else steps, *last])
    sequences, *finals = zip(*results, strict=True)
    y, last = torch.stack(sequences, 1), list(map(torch.cat, finals))
    return [y.permute(2, 0, 1, 3), *(state.transpose(0, 1) for state in last)] if layout else [y, *last]


def _filled(operands: Sequence[Any], count: int) -> list[Any]:
    return [*operands, *[None] * (count - len(operands))]


@reads("LSTM")
def lstm(*operands: Any, input_forget: int = 0, **attributes: Any) -> list[Tensor]:
    *common, hidden, cell, peepholes = _filled(operands, 8)
    require(not input_forget and not any(numbers(peepholes, "peepholes")), "a peephole or a coupled gate")

    def sweep(x: Tensor, states: list[Tensor], parameters: list[Tensor]) -> Sequence[Tensor]:
        return torch.lstm(x, states, parameters, *_ONE_LAYER)

    return _layer(sweep, [0, 2, 3, 1], ["Sigmoid", "Tanh", "Tanh"], common, [hidden, cell], **attributes)


@reads("GRU")
def gru(*operands: Any, linear_before_reset: int = 0, **attributes: Any) -> list[Tensor]:
    *common, hidden = _filled(operands, 6)

    def sweep(x: Tensor, states: list[Tensor], parameters: list[Tensor]) -> Sequence[Tensor]:
        return torch.gru(x, states[0], parameters, *_ONE_LAYER)

    chosen = sweep if linear_before_reset else _gru_reset_first
    return _layer(chosen, [1, 0, 2], ["Sigmoid", "Tanh"], common, [hidden], **attributes)


def _gru_reset_first(x: Tensor, states: list[Tensor], parameters: list[Tensor]) -> list[Tensor]:
    """PyTorch has only the other form, which resets the state after its weights."""
    check_steps(len(x))
    weights, recurrences, input_biases, state_biases = (part.chunk(3) for part in parameters)
    from_input = [F.linear(x, weights[gate], input_biases[gate] + state_biases[gate]) for gate in range(3)]
    state, steps = states[0][0], []
    for step in range(len(x)):
        reset, keep = ((from_input[gate][step] + F.linear(state, recurrences[gate])).sigmoid() for gate in (0, 1))
        candidate = (from_input[2][step] + F.linear(reset * state, recurrences[2])).tanh()
        state = candidate + keep * (state - candidate)
        steps.append(state)
    return [torch.stack(steps), state[None]]


@reads("RNN")
def rnn(*operands: Any, **attributes: Any) -> list[Tensor]:
    *common, hidden = _filled(operands, 6)
    name = "Relu" if "Relu" in attributes.get("activations", ())[:1] else "Tanh"

    def sweep(x: Tensor, states: list[Tensor], parameters: list[Tensor]) -> Sequence[Tensor]:
        return (torch.rnn_relu if name == "Relu" else torch.rnn_tanh)(x, states[0], parameters, *_ONE_LAYER)

    return _layer(sweep, [0], [name], common, [hidden], **attributes)


@reads("If")
def branch(condition: Tensor, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto, context: Context) -> Any:
    if is_constant(condition):
        return context.run(then_branch if condition.item() else else_branch, [])
    return either(condition, lambda: context.run(then_branch, []), lambda: context.run(else_branch, []))


@reads("Loop")
def loop(count: Tensor | None, proceed: Any, *carried: Any, body: onnx.GraphProto, context: Context) -> list[Any]:
    limit, rows = numbers(count, "number of steps"), list[list[Tensor]]()
    proceed = torch.tensor(True) if proceed is None else proceed
    while all(len(rows) < most for most in limit) and numbers(proceed, "condition")[0]:
        check_steps(len(rows) + 1)
        proceed, *results = context.run(body, [torch.tensor(len(rows)), proceed, *carried])
        rows.append(results[len(carried) :])
        carried = tuple(results[: len(carried)])
    return [*carried, *map(torch.stack, zip(*rows, strict=True))]


@reads("Scan")
def scan(*operands: Tensor, body: onnx.GraphProto, num_scan_inputs: int, context: Context) -> list[Tensor]:
    require(context.opset >= 9, "the form of opset 8")
    carried, sequences, rows = list(operands[:-num_scan_inputs]), operands[-num_scan_inputs:], []
    check_steps(len(sequences[0]))
    for step in range(len(sequences[0])):
        results = context.run(body, [*carried, *(x[step] for x in sequences)])
        rows.append(results[len(carried) :])
        carried = results[: len(carried)]
    return [*carried, *map(torch.stack, zip(*rows, strict=True))]
