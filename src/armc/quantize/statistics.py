"""The measurements that the choices of post-training quantization rest on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import weight_users
from armc.graph.evaluation import evaluate
from armc.graph.primitives import HUGE
from armc.graph.symbol import is_constant
from armc.measure.calibration import Calibration
from armc.measure.sensitivity import Sensitivity, error_weights, probe, results_of
from armc.quantize.groups import Group, find_groups
from armc.quantize.policy import Policy
from armc.quantize.ranges import Histogram, clipped_range, encoding_for, observed_range
from armc.quantize.rounding import Layer
from armc.tosa.ir import Encoding


@dataclass(frozen=True)
class Statistics:
    graph: Graph
    calibration: Calibration
    group_of: dict[Node, Group]
    histograms: dict[Node, Histogram]
    layers: list[Layer]
    error_weights: dict[Node, Tensor]
    narrow: dict[Group, Encoding]  # each group's best 8 bits
    sensitivity: Sensitivity

    @property
    def groups(self) -> list[Group]:
        return list(self.narrow)

    def noise(self, groups: Iterable[Group]) -> float:
        """What storing these in 8 bits adds to the output."""
        return math.fsum(self.sensitivity.noise[node] for group in groups for node in group.sources)


def gather(graph: Graph, calibration: Calibration, policy: Policy) -> Statistics:
    users = weight_users(graph)
    group_of = find_groups(graph, calibration.pairs, users)
    groups = list(dict.fromkeys(group_of.values()))
    layers = [Layer(nodes) for nodes in users]
    histograms, weights = _observe(graph, calibration, groups, layers)
    best_range = clipped_range if policy.clips else observed_range
    narrow = {group: group.pinned or encoding_for(best_range(group, histograms), wide=False) for group in groups}
    trials: dict[Node, tuple[Tensor, Tensor]] = {}
    for layer in layers:
        weight, drift = layer.round(layer.trial_steps, policy.compensates)
        trials |= dict.fromkeys(layer.nodes, (weight - layer.weight, drift))
    rounded = {node: group.member_encoding(node, narrow[group]) for group in groups for node in group.sources}
    sensitivity = Sensitivity(rounded, trials)
    # On samples that were not fitted to, as far as they go, so that clipping and overfitting show.
    samples = calibration.probed(graph) if rounded else []
    probe(graph, calibration.batches(graph, samples), len(samples), rounded, sensitivity.record, weights)
    return Statistics(graph, calibration, group_of, histograms, layers, weights, narrow, sensitivity)


def _observe(
    graph: Graph, calibration: Calibration, groups: Sequence[Group], layers: Sequence[Layer]
) -> tuple[dict[Node, Histogram], dict[Node, Tensor]]:
    """One pass over the fitted samples. Its memory does not depend on their number."""
    histograms = {leaf: Histogram() for group in groups for leaf in group.leaves if not is_constant(leaf)}
    layer_of = {node: layer for layer in layers for node in layer.nodes}
    energies = dict.fromkeys(results_of(graph), torch.zeros(()))
    generator, total = torch.Generator().manual_seed(0), len(calibration.fitted)

    def observe(node: Node, batch: Tensor) -> None:
        if node in histograms:
            histograms[node].add(node, batch)
        if node in energies:
            energies[node] = energies[node] + batch.where(batch.abs() < HUGE / 10, 0).square().sum(0) / total
        for user in node.users:
            if user in layer_of:
                layer_of[user].observe(user, batch, len(batch) / total, generator)

    for batch in calibration.batches(graph, calibration.fitted):
        evaluate(graph, batch, observe)
    return histograms, {node: error_weights(node, energy) for node, energy in energies.items()}
