"""Post-training quantization: from a float graph and samples to an encoding for every tensor."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from armc.errors import InputError
from armc.graph.primitives import WEIGHTED
from armc.graph.symbol import aten, copy_graph, is_constant, is_float, origin_of
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware
from armc.quantize.choices import prune_weights
from armc.quantize.plan import Plan, Wishes
from armc.quantize.ranges import encoding_for
from armc.quantize.weights import Allocation, Rounded, measured_noise
from armc.registry import Pass, Tally

_CORRECTIONS = 3


@dataclass
class Quantized:
    """Each tensor's node has `meta["encoding"]`, and each weight's `meta["steps"]`."""

    graph: Graph
    wide_tensors: list[str]
    coarseness: float | None
    weight_bits: float | None
    noise_shares: dict[str, float]  # by layer


@torch.no_grad()
def quantize(
    graph: Graph, calibration: Calibration, hardware: Hardware, wishes: Wishes, passes: Sequence[Pass], tally: Tally
) -> Quantized:
    graph = copy_graph(graph)
    for rule in (rule for rule in passes if rule.kind == "transform"):
        for node in rule.function(graph, calibration, hardware, **rule.options):
            tally.record(rule, origin_of(node))
    plan = Plan(graph, calibration, hardware, wishes)
    for rule in (rule for rule in passes if rule.kind != "transform"):
        for node in rule.function(plan, **rule.options):
            tally.record(rule, origin_of(node))
    if unknown := set(wishes.wide_tensors or ()) - {group.name for group in plan.groups}:
        raise InputError(f"the profile widens {min(unknown)}, which this model lacks; remove its wide_tensors")
    coarseness, rounded = _round_weights(plan)
    for rule in (rule for rule in passes if rule.name == prune_weights.name):
        for node in rounded.pruned:
            tally.record(rule, origin_of(node))
    for node, encoding in plan.encodings().items():
        node.meta["encoding"] = encoding
    for node, histogram in plan.observed.histograms.items():
        node.meta["range"] = min(histogram.lows), max(histogram.highs)
    for node, data in rounded.constants.items():
        node.meta |= {"val": data} | ({"steps": rounded.steps[node]} if node in rounded.steps else {})
    wide = [group.name for group in plan.groups if group in plan.wide]
    return Quantized(plan.graph, wide, coarseness, rounded.bits, _shares(plan, rounded.noise))


def _round_weights(plan: Plan) -> tuple[float | None, Rounded]:
    allocation = Allocation(plan)
    if plan.wishes.coarseness or not plan.coarsens or not allocation.layers:
        return plan.wishes.coarseness, allocation.round(plan.wishes.coarseness)
    spare, finest = plan.allowed_noise - plan.activation_noise, allocation.finest_noise()
    coarseness = allocation.coarseness_for(spare)
    rounded = allocation.round(coarseness)
    # The prediction is first-order and comes from the fitted samples, so others have the last word.
    for _ in range(_CORRECTIONS if plan.calibration.held_out else 0):
        if (predicted := sum(rounded.noise.values())) <= 1.2 * finest:
            break
        excess = measured_noise(plan, rounded.constants, plan.calibration.held_out) / predicted
        if excess * (predicted - finest) <= 1.15 * (spare - finest):
            break
        coarseness = allocation.coarseness_for(finest + (spare - finest) / excess)
        rounded = allocation.round(coarseness)
    return coarseness, rounded


def _shares(plan: Plan, weight_noise: dict[Node, float]) -> dict[str, float]:
    noise: dict[str, float] = defaultdict(float)
    for node, group in plan.group_of.items():
        noise[origin_of(node).layer] += weight_noise.get(node, 0) + plan.sensitivity.noise[node] * (
            group not in plan.wide
        )
    return {layer: part / (sum(noise.values()) or 1) for layer, part in noise.items()}


def assume_encodings(graph: Graph, wide: bool) -> Graph:
    """The graph with arbitrary scales, which is enough to find out whether a target can run it."""
    graph = copy_graph(graph)
    narrow = {x for node in graph.nodes if node.target is aten.bmm.default for x in node.all_input_nodes}
    for node in filter(is_float, graph.nodes):
        if not is_constant(node) or not any(user.target in WEIGHTED for user in node.users):
            node.meta["encoding"] = encoding_for((-8, 8), wide and node not in narrow)
        elif node.meta["val"].dim() > 1:
            node.meta["steps"] = node.meta["val"].flatten(1).abs().amax(1).clamp(min=0.1) / 127
    return graph
