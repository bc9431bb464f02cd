"""Fine-tuning a quantized graph to give the float model's outputs."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from armc.graph.evaluation import evaluate
from armc.graph.primitives import WEIGHTED
from armc.graph.symbol import outputs_of
from armc.measure.calibration import Calibration, batch_size
from armc.measure.objective import objective_on
from armc.measure.score import usable
from armc.measure.threads import in_order
from armc.quantize.rounding import is_two_of_four
from armc.quantize.trainable import Trainable

_SHARES = 4  # of the largest batch
_WEIGHT_RATE = 0.05  # of a rounding step
_PULL = 1.6  # towards the nearest step, so that only a steady gradient flips a weight
_SETTLING = 0.4  # the share of the steps at the end in which the rest adapts to fixed weights
_BIAS_RATE = 0.007  # of the output's range, times the relative error at the start
_SCALE_RATE = 0.04  # times the relative error at the start


@torch.no_grad()
def distill(
    graph: Graph, teacher: Graph, calibration: Calibration, steps: int, progress: Callable[[str], None]
) -> Graph:
    """Train on the fitted samples. The weights stay as coarse as they are, and so cost about the same."""
    layers: list[Any] = [node for node in graph.nodes if node.target in WEIGHTED]
    learned: dict[str, Hashable] = {node.args[2].name: node for node in layers}
    learned |= {node.args[1].name: id(node.args[1].meta["val"]) for node in layers}  # recurrent steps share one
    student = Trainable(graph, learned, calibration.pairs)
    weighting, generator = _error_weights(teacher, calibration), torch.Generator().manual_seed(0)

    def forward(batch: Sequence[Tensor]) -> Tensor:
        """For each output, the sum of the samples' errors."""
        wanted = evaluate(teacher, batch)
        with torch.enable_grad():
            given = torch.vmap(student.module)(*batch)
            return torch.stack([(_usable(given[i] - wanted[i]).square() * w).sum() for i, w in weighting.items()])

    def errors() -> tuple[list[Tensor], Tensor]:
        """Those of the shares of a random batch, which threads work on apart, and their sum."""
        order = torch.randperm(len(calibration.fitted), generator=generator).tolist()
        batch = next(calibration.batches(teacher, [calibration.fitted[index] for index in order]))
        shares = zip(*(x.split(batch_size(teacher, _SHARES)) for x in batch), strict=True)
        found = list(in_order(forward, shares))
        return found, torch.stack(found).sum(0) + 1e-12

    def gradients(parameters: list[Tensor]) -> Iterator[Tensor]:
        """Of the sum of the errors' logarithms."""
        shares, total = errors()
        parts = in_order(
            lambda share: torch.autograd.grad(share, parameters, 1 / total, materialize_grads=True), shares
        )
        return (torch.stack(column).sum(0) for column in zip(*parts, strict=True))

    if not weighting or not (first := errors())[0][0].requires_grad:
        return graph
    error = min(math.exp((first[1] / min(batch_size(teacher), len(calibration.fitted))).log().mean() / 2), 0.3)
    rates: dict[Tensor, Any] = dict.fromkeys(student.module.parameters(), _SCALE_RATE * error)
    units: dict[Tensor, Tensor] = {}
    for node in layers:
        weight, bias = (student.parts[student.paths[x.name]] for x in node.args[1:3])
        units[weight] = node.args[1].meta["steps"].view(-1, *[1] * (weight.dim() - 1))
        rates[weight] = _WEIGHT_RATE
        if is_two_of_four(data := node.args[1].meta["val"]):
            rates[weight] = _WEIGHT_RATE * (data != 0)
        rates[bias] = _BIAS_RATE * error * node.meta["encoding"].step * node.meta["encoding"].limits[1]
    # Adam moves a stand-in for each parameter by about 1 a step, which a rate turns into the parameter's own units.
    moves = {parameter: torch.zeros_like(parameter) for parameter in rates}
    optimizer = torch.optim.Adam(moves.values(), lr=1, eps=1e-12)
    for step in range(steps):
        progress(f"Fine-tuning, step {step + 1} of {steps}")
        for move, gradient in zip(moves.values(), gradients(list(moves)), strict=True):
            move.zero_().grad = gradient.nan_to_num(0, 0, 0)
        optimizer.step()
        pace = (1 + math.cos(math.pi * step / steps)) / 2 * min(1, (step + 1) / 10)
        for parameter, move in moves.items():
            if parameter not in units:
                parameter += pace * rates[parameter] * move
            elif step < steps * (1 - _SETTLING):
                position = parameter / units[parameter]
                parameter += pace * rates[parameter] * units[parameter] * (move + _PULL * (position.round() - position))
    return student.trained()


def _error_weights(teacher: Graph, calibration: Calibration) -> dict[int, Tensor]:
    """By the place of each float output."""
    weights = objective_on(teacher, calibration, [*calibration.spread(64), *calibration.rare]).weights
    return {index: weights[node] for index, node in enumerate(outputs_of(teacher)) if node in weights}


def _usable(x: Tensor) -> Tensor:
    return x.where(usable(x), 0)
