"""Distillation in float: trains a graph that was cut to give the whole graph's results again."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.evaluation import evaluate
from armc.graph.primitives import channel_axis
from armc.graph.symbol import copy_graph, is_constant, is_float, outputs_of, set_constant, shape_of
from armc.measure.calibration import Calibration
from armc.measure.objective import Objective
from armc.measure.score import usable

_RATE = 0.03  # of the size that a weight would have if all inputs counted alike
_WARM_UP = 0.05  # of the steps
_BATCH_ELEMENTS = 1 << 22
_BATCH_SIZES = 4, 32
_FEW_EPOCHS = 16  # after more the samples are known by heart, so blends of two stand in for new ones
_BAR = 24


class _Layer:
    """Batch norms are folded away, so a step is scaled and centred by the layer's statistics as they would do it."""

    def __init__(self, node: Any, x: Tensor, y: Tensor, device: torch.device) -> None:
        self.node = node
        self.weight, self.bias = (constant.meta["val"].to(device) for constant in node.args[1:3])
        x, y = (each.movedim(1 + channel_axis(node), 0).flatten(1).nan_to_num(0, 0, 0).to(device) for each in (x, y))
        groups, ones = len(x) // self.weight.shape[1], [1] * (self.weight.dim() - 2)

        def by_weight(channels: Tensor) -> Tensor:
            return channels.reshape(groups, -1, *ones).repeat_interleave(len(self.weight) // groups, 0)

        self.mean, self.spread = by_weight(x.mean(1)), _spread(y)
        self.units = self.spread.reshape(-1, 1, *ones) / by_weight(_spread(x)) / math.sqrt(self.weight[0].numel())
        if (self.weight == 0).float().mean() >= 0.45:  # 2:4 sparse
            self.units = self.units * (self.weight != 0)
        self.moves = [torch.zeros_like(each, requires_grad=True) for each in (self.weight, self.bias)]

    def constants(self) -> dict[Node, Tensor]:
        change = self.moves[0] * self.units
        drift = self.moves[1] * self.spread / 4 - (change * self.mean).flatten(1).sum(1)
        return {self.node.args[1]: self.weight + change, self.node.args[2]: self.bias + drift}


def _spread(channels: Tensor) -> Tensor:
    spread = channels.std(1, correction=0)
    return spread + 0.1 * spread.mean() + 0.01 * channels.abs().mean() + 1e-12


@torch.no_grad()
def recover(
    cut: Graph,
    whole: Graph,
    calibration: Calibration,
    objective: Objective,
    steps: int,
    progress: Callable[[str], None],
) -> Graph:
    """Trains the layers that are marked as refitted. One batch is in memory at a time."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    student = copy_graph(cut)
    layers = _layers(student, calibration, device)
    results = [(at, y) for at, y in enumerate(outputs_of(whole)) if y in objective.weights]
    weights = {at: objective.weights[y].to(device) for at, y in results}
    if not layers or not weights:
        return cut
    fixed = {x: x.meta["val"].to(device) for graph in (whole, student) for x in graph.nodes if is_constant(x)}
    optimizer = torch.optim.Adam([move for layer in layers for move in layer.moves], betas=(0.9, 0.99), eps=1e-10)
    for step, batch in enumerate(_batches(whole, calibration, steps)):
        done = _BAR * step // steps
        progress(f"Distilling {'━' * done}{'·' * (_BAR - done)} step {step + 1} of {steps}")
        batch = [x.to(device) for x in batch]
        wanted = evaluate(whole, batch, None, fixed)
        with torch.enable_grad():
            learned = {node: value for layer in layers for node, value in layer.constants().items()}
            given = evaluate(student, batch, None, fixed | learned)
            errors = {at: (given[at] - wanted[at]).where(usable(wanted[at]), 0) for at in weights}
            loss = torch.stack([(errors[at].square() * weights[at]).sum() for at in weights]).sum().add(1e-20).sqrt()
        if not loss.requires_grad or not loss.isfinite():
            continue
        optimizer.zero_grad()
        loss.backward()
        if torch.nn.utils.get_total_norm(
            [m.grad for layer in layers for m in layer.moves if m.grad is not None]
        ).isfinite():
            pace = min((step + 1) / (_WARM_UP * steps + 20), 1) * (1 + math.cos(math.pi * step / steps)) / 2
            optimizer.param_groups[0]["lr"] = _RATE * pace
            optimizer.step()
    for layer in layers:
        for node, value in layer.constants().items():
            set_constant(node, value.cpu())
    return student


def _layers(graph: Graph, calibration: Calibration, device: torch.device) -> list[_Layer]:
    layers: list[_Layer] = []
    inputs: dict[Node, Tensor] = {}

    def visit(node: Any, y: Tensor) -> None:
        if node.meta.get("refitted") and all(len(constant.users) == 1 for constant in node.args[1:3]):
            layers.append(_Layer(node, inputs[node.args[0]], y, device))
        inputs[node] = y

    evaluate(graph, next(calibration.batches(graph, calibration.spread(64))), visit)
    return layers


def samples_per_step(graph: Graph) -> int:
    elements = sum(math.prod(shape_of(node)) for node in graph.nodes if is_float(node) and not is_constant(node))
    return min(max(_BATCH_ELEMENTS // elements, _BATCH_SIZES[0]), _BATCH_SIZES[1])


def _batches(graph: Graph, calibration: Calibration, steps: int) -> Iterator[list[Tensor]]:
    size = samples_per_step(graph)
    generator, fitted = torch.Generator().manual_seed(0), calibration.fitted

    def drawn() -> list[Tensor]:
        chosen = [fitted[at] for at in torch.randint(len(fitted), (size,), generator=generator).tolist()]
        return [torch.cat(column) for column in zip(*calibration.batches(graph, chosen), strict=True)]

    for _ in range(steps):
        batch = drawn()
        if steps * size > _FEW_EPOCHS * len(fitted) and all(x.is_floating_point() for x in batch):
            shares = (torch.rand(size, generator=generator) - 0.3).clamp(min=0) * (0.5 / 0.7)
            batch = [x.lerp(x.roll(1, 0), shares.to(x.dtype).reshape(-1, *[1] * (x.dim() - 1))) for x in batch]
        yield batch
