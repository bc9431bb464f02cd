"""Fine-tuning a quantized graph to give the float model's outputs."""

import math
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor
from torch.fx import Graph

from armc.passes.evaluation import evaluate
from armc.passes.graph import is_float, outputs_of
from armc.passes.primitives import HUGE, WEIGHTED
from armc.quantize.calibration import Calibration
from armc.quantize.sensitivity import error_weights
from armc.quantize.trainable import Trainable

_WEIGHT_RATE = 0.02  # of a rounding step
_BIAS_RATE = 0.05  # of a step of an 8-bit output
_SCALE_RATE = 1e-3


def distill(
    graph: Graph, teacher: Graph, calibration: Calibration, steps: int, progress: Callable[[str], None]
) -> Graph:
    """Train on the fitted samples. The steps of the weights stay, and with them most of the cost."""
    layers = [node for node in graph.nodes if node.target in WEIGHTED]
    learned: dict[str, Hashable] = {node.args[2].name: node for node in layers}
    learned |= {node.args[1].name: id(node.args[1].meta["val"]) for node in layers}  # recurrent steps share one
    student = Trainable(graph, learned, calibration.pairs)
    rates = dict.fromkeys(student.module.parameters(), _SCALE_RATE)
    for node in layers:
        weight, bias = (student.parts[student.paths[x.name]] for x in node.args[1:3])
        encoding = node.meta["encoding"]
        rates[weight] = _WEIGHT_RATE * node.args[1].meta["steps"].view(-1, *[1] * (weight.dim() - 1))
        rates[bias] = _BIAS_RATE * encoding.step * encoding.limits[1] / 127
    if not (weights := _error_weights(teacher, calibration)) or not rates:
        return graph
    # Adam moves a stand-in for each parameter by about 1 a step, which its rate turns into the parameter's units.
    moves = {parameter: torch.zeros_like(parameter) for parameter in rates}
    optimizer = torch.optim.Adam(moves.values(), eps=1e-12)
    for step, batch in zip(range(steps), _batches(graph, calibration), strict=False):
        progress(f"Fine-tuning, step {step + 1} of {steps}")
        wanted = evaluate(teacher, batch)
        with torch.enable_grad():
            given = torch.vmap(student.module)(*batch)
            errors = [(_usable(given[i] - wanted[i]).square() * weight).sum() for i, weight in weights.items()]
            loss = (torch.stack(errors) + 1e-12).log().mean()
        if not loss.requires_grad:
            return graph
        gradients = torch.autograd.grad(loss, list(moves), materialize_grads=True)
        for move, gradient in zip(moves.values(), gradients, strict=True):
            move.zero_().grad = gradient.nan_to_num(0, 0, 0)
        optimizer.param_groups[0]["lr"] = (1 + math.cos(math.pi * step / steps)) / 2 * min(1, (step + 1) / 10)
        optimizer.step()
        for parameter, move in moves.items():
            parameter.data += move * rates[parameter]
    return student.trained()


def _usable(x: Tensor) -> Tensor:
    return x.where(x.abs() < HUGE / 10, 0)


def _error_weights(teacher: Graph, calibration: Calibration) -> dict[int, Tensor]:
    """By float output, so that scores count as much as the pixel coordinates beside them."""
    outputs = {index: node for index, node in enumerate(outputs_of(teacher)) if is_float(node)}
    energies = dict.fromkeys(outputs, torch.zeros(()))
    for batch in calibration.batches(teacher, calibration.spread(16)):
        results = evaluate(teacher, batch)
        energies = {index: energy + _usable(results[index]).square().sum(0) for index, energy in energies.items()}
    return {index: error_weights(node, energies[index]) for index, node in outputs.items()}


def _batches(graph: Graph, calibration: Calibration) -> Iterator[list[Tensor]]:
    """Each is the start of a new shuffle, so that none is a short remainder."""
    generator, fitted = torch.Generator().manual_seed(0), torch.tensor(calibration.fitted)
    while True:
        yield next(calibration.batches(graph, fitted[torch.randperm(len(fitted), generator=generator)].tolist()))
