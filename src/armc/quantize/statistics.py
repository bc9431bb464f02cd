"""The measurements that the choices of post-training quantization rest on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import weight_users
from armc.graph.primitives import WEIGHTED
from armc.graph.symbol import is_constant, is_float, scalar_of
from armc.measure.calibration import Calibration
from armc.measure.objective import Objective, Results, objective_from, run
from armc.measure.sensitivity import Sensitivity
from armc.measure.threads import in_order
from armc.quantize.groups import Group, find_groups
from armc.quantize.histograms import Histogram, is_near
from armc.quantize.policy import Policy
from armc.quantize.ranges import clipped_range, constant_encoding, group_encoding, observed_range
from armc.quantize.rounding import Layer
from armc.quantize.saturation import mark_far_values, pushed, pushed_constants, reserve_codes
from armc.tosa.ir import Encoding

_MUCH = 1.1
_CLEARLY_LESS = 0.6


@dataclass(frozen=True)
class Statistics:
    graph: Graph
    calibration: Calibration
    group_of: dict[Node, Group]
    histograms: dict[Node, Histogram]
    layers: list[Layer]
    objective: Objective
    narrow: dict[Group, Encoding]  # each group's best 8 bits
    narrow_noise: dict[Group, float]  # what they add to the outputs
    sensitivity: Sensitivity

    @property
    def groups(self) -> list[Group]:
        return list(self.narrow)


def gather(graph: Graph, calibration: Calibration, policy: Policy) -> Statistics:
    users = weight_users(graph)
    group_of = find_groups(graph, calibration.pairs, users)
    groups = list(dict.fromkeys(group_of.values()))
    seen = _Observations(graph, calibration, groups, users)
    samples = [*calibration.ordinary, *calibration.unusual]
    if policy.clips and mark_far_values(graph, calibration, samples, groups, seen.histograms):
        seen = _Observations(graph, calibration, groups, users)
        for group in groups:
            reserve_codes(group, seen.histograms)
    for group in groups:
        group.gives_whole_numbers = not seen.whole.isdisjoint(group.sources)
    candidates = {group: _narrow_encodings(group, seen.histograms, policy.clips) for group in groups}
    roundings = {
        node: [partial(_rounding_errors, node, group.member_encoding(node, each)) for each in candidates[group]]
        for group in groups
        for node in group.sources
    }
    constant_trials = {node: errors for node in roundings if (errors := _constant_errors(node, group_of))}
    sensitivity = Sensitivity(roundings, constant_trials | _weight_trials(seen.layers, policy.compensates))
    sensitivity.measure(graph, calibration, seen.objective)
    narrow, noise = {}, {}
    for group in groups:
        noises = sum((sensitivity.noises[node] for node in group.sources), torch.zeros(len(candidates[group])))
        # Clipping does harm where the largest values matter most, as ahead of a maximum.
        best = -1 if noises[-1] < _CLEARLY_LESS * noises[0] else 0
        narrow[group], noise[group] = candidates[group][best], noises[best].item()
    for node in constant_trials:  # a constant has the width of the tensor that it meets
        noise[group_of[next((x for x in node.all_input_nodes if x in group_of), node)]] += sensitivity.trial_noise[node]
    return Statistics(
        graph, calibration, group_of, seen.histograms, seen.layers, seen.objective, narrow, noise, sensitivity
    )


def _narrow_encodings(group: Group, histograms: dict[Node, Histogram], clips: bool) -> list[Encoding]:
    """The one with the least error in the tensor itself, and, if that cuts off much, one that holds the extremes."""
    if group.pinned:
        return [group.pinned]
    low, high = observed_range(group, histograms)
    ranges = [clipped_range(group, histograms) if clips else (low, high)]
    whole = min(low, ranges[0][0]), max(high, ranges[0][1])
    if whole[1] - whole[0] > _MUCH * (ranges[0][1] - ranges[0][0]):
        ranges.append(whole)
    return [group_encoding(group, bounds, wide=False) for bounds in ranges]


def _rounding_errors(node: Node, encoding: Encoding, x: Tensor) -> Tensor:
    errors = encoding.rounded(x).sub_(x)
    return errors.where(is_near(node, x), 0) if "near" in node.meta else errors


def has_own_encoding(node: Node, group_of: dict[Node, Group]) -> bool:
    """Whether `node` is a constant that is no weight, bias or scalar, and shares no scale."""
    is_tensor = is_constant(node) and is_float(node) and scalar_of(node) is None
    return is_tensor and node not in group_of and any(user.target not in WEIGHTED for user in node.users)


def _constant_errors(node: Node, group_of: dict[Node, Group]) -> dict[Node, Tensor]:
    constants = [x for x in node.all_input_nodes if has_own_encoding(x, group_of) and "fixed_encoding" not in x.meta]
    return {x: _rounding_errors(x, constant_encoding(x, False), x.meta["val"]) for x in constants}


def _weight_trials(layers: Sequence[Layer], compensates: bool) -> dict[Node, dict[Node, Tensor]]:
    trials: dict[Node, dict[Node, Tensor]] = {}
    rounded = in_order(lambda layer: layer.round(layer.trial_steps, compensates), layers)
    for layer, (weight, drift) in zip(layers, rounded, strict=True):
        errors = weight - layer.weight
        trials |= {node: {node.args[1]: errors, node.args[2]: drift} for node in layer.nodes}
    return trials


class _Observations:
    """One pass over the fitted samples. Its memory does not depend on their number."""

    def __init__(
        self, graph: Graph, calibration: Calibration, groups: Sequence[Group], users: Iterable[list[Node]]
    ) -> None:
        self.graph, self.calibration = graph, calibration
        self.leaves = {leaf for group in groups for leaf in group.leaves if not is_constant(leaf)}
        self.layers = [Layer(nodes) for nodes in users]
        self.layer_of = {node: layer for layer in self.layers for node in layer.nodes}
        self.histograms: dict[Node, Histogram] = {}
        self._whole_so_far = {
            node for group in groups if group.is_output for node in group.sources if node not in group.gains
        }
        self._nonzero: set[Node] = set()
        self.objective = objective_from(graph, calibration, self._results())

    @property
    def whole(self) -> set[Node]:
        """The sources of outputs that gave only whole numbers."""
        return self._whole_so_far & self._nonzero

    def _results(self) -> Iterator[Results]:
        for samples, is_unusual in ((self.calibration.ordinary, False), (self.calibration.unusual, True)):
            batches = enumerate(self.calibration.batches(self.graph, samples))
            for histograms, inputs, results in in_order(self._observe, batches):
                for node, histogram in histograms.items():
                    if self.histograms.setdefault(node, histogram) is not histogram:
                        self.histograms[node].merge(histogram, is_unusual)
                list(in_order(lambda pair: pair[0].add(torch.cat(pair[1], 2)), inputs.items()))
                yield results

    def _observe(
        self, numbered: tuple[int, list[Tensor]]
    ) -> tuple[dict[Node, Histogram], dict[Layer, list[Tensor]], Results]:
        histograms, inputs = {}, defaultdict(list)
        generator = torch.Generator().manual_seed(numbered[0])

        def observe(node: Node, batch: Tensor) -> Tensor:
            if (replacement := pushed(node, batch)) is not None:
                batch = replacement
            if node in self._whole_so_far and batch.frac().any():
                self._whole_so_far.discard(node)
            elif node in self._whole_so_far and batch.any():
                self._nonzero.add(node)
            if node in self.leaves:
                histograms[node] = Histogram.of(node, batch)
            for user in (user for user in node.users if user in self.layer_of):
                layer, share = self.layer_of[user], len(batch) / len(self.calibration.fitted)
                inputs[layer].append(layer.sample(user, batch, share, generator))
            return batch

        results = run(self.graph, numbered[1], observe, pushed_constants(self.graph))
        return histograms, inputs, results
