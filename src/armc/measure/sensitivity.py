"""How much of the output's error each tensor and each weight causes, from backward passes with random probes.

For a probe v of random signs, (v · J e)² is on average the squared output error that a small error e causes. So an
error ahead of a logarithm, say, is judged after it. All figures are noise-to-signal ratios, summed over the outputs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.evaluation import apply, evaluate
from armc.graph.primitives import HUGE, WEIGHTED, channel_axis
from armc.graph.symbol import is_constant, shape_of
from armc.measure.calibration import Calibration
from armc.measure.objective import Objective
from armc.measure.threads import in_order

_PROBED_ELEMENTS = 1 << 24

# From a node, the values of all nodes so far and the node's gradient, to whatever is wanted of them.
type Recorder[Record] = Callable[[Node, dict[Node, Tensor], Tensor], Record]
type Rounder = Callable[[Tensor], Tensor]


def probe[Record](
    graph: Graph,
    calibration: Calibration,
    samples: Sequence[int],
    objective: Objective,
    watched: Collection[Node],
    record: Recorder[Record],
) -> dict[Node, list[Record]]:
    """A record for each batch and probe. Squared gradients add up over them to a mean over the samples."""
    elements = sum(math.prod(shape_of(node)) for node in watched) * len(samples)
    probes = max(1, min(4, _PROBED_ELEMENTS // max(elements, 1)))

    def run(numbered: tuple[int, list[Tensor]]) -> list[tuple[Node, Record]]:
        generator, found = torch.Generator().manual_seed(numbered[0]), list[tuple[Node, Record]]()
        values = _forward(graph, numbered[1], watched, lambda node, *rest: found.append((node, record(node, *rest))))
        results = {node: values[node] for node in objective.weights if values[node].requires_grad}
        for _ in range(probes if results else 0):
            seeds = [
                (torch.randint(2, y.shape, generator=generator) * 2 - 1)
                * (objective.weights[node] / (probes * len(samples))).sqrt()
                for node, y in results.items()
            ]
            torch.autograd.backward(list(results.values()), seeds, retain_graph=True)
        return found

    records: dict[Node, list[Record]] = defaultdict(list)
    for found in in_order(run, enumerate(calibration.batches(graph, samples))):
        for node, each in found:
            records[node].append(each)
    return records


@torch.enable_grad()
def _forward(
    graph: Graph, batch: list[Tensor], watched: Collection[Node], record: Recorder[None]
) -> dict[Node, Tensor]:
    values: dict[Node, Tensor] = {}
    detached: dict[Node, Tensor] = {}  # a hook that held its own tensor would keep it alive

    def hook(node: Node, gradient: Tensor) -> Tensor:
        gradient = gradient if gradient.sum().isfinite() else gradient.nan_to_num(0, 0, 0)
        record(node, detached, gradient)
        return gradient

    def watch(node: Node, x: Tensor) -> Tensor:
        if node in watched:
            x = x if x.requires_grad else x.detach().requires_grad_()
            x.register_hook(partial(hook, node))
        values[node], detached[node] = x, x.detach()
        return x

    evaluate(graph, batch, watch)
    return values


class Sensitivity:
    """`roundings` give a tensor's errors in each encoding that is tried. `trials` are errors of a node's constants."""

    def __init__(self, roundings: Mapping[Node, Sequence[Rounder]], trials: dict[Node, dict[Node, Tensor]]) -> None:
        self.roundings, self.trials = roundings, trials
        self.noises = {node: torch.zeros(len(each), dtype=torch.float64) for node, each in roundings.items()}
        self.trial_noise: dict[Node, float] = defaultdict(float)
        self.gain: dict[Node, Tensor] = {}  # per channel of a layer, for independent errors of variance 1

    def measure(self, graph: Graph, calibration: Calibration, objective: Objective) -> None:
        """On samples that were not fitted to, as far as they go, so that clipping and overfitting show."""
        samples = calibration.probed(graph) if self.roundings else []
        for node, records in probe(graph, calibration, samples, objective, self.roundings, self._record).items():
            for noises, trial_noise, gain in records:
                self.noises[node] += noises
                self.trial_noise[node] += trial_noise
                if gain is not None:
                    self.gain[node] = self.gain.get(node, 0) + gain

    def _record(self, node: Any, values: dict[Node, Tensor], gradient: Tensor) -> tuple[Tensor, float, Tensor | None]:
        x = values[node]
        axis = 1 + channel_axis(node) if node.target in WEIGHTED else 2 if x.dim() == 5 else x.dim() - 1
        others = [dim for dim in range(1, x.dim()) if dim != axis]

        def noise(errors: Tensor) -> float:
            # The errors of a channel can have one cause, such as a flat background, so they are summed, then squared.
            effect = errors.mul_(gradient).sum(others) if others else errors.mul_(gradient)
            return effect.where(effect.abs() < HUGE**0.25, 0).double().square().sum().item()

        own = torch.tensor([noise(errors_of(x)) for errors_of in self.roundings[node]], dtype=torch.float64)
        if node not in self.trials:
            return own, 0.0, None
        if node.target not in WEIGHTED:
            operands = {
                a: a.meta["val"] + self.trials[node].get(a, 0) if is_constant(a) else values[a]
                for a in node.all_input_nodes
            }
            return own, noise(apply(node, operands) - x), None
        source = values[node.args[0]]
        errors = node.target(
            source.flatten(0, 1) if source.dim() > 2 else source, *self.trials[node].values(), *node.args[3:]
        )
        return own, noise(errors.reshape(x.shape)), gradient.square().sum([0, *others]).double()
