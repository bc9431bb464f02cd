"""What the samples say about each cut: which channels go first, and how much noise it adds to the outputs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from armc.graph.evaluation import apply, evaluate
from armc.graph.primitives import channel_axis
from armc.graph.symbol import is_constant, is_float, shape_of
from armc.measure.calibration import Calibration
from armc.measure.objective import objective_on
from armc.measure.sensitivity import probe
from armc.measure.threads import in_order
from armc.transforms.compression.anatomy import Anatomy
from armc.transforms.compression.cut import Cut
from armc.transforms.compression.regression import Surgeon, covariance_of, directions, removals, rows_of, two_of_four

_TRIED_SIZES = 3  # of the cuts in one place; the theory fills in the others


class Inputs(NamedTuple):
    mean: Tensor
    covariance: Tensor


@dataclass
class _Estimate:
    theory: float  # which takes errors for independent, and so misses that pooling lets common ones through
    changes: dict[Node, Tensor] = field(default_factory=dict)  # of layers' weights, if the cut is to be tried


def weight_of(layer: Any) -> Tensor:
    return layer.args[1].meta["val"].flatten(1)


def taps_of(layer: Any) -> int:
    return math.prod(shape_of(layer.args[1])[2:])


class Survey:
    def __init__(self, anatomy: Anatomy, calibration: Calibration) -> None:
        self.anatomy, self.calibration, graph = anatomy, calibration, anatomy.graph
        self.objective = objective_on(graph, calibration, [*calibration.spread(64), *calibration.rare])
        largest = max(math.prod(shape_of(x)) for x in graph.nodes if is_float(x) and not is_constant(x))
        # All these samples pass a layer at once.
        count = max(min(max((1 << 22) // largest, 256), (1 << 26) // largest, 4096), 4)
        chosen = sorted({*calibration.spread(count), *calibration.rare[: count // 4]})
        self.samples = [torch.cat(column) for column in zip(*calibration.batches(graph, chosen), strict=True)]
        self.inputs: dict[Node, Inputs] = {}
        evaluate(graph, self.samples, self._observe)
        self.gains = self._gains()
        self._orders: dict[str, Tensor] = {}

    def _observe(self, node: Node, x: Tensor) -> None:
        for layer in node.users.keys() & self.anatomy.layers.values():
            (rows,) = rows_of(layer, x)
            self.inputs[layer] = Inputs(rows.mean(0), covariance_of(rows - rows.mean(0)))

    def _probe(self, watched: Iterable[Node], record: Callable[..., Any]) -> dict[Node, list[Any]]:
        """On held-out samples, since a refit looks better than it is on its own."""
        graph, calibration = self.anatomy.graph, self.calibration
        samples = [*calibration.judged(graph), *calibration.rare[:4]]
        return probe(graph, calibration, samples, self.objective, set(watched), record)

    def _gains(self) -> dict[Node, Tensor]:
        """For each output channel of a layer, the noise that an error of variance 1 in it causes."""

        def record(layer: Node, _: object, gradient: Tensor) -> Tensor:
            return gradient.square().movedim(1 + channel_axis(layer), 0).flatten(1).sum(1)

        records, gains = self._probe(self.inputs, record), {}
        for layer, inputs in self.inputs.items():
            gain = sum(records.get(layer, ()), torch.zeros(len(weight_of(layer))))
            # A channel that was quiet on the samples may matter on other data.
            spread = weight_of(layer).square() @ inputs.covariance.diagonal()
            gains[layer] = gain + 0.02 * (gain * spread).mean() / (spread + 0.1 * spread.mean() + 1e-30) + 1e-20
        return gains

    def removed_groups(self, cut: Cut) -> Tensor:
        """Of `ChannelGroups`."""
        if cut.layer not in self._orders:
            self._thin(cut.layer, [])
        return self.anatomy.sets[cut.layer].groups[self._orders[cut.layer][cut.keep :]]

    def _thin(self, name: str, cuts: Sequence[Cut]) -> list[_Estimate]:
        """Also finds the order in which the set's groups go."""
        each, surgeons = self.anatomy.sets[name], {}
        for layer in each.readers:
            owners = self.anatomy.groups.tracks[layer.args[0]].groups.repeat_interleave(taps_of(layer))
            columns = (owners == each.groups[:, None]).nonzero()[:, 1].reshape(len(each.groups), -1)
            surgeons[layer] = Surgeon(weight_of(layer), self.inputs[layer].covariance, self.gains[layer], columns)
        lifetimes, found = torch.zeros(len(each.groups)), []
        sizes, tried = [cut.keep for cut in cuts], [cut.keep for cut in _tried(cuts)]
        for alive, error in removals(list(surgeons.values()), len(each.groups)):
            lifetimes[alive] += 1
            if len(alive) in sizes:
                found.append(_Estimate(error))
            if len(alive) in tried:
                found[-1].changes = {layer: one.weight.float() - weight_of(layer) for layer, one in surgeons.items()}
        self._orders[name] = lifetimes.argsort(descending=True, stable=True)
        return found

    def _estimates(self, cuts: Sequence[Cut]) -> list[_Estimate]:
        """For cuts of one kind in one place."""
        kind, name = cuts[0].kind, cuts[0].layer
        if cuts[0].removes_channels:
            return self._thin(name, cuts)
        if kind == "block":
            return [_Estimate(1.0)]
        layer = self.anatomy.layers[name]
        weight, covariance = weight_of(layer), self.inputs[layer].covariance
        if kind == "sparse":
            return [_Estimate(1.0, {layer: two_of_four(weight, covariance, taps_of(layer)) - weight})]
        after, before, energies = directions(weight, covariance, self.gains[layer])
        found = {cut: _Estimate(energies[cut.keep :].sum().item()) for cut in cuts}
        for cut in _tried(cuts):
            found[cut].changes = {layer: after[:, : cut.keep] @ before[: cut.keep] - weight}
        return list(found.values())

    def noises(self, cuts: Iterable[Cut]) -> dict[Cut, float]:
        """What each adds on its own, to first order."""
        families: dict[object, list[Cut]] = defaultdict(list)
        for cut in cuts:
            families[cut.kind, cut.layer].append(cut)
        estimates: dict[Cut, _Estimate] = {}
        for family, found in zip(families.values(), in_order(self._estimates, families.values()), strict=True):
            estimates |= zip(family, found, strict=True)
        measured, noises = self._measured(estimates), dict[Cut, float]()
        for family in families.values():
            theories = np.array([estimates[cut].theory + 1e-30 for cut in family])
            known = [place for place, cut in enumerate(family) if cut in _tried(family)]
            ratios = [math.log(measured[family[place]] + 1e-30) - math.log(theories[place]) for place in known]
            curve = np.maximum.accumulate(theories * np.exp(np.interp(range(len(family)), known, ratios)))
            noises |= zip(family, curve.tolist(), strict=True)
        return noises

    def _measured(self, estimates: dict[Cut, _Estimate]) -> dict[Cut, float]:
        trials: dict[Node, list[Cut]] = defaultdict(list)
        for cut, estimate in estimates.items():
            for node in [self.anatomy.blocks[cut.layer].total] if cut.kind == "block" else estimate.changes:
                trials[node].append(cut)

        def error(node: Any, cut: Cut, values: dict[Node, Tensor]) -> Tensor:
            if cut.kind == "block":
                return values[self.anatomy.blocks[cut.layer].shortcut] - values[node]
            (x, weight, bias), change = node.args[:3], estimates[cut].changes[node]
            drift = -change @ self.inputs[node].mean
            return apply(node, {x: values[x], weight: change.reshape(shape_of(weight)), bias: drift})

        def record(node: Node, values: dict[Node, Tensor], gradient: Tensor) -> Tensor:
            return torch.stack([(error(node, cut, values) * gradient).flatten(1).sum(1) for cut in trials[node]])

        # The errors that one cut causes in several layers add up before they are squared.
        effects: dict[Cut, Tensor] = defaultdict(lambda: torch.zeros(()))
        for node, records in self._probe(trials, record).items():
            for cut, effect in zip(trials[node], torch.cat(records, 1), strict=True):
                effects[cut] = effects[cut] + effect
        # What no gradient reaches is unknown, and so stays.
        known = {cut: effect.double().square().sum().nan_to_num(1e9).item() for cut, effect in effects.items()}
        return dict.fromkeys(estimates, 1e9) | known


def _tried(cuts: Sequence[Cut]) -> Sequence[Cut]:
    return cuts[:: max(math.ceil(len(cuts) / _TRIED_SIZES), 1)]
