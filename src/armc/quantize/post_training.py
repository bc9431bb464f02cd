"""Post-training quantization: from a float graph and samples to an encoding for every tensor."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from armc.graph.primitives import WEIGHTED
from armc.graph.symbol import aten, copy_graph, is_constant, is_float, origin_of
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware
from armc.quantize.choices import Choices, choose
from armc.quantize.policy import Policy, clip_ranges, coarsen_weights, compensate_rounding, prune_weights, widen_tensors
from armc.quantize.ranges import encoding_for
from armc.quantize.statistics import Statistics, gather
from armc.registry import Pass, Tally


@dataclass
class Quantized:
    """Each tensor's node has `meta["encoding"]`, and each weight's `meta["steps"]`."""

    graph: Graph
    wide_tensors: list[str]
    coarseness: float | None
    weight_bits: float | None
    noise_shares: dict[str, float]  # by layer
    noise: float = 0.0  # as predicted


@torch.no_grad()
def quantize(
    graph: Graph, calibration: Calibration, hardware: Hardware, policy: Policy, passes: Sequence[Pass], tally: Tally
) -> Quantized:
    graph = copy_graph(graph)
    for rule in passes:
        policy = rule.function(policy, **rule.options)
    statistics = gather(graph, calibration, policy)
    choices = choose(statistics, policy, hardware)
    affected = _affected(statistics, choices)
    for rule in passes:
        for node in affected.get(rule.name, ()):
            tally.record(rule, origin_of(node))
    _annotate(statistics, choices)
    wide = [group.name for group in statistics.groups if group in choices.wide]
    return Quantized(graph, wide, choices.coarseness, choices.weights.bits, _shares(statistics, choices), choices.noise)


def _annotate(statistics: Statistics, choices: Choices) -> None:
    for node, encoding in choices.encodings.items():
        node.meta["encoding"] = encoding
    for node, histogram in statistics.histograms.items():
        node.meta["range"] = min(histogram.lows), max(histogram.highs)
    for node, data in choices.weights.constants.items():
        node.meta["val"] = data
    for node, steps in choices.weights.steps.items():
        node.meta["steps"] = steps


def _affected(statistics: Statistics, choices: Choices) -> dict[str, list[Node]]:
    """By the name of a policy."""
    layers = [node for node in statistics.graph.nodes if node.target in WEIGHTED]
    return {
        clip_ranges.name: [group.members[0] for group in statistics.groups if group not in choices.wide],
        compensate_rounding.name: layers,
        widen_tensors.name: [group.members[0] for group in statistics.groups if group in choices.widened],
        coarsen_weights.name: layers,
        prune_weights.name: choices.weights.pruned,
    }


def _shares(statistics: Statistics, choices: Choices) -> dict[str, float]:
    noise: dict[str, float] = defaultdict(float)
    for node, part in choices.weights.noise.items():
        noise[origin_of(node).layer] += part
    for group in (group for group in statistics.groups if group not in choices.wide):
        for node in group.sources:
            noise[origin_of(node).layer] += statistics.sensitivity.noises[node].min().item()
    return {layer: part / (sum(noise.values()) or 1) for layer, part in noise.items()}


def assume_encodings(graph: Graph, wide: bool) -> Graph:
    """The graph with arbitrary scales, which is enough to find out whether a target can run it."""
    graph = copy_graph(graph)
    narrow = {x for node in graph.nodes if node.target is aten.bmm.default for x in node.all_input_nodes}
    for node in filter(is_float, graph.nodes):
        if not is_constant(node) or not any(user.target in WEIGHTED for user in node.users):
            node.meta["encoding"] = node.meta.get("fixed_encoding") or encoding_for(
                (-8, 8), (wide or "wide" in node.meta) and node not in narrow
            )
        elif node.meta["val"].dim() > 1:
            node.meta["steps"] = node.meta["val"].flatten(1).abs().amax(1).clamp(min=0.1) / 127
    return graph
