"""The choices of post-training quantization, and the measurements that they rest on."""

import fnmatch
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.errors import InputError
from armc.graph.channels import weight_users
from armc.graph.evaluation import evaluate
from armc.graph.formulas import formula_of, is_continuous
from armc.graph.primitives import HUGE, WEIGHTED, is_square
from armc.graph.symbol import aten, is_constant, is_float, origin_of, scalar_of, shape_of, sole_user
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware
from armc.measure.score import noise_of
from armc.measure.sensitivity import Sensitivity, error_weights, probe, results_of
from armc.quantize.groups import Group, find_groups
from armc.quantize.ranges import Histogram, Range, clipped_range, encoding_for, observed_range
from armc.quantize.rounding import Layer
from armc.tosa.ir import Encoding


@dataclass(frozen=True)
class Wishes:
    """What the user has fixed."""

    activations: int = 8
    precision: Mapping[str, int] = field(default_factory=dict)  # by pattern of module paths
    min_sqnr: float | None = None
    wide_tensors: Sequence[str] | None = None
    coarseness: float | None = None


@dataclass
class Observations:
    histograms: dict[Node, Histogram]
    layers: list[Layer]
    error_weights: dict[Node, Tensor]


class Plan:
    """The passes of the quantize stage set its fields; any of them may be left at its plain default."""

    def __init__(self, graph: Graph, calibration: Calibration, hardware: Hardware, wishes: Wishes) -> None:
        self.graph, self.calibration, self.hardware, self.wishes = graph, calibration, hardware, wishes
        self.clips = False
        self.compensates = False
        self.coarsens = False
        self.prunes = False
        self.allowed_noise = noise_of(32 if wishes.min_sqnr is None else wishes.min_sqnr)
        self.weight_users = weight_users(graph)
        self.group_of = find_groups(self.graph, self.calibration.pairs, self.weight_users)
        self.groups = list(dict.fromkeys(self.group_of.values()))
        self.fixed = self._fixed_widths()
        self.wide = {group for group in self.groups if self.fixed.get(group, _is_inside_a_norm(group))}

    def _fixed_widths(self) -> dict[Group, bool]:
        wishes, fixed = self.wishes, {}
        paths = {group: {origin_of(node).layer for node in group.members} for group in self.groups}
        for group in self.groups:
            if wishes.wide_tensors is not None:
                fixed[group] = group.name in wishes.wide_tensors
            elif wishes.activations == 16 or (group.is_input and not group.is_output):
                fixed[group] = wishes.activations == 16
        for pattern, bits in wishes.precision.items():
            matches = [
                g for g in self.groups if fnmatch.filter(paths[g], pattern) or fnmatch.filter(paths[g], pattern + ".*")
            ]
            if not matches and wishes.wide_tensors is None:
                raise InputError(f"the profile sets the precision of '{pattern}', which matches no module of the model")
            fixed |= dict.fromkeys(matches if wishes.wide_tensors is None else [], bits == 16)
        if not self.hardware.has_matmul:
            products = self.graph.find_nodes(op="call_function", target=aten.bmm.default)
            fixed |= {self.group_of[x]: False for node in products for x in node.all_input_nodes if x in self.group_of}
        return fixed

    def forget(self) -> None:
        """Call this after changing how tensors are rounded."""
        for name in ("sensitivity", "_noises"):
            self.__dict__.pop(name, None)

    @cached_property
    def observed(self) -> Observations:
        """One pass over the fitted samples. Its memory does not depend on their number."""
        histograms = {leaf: Histogram() for group in self.groups for leaf in group.leaves if not is_constant(leaf)}
        layers = [Layer(nodes) for nodes in self.weight_users]
        layer_of = {node: layer for layer in layers for node in layer.nodes}
        energies = dict.fromkeys(results_of(self.graph), torch.zeros(()))
        generator, total = torch.Generator().manual_seed(0), len(self.calibration.fitted)

        def observe(node: Node, batch: Tensor) -> None:
            if node in histograms:
                histograms[node].add(node, batch)
            if node in energies:
                energies[node] = energies[node] + batch.where(batch.abs() < HUGE / 10, 0).square().sum(0) / total
            for user in node.users:
                if user in layer_of:
                    layer_of[user].observe(user, batch, len(batch) / total, generator)

        for batch in self.calibration.batches(self.graph, self.calibration.fitted):
            evaluate(self.graph, batch, observe)
        weights = {node: error_weights(node, energy) for node, energy in energies.items()}
        self._ranges: dict[tuple[Group, bool], Range] = {}
        return Observations(histograms, layers, weights)

    @cached_property
    def sensitivity(self) -> Sensitivity:
        """On samples that were not fitted to, as far as they go, so that clipping and overfitting show."""
        narrow = {node: self.encoding(node, wide=False) for group in self.groups for node in group.sources}
        trials: dict[Node, tuple[Tensor, Tensor]] = {}
        for layer in self.observed.layers:
            weight, drift = layer.round(layer.trial_steps, self.compensates)
            trials |= dict.fromkeys(layer.nodes, (weight - layer.weight, drift))
        found, samples = Sensitivity(narrow, trials), self.calibration.probed(self.graph) if narrow else []
        batches = self.calibration.batches(self.graph, samples)
        probe(self.graph, batches, len(samples), narrow, found.record, self.observed.error_weights)
        return found

    def noise(self, groups: Iterable[Group]) -> float:
        """What storing these in 8 bits adds to the output."""
        return math.fsum(self.sensitivity.noise[node] for group in groups for node in group.sources)

    @property
    def activation_noise(self) -> float:
        return math.fsum(noises[group in self.wide] for group, noises in self._noises.items())

    @cached_property
    def _noises(self) -> dict[Group, tuple[float, float]]:
        """At 8 and at 16 bits."""
        return {g: (self.noise([g]), self.noise([g]) * (self._headroom(g) / 128) ** 2) for g in self.groups}

    def _headroom(self, group: Group) -> float:
        """Sixteen bits have range to spare, unless the tensor is very sensitive or feeds a table's 512 knots."""
        formulas = [formula for leaf in group.leaves for user in leaf.users if (formula := formula_of(user))]
        slack = math.sqrt(noise_of(50) / (self.noise([group]) + 1e-30))
        most = 3.0
        if formulas:  # between two knots, the error of a continuous function grows with the square of their distance
            most = min(max(1.5, 4 * math.sqrt(slack)), most) if all(map(is_continuous, formulas)) else 1.5
        return max(1, min(128 * slack, most))

    def range(self, group: Group, wide: bool) -> Range:
        histograms, clips = self.observed.histograms, self.clips and not wide
        if (group, clips) not in self._ranges:
            self._ranges[group, clips] = (clipped_range if clips else observed_range)(group, histograms)
        return self._ranges[group, clips]

    def encoding(self, node: Node, wide: bool | None = None) -> Encoding:
        group = self.group_of[node]
        wide = group in self.wide if wide is None else wide
        encoding = encoding_for(self.range(group, wide), wide, self._headroom(group) if wide else 1)
        return replace(encoding, scale=torch.tensor(encoding.step * group.gains.get(node, 1.0)).item())

    def _exact_squares(self, node: Any, found: dict[Node, Encoding]) -> Encoding | None:
        """32 bits for squares on their way into a sum, if one loud row would round a quiet row's to nothing."""
        total = sole_user(node)
        if not is_square(node) or total not in self.observed.histograms or not _sums_channels(total):
            return None
        count, x = shape_of(node)[-1], found[node.args[0]]
        if found[node].step < min(self.observed.histograms[total].lows) / count / 8 or count > 4096:
            return None
        # The sum of the largest squares must still fit.
        return Encoding(torch.int32, torch.tensor(x.step**2 * (4 * count if x.dtype is torch.int16 else 1)).item())

    def encodings(self) -> dict[Node, Encoding]:
        """Of every float tensor but weights, biases and scalars."""
        found = {node: self.encoding(node) for node in self.group_of}
        found |= {node: exact for node in found if (exact := self._exact_squares(node, found))}
        for node in self.graph.nodes:
            if is_constant(node) and is_float(node) and node not in found and scalar_of(node) is None:
                users = [user for user in node.users if user.target not in WEIGHTED]
                partners = [self.group_of.get(x) for user in users for x in user.all_input_nodes]
                if users:
                    data = node.meta["val"].where(node.meta["val"].abs() < HUGE / 10, 0)
                    found[node] = encoding_for(
                        (data.min().item(), data.max().item()), bool(self.wide & set(partners)), 1
                    )
        return found


def _sums_channels(node: Any) -> bool:
    return node.target is aten.sum.dim_IntList and list(node.args[1]) == [len(shape_of(node)) - 1]


def _is_inside_a_norm(group: Group) -> bool:
    """Squares that go into a sum, and sums that go into a function such as 1 / x, span too much for 8 bits."""
    users = [user for leaf in group.leaves for user in leaf.users]
    sources = {node.target for node in group.sources}
    if sources == {aten.sum.dim_IntList} and not group.is_output:
        return all(map(formula_of, users))
    return (
        all(map(is_square, group.sources))
        and bool(sources)
        and all(user.target is aten.sum.dim_IntList for user in users)
    )
