"""Calibration inputs for when the user gives none."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from armc.graph.driver import erase_unused
from armc.graph.evaluation import evaluate
from armc.graph.symbol import aten, copy_graph, inputs_of, is_constant, is_float, shape_of
from armc.measure.calibration import Sample

Source = Literal["calibration", "synthetic", "random", "none"]

_COUNT = 16
_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)
_PATCH = 64  # larger images are pieced together from patches, which are cheaper to fit
_PATCHES = 8
_STEPS = 30
_DEVIATIONS = 3.0  # at which an input is cut off
_CONTRASTS = (1.0, 1.0, 1.25, 0.8)  # the statistics are averages, and single samples stray from them


def made_up_samples(
    graph: Graph, example: Sample, names: Sequence[str], is_real: bool
) -> tuple[list[Sample], Source, list[str]]:
    """Samples for a graph that still has its batch norms, and sentences that say what was assumed."""
    generator = torch.Generator().manual_seed(0)
    columns = [_like(x, is_real, generator) for x in example]
    fitted = _fitted_inputs(graph, columns, generator)
    columns = [fitted.get(place, column) for place, column in enumerate(columns)]
    notes = [
        f"Input {name} was assumed to range from {column.min().item():.3g} to {column.max().item():.3g}"
        + (", judging by the batch norms." if place in fitted else ".")
        for place, (name, column) in enumerate(zip(names, columns, strict=True))
    ]
    source: Source = "synthetic" if fitted else "random" if example else "none"
    return list(zip(*columns, strict=True)) or [()], source, notes


def _like(x: Tensor, is_real: bool, generator: torch.Generator) -> Tensor:
    """The example and shuffles of it, or normal values if it says nothing."""
    if x.is_floating_point() and not (is_real and x.min() < x.max()):
        return torch.randn(_COUNT, *x.shape, generator=generator)
    return torch.cat([x[None], x.flatten()[torch.randint(x.numel(), (_COUNT - 1, *x.shape), generator=generator)]])


def _trained_norms(graph: Graph) -> list[Any]:
    norms: list[Any] = [node for node in graph.nodes if node.target in _NORMS]
    norms = [node for node in norms if is_constant(node.args[3]) and not is_constant(node.args[0])]
    return [node for node in norms if node.args[3].meta["val"].any()]


class _Statistics:
    """How far the inputs of a graph's first batch norms are from what those saw in training."""

    def __init__(self, graph: Graph, count: int) -> None:
        self.graph = copy_graph(graph)
        norms = _trained_norms(self.graph)[:count]
        self.moments = [(node.args[3].meta["val"], node.args[4].meta["val"]) for node in norms]
        self.graph.output_node().args = ([node.args[0] for node in norms],)
        erase_unused(self.graph.nodes)

    def distance(self, inputs: Sequence[Tensor]) -> Tensor:
        distances = []
        for x, (mean, variance) in zip(evaluate(self.graph, inputs), self.moments, strict=True):
            others, floor = [dim for dim in range(x.dim()) if dim != 2], 1e-2 * variance.mean() + 1e-12
            center = x.mean(others, keepdim=True)
            spread = (x - center).square().mean(others) + floor
            offset = (center.flatten() - mean).square() / (variance + floor)
            distances.append((offset.log1p() + (spread / (variance + floor)).log().square() / 4).mean())
        return torch.stack(distances).mean() + distances[0]


class _Input:
    """Noise at several resolutions, so that a few steps can shape coarse structure too."""

    def __init__(self, shape: Sequence[int], count: int, patch: int | None, generator: torch.Generator) -> None:
        self.shape, is_image = shape, len(shape) == 4 and min(shape[2:]) >= 8
        own = [*shape[:2], *(min(side, patch or side) for side in shape[2:])] if is_image else list(shape)
        self.layers = [torch.randn(count, *own, generator=generator)]
        while is_image and max(own[2:]) > 1:
            own[2:] = [math.ceil(side / 2) for side in own[2:]]
            self.layers.append(torch.randn(count, *own, generator=generator))
        self.mix = torch.zeros(len(self.layers))
        self.log_deviation, self.mean = torch.zeros(()), torch.zeros(*shape[1:2], *[1] * (len(shape) - 2))

    def values(self) -> Tensor:
        total, *finer = (x * share.sqrt() for x, share in zip(self.layers[::-1], self.mix.softmax(0), strict=True))
        for x in finer:
            total = x + F.interpolate(total.flatten(0, 1), x.shape[3:], mode="bilinear").view_as(x)
        return (total.clamp(-_DEVIATIONS, _DEVIATIONS) + self.mean) * self.log_deviation.exp()

    def samples(self, generator: torch.Generator) -> Tensor:
        patches = self.values()
        if patches.shape[1:] != self.shape:
            rows, columns = (math.ceil(self.shape[axis] / patches.shape[1 + axis]) for axis in (2, 3))
            chosen = torch.randint(len(patches), (rows, columns, _COUNT), generator=generator)
            mosaic = torch.cat([torch.cat([*patches[row]], 4) for row in chosen], 3)
            patches = mosaic[..., : self.shape[2], : self.shape[3]]
        center = self.mean * self.log_deviation.exp()
        return torch.stack([center + (x - center) * c for x, c in zip(patches, itertools.cycle(_CONTRASTS))])


def _fitted_inputs(graph: Graph, columns: list[Tensor], generator: torch.Generator) -> dict[int, Tensor]:
    """By their place, samples of the float inputs that reach a batch norm."""
    if not (count := len(_trained_norms(graph))):
        return {}
    every, nodes = _Statistics(graph, count), inputs_of(graph)
    places = [p for p, node in enumerate(inputs_of(every.graph)[: len(columns)]) if node.users and is_float(node)]
    # The first few batch norms tell the size of the inputs, and all of them what the inputs look like.
    first = next(
        (
            early
            for early in (_Statistics(graph, few) for few in range(1, count))
            if all(inputs_of(early.graph)[place].users for place in places)
        ),
        every,
    )
    for patch in (_PATCH, None) if places else ():
        is_large = any(math.prod(shape_of(nodes[place])[2:]) > _PATCH**2 for place in places)
        size = _PATCHES if is_large else _COUNT
        inputs = {place: _Input(shape_of(nodes[place]), size, patch, generator) for place in places}
        others = [column[:size] for column in columns]
        others += [torch.zeros(size, *shape_of(x), dtype=x.meta["val"].dtype) for x in nodes[len(columns) :]]
        try:
            _fit(first, inputs, others, [t for x in inputs.values() for t in (x.log_deviation, x.mean, x.mix)], 80)
            _fit(every, inputs, others, [layer for x in inputs.values() for layer in x.layers], _STEPS)
        except RuntimeError:  # the model takes only its own size, or has no gradient
            continue
        found = {place: x.samples(generator) for place, x in inputs.items()}
        if all(column.isfinite().all() for column in found.values()):
            return {
                place: column.repeat(_COUNT // len(column), *[1] * (column.dim() - 1))
                for place, column in found.items()
            }
    return {}


@torch.enable_grad()
def _fit(goal: _Statistics, inputs: dict[int, _Input], others: list[Tensor], free: list[Tensor], steps: int) -> None:
    optimizer = torch.optim.Adam([x.requires_grad_() for x in free], betas=(0.7, 0.9))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / steps)
        optimizer.zero_grad()
        goal.distance([inputs[place].values() if place in inputs else x for place, x in enumerate(others)]).backward()
        optimizer.step()
    for x in free:
        x.requires_grad_(False)
