"""Finds the coarsest weights that stay within an allowance, by trying them on samples that they were not fitted to."""

from functools import cached_property

import torch
from torch import Tensor
from torch.fx import Node

from armc.graph.evaluation import Visitor
from armc.graph.symbol import is_constant
from armc.measure.objective import Results, run
from armc.measure.threads import in_order
from armc.quantize.statistics import Statistics
from armc.quantize.weights import Allocation, Rounded
from armc.tosa.ir import Encoding

_ROUNDS = 4
_CLOSE = 1.15  # about 0.1 bit a weight


class Trial:
    """Measures the noise that other weights or rounded tensors cause, in each part of each output."""

    def __init__(self, statistics: Statistics) -> None:
        self.statistics, calibration = statistics, statistics.calibration
        self.samples = [*calibration.judged(statistics.graph), *calibration.rare[:4]]
        self.is_fair = bool(calibration.held_out)

    def _results(self, constants: dict[Node, Tensor], visit: Visitor | None = None) -> list[Results]:
        graph = self.statistics.graph
        batches = self.statistics.calibration.batches(graph, self.samples)
        return list(in_order(lambda batch: run(graph, batch, visit, constants), batches))

    @cached_property
    def _exact(self) -> list[Results]:
        return self._results({})

    def noises(self, constants: dict[Node, Tensor], visit: Visitor | None = None) -> Tensor:
        pairs = zip(self._exact, self._results(constants, visit), strict=True)
        return torch.stack([self.statistics.objective.noises(*pair) for pair in pairs]).sum(0) / len(self.samples)

    def activation_noise(self, encodings: dict[Node, Encoding]) -> float:
        sources = {node for group in self.statistics.groups for node in group.sources}
        constants = {node: each.rounded(node.meta["val"]) for node, each in encodings.items() if is_constant(node)}
        return (
            self.noises(constants, lambda node, x: encodings[node].rounded(x) if node in sources else None).sum().item()
        )

    @cached_property
    def plain(self) -> Tensor:
        """With each weight rounded to the nearest of its channel's 255 steps."""
        constants: dict[Node, Tensor] = {}
        for layer in self.statistics.layers:
            constants |= dict.fromkeys((node.args[1] for node in layer.nodes), layer.round(layer.finest, False)[0])
        return self.noises(constants)


def coarsen(
    allocation: Allocation, trial: Trial, allowed: float, tolerance: float | None
) -> tuple[float | None, Rounded]:
    """With a `tolerance`, which the parts share, no part may get more noise than that beyond plain rounding's."""
    finest, aim = allocation.finest_noise(), allowed
    if tolerance is not None:
        aim = min(aim, trial.plain.sum().item() / _CLOSE)
    # The prediction is first-order and comes from the fitted samples, so others have the last word.
    for _ in range(_ROUNDS):
        if aim <= finest:
            break
        coarseness = allocation.coarseness_for(aim)
        rounded = allocation.round(coarseness)
        if not trial.is_fair:
            return coarseness, rounded
        predicted, noises = sum(rounded.noise.values()), trial.noises(rounded.constants)
        surprise, excess = noises.sum().item() / (predicted + 1e-30) + 1e-30, 1e-30
        if tolerance is not None:
            excess += (noises / (trial.plain + tolerance / len(noises) + 1e-30)).max().item()
        if excess <= 1 and surprise * (predicted - finest) <= _CLOSE * (allowed - finest):
            return coarseness, rounded
        aim = min(finest + (allowed - finest) / surprise, predicted / max(excess * _CLOSE, 1))
    return None, allocation.round(None)
