"""Finds the inputs and outputs whose features one scale cannot serve, and gives each feature its own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.driver import erase_unused
from armc.graph.evaluation import evaluate
from armc.graph.network import Network, Port
from armc.graph.primitives import shrunk
from armc.graph.symbol import copy_graph, inputs_of, is_constant, is_float, node_of, origin_of, outputs_of, shape_of
from armc.measure.calibration import Calibration
from armc.measure.parts import Kind, labels_of
from armc.registry import adapts
from armc.transforms.features.folding import Affine, ill_conditioning, is_absorbed, normalized, substitute

_MAX_FEATURES = 1024  # each takes a scale and a zero point in the firmware
_LEAST_SAMPLES = 8
_FIRST_LOOK = 12  # samples, which tell whether an output deserves a pass over all
# Firmware has to apply these scales, so they must gain a lot: 3 bits at an input, where the gain is weighed by what
# each feature does to the outputs; 4 bits for a tenth of an output's features; or 8 bits for one of them.
_INPUT_GAIN = 8
_OUTPUT_GAIN = 16
_LONE_OUTPUT_GAIN = 256


@dataclass(frozen=True)
class _Moments:
    """Of each element of a tensor, over the samples."""

    low: Tensor
    high: Tensor
    mean: Tensor
    square: Tensor
    is_whole: Tensor

    @classmethod
    def of(cls, batch: Tensor) -> _Moments:
        x = batch.double()
        return cls(x.amin(0), x.amax(0), x.mean(0), x.square().mean(0), (x == x.round()).all(0))

    def joined(self, other: _Moments, share: float) -> _Moments:
        means = self.mean.lerp(other.mean, share), self.square.lerp(other.square, share)
        return _Moments(
            self.low.minimum(other.low), self.high.maximum(other.high), *means, self.is_whole & other.is_whole
        )

    @property
    def shared_reach(self) -> float:
        """Half the range of one scale for all, which has to hold zero."""
        return (max(self.high.max().item(), 0) - min(self.low.min().item(), 0)) / 2

    def by_feature(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The centre of each element's feature, and how far the feature reaches from it."""
        index = features.expand(self.low.shape).flatten()

        def reduced(values: Tensor, how: str) -> Tensor:
            empty = values.new_zeros(int(index.max()) + 1)
            return empty.scatter_reduce(0, index, values.flatten(), how, include_self=False)[features]

        low, high = reduced(self.low, "amin"), reduced(self.high, "amax")
        deviation = (reduced(self.square, "mean") - reduced(self.mean, "mean").square()).clamp(min=0).sqrt()
        # A few samples rarely show three deviations, and later ones will.
        return (low + high) / 2, ((high - low) / 2).maximum(3 * deviation).where(high > low, 0)


@adapts(needs=("real data", "free weights"))
def scale_features(network: Network, calibration: Calibration) -> tuple[Network, list[Node]]:
    """an input or output whose features differ in scale or offset -> a scale and zero point for each feature"""
    if len(calibration.fitted) < _LEAST_SAMPLES:
        return network, []
    graph, changed = copy_graph(network.graph), []
    inputs, outputs = list(network.inputs), list(network.outputs)
    for place, affine in _output_affines(network, calibration):
        results = outputs_of(graph)
        changed.append(results[place])
        results[place] = _appended(graph, results[place], affine)
        graph.output_node().args = (results,)
        erase_unused([changed[-1]])
        outputs[place] = Port(outputs[place].name, *affine)
    for place, affine in _input_affines(network, calibration):
        changed.append(inputs_of(graph)[place])
        substitute(changed[-1], affine)
        inputs[place] = Port(inputs[place].name, *affine)
    return replace(network, graph=graph, inputs=inputs, outputs=outputs), changed


def _appended(graph: Graph, node: Node, affine: Affine) -> Node:
    with graph.inserting_before(graph.output_node()), torch.inference_mode():
        result = node_of(graph, normalized(node, affine))
    for new in graph.nodes:
        new.meta.setdefault("origin", origin_of(node))
    return result


def _moments(batches: Iterator[Sequence[Tensor]]) -> list[_Moments]:
    total: list[_Moments] = []
    count = 0
    for batch in batches:
        count += len(batch[0])
        found = list(map(_Moments.of, batch))
        total = (
            [old.joined(new, len(batch[0]) / count) for old, new in zip(total, found, strict=True)] if total else found
        )
    return total


def _affine(centre: Tensor, reach: Tensor) -> Affine:
    """A zero point is whole, so a small offset would be rounded coarsely. Such a feature goes without."""
    is_far = centre.abs() >= reach
    return Affine(shrunk(reach.where(is_far, reach + centre.abs())), shrunk(centre.where(is_far, 0)))


def _along_each_axis(shape: Sequence[int]) -> Iterator[Tensor]:
    """Ways to number a tensor's features: all as one, along each axis, and each element on its own."""
    yield torch.zeros([1] * len(shape), dtype=torch.long)
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    for axis in (axis for axis in axes if shape[axis] <= _MAX_FEATURES):
        yield torch.arange(shape[axis]).reshape([-1 if each == axis else 1 for each in range(len(shape))])


def _input_affines(network: Network, calibration: Calibration) -> Iterator[tuple[int, Affine]]:
    nodes, fed_back = inputs_of(network.graph), {state.input for state in network.states}
    places = [
        place
        for place, node in enumerate(nodes[: len(network.inputs)])
        if is_float(node) and node.users and shape_of(node) and place not in fed_back
        if "fixed_encoding" not in node.meta and network.inputs[place].gain is None
    ]
    if not places:
        return
    batches = ([batch[place] for place in places] for batch in calibration.batches(network.graph, calibration.fitted))
    for place, moments in zip(places, _moments(batches), strict=True):
        ranges = [moments.by_feature(features) for features in _along_each_axis(shape_of(nodes[place]))]
        ranges = [(c, r) for c, r in ranges if r.any() and moments.shared_reach > _INPUT_GAIN * r[r > 0].min()]
        if not ranges or not math.isfinite(moments.shared_reach):
            continue
        effects = _effects(network, calibration, place)
        choices = [_input_choice(centre, reach, effects, moments.shared_reach) for centre, reach in ranges]
        for gain, affine in sorted(choices, key=lambda choice: -choice[0]):
            if gain >= _INPUT_GAIN and is_absorbed(nodes[place], affine, ill_conditioning(affine) / _INPUT_GAIN):
                yield place, affine
                break


def _input_choice(centre: Tensor, reach: Tensor, effects: Tensor, shared_reach: float) -> tuple[float, Affine]:
    """By how much the rounding noise at the outputs shrinks, and the scales.

    A feature with little effect gets more range than the samples show, as far as that costs nothing.
    """
    others = [axis for axis, length in enumerate(reach.shape) if length == 1]
    effect = (effects.square().sum(others, True) if others else effects.square()).sqrt()
    if not (effect * reach).any():  # the outputs are decisions
        effect = reach.where(reach > 0, reach.max()).reciprocal()
    free_reach = (effect * reach).square().mean().sqrt() / 2 / effect
    reach = reach.maximum(free_reach.clamp(max=shared_reach))
    affine = _affine(centre, reach)
    return (shared_reach * effect.norm() / (effect * affine.gain).norm()).item(), affine


def _effects(network: Network, calibration: Calibration, place: int) -> Tensor:
    """How much each element of an input moves the outputs, each in units of its own spread."""
    batch = next(calibration.batches(network.graph, calibration.spread(32)))
    x = batch[place] = batch[place].clone().requires_grad_()
    generator = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        outputs = [y for y in evaluate(network.graph, batch) if y.requires_grad]
        probes = [y * torch.randn(y.shape, generator=generator) / (_spread(y.detach()) + 1e-30) for y in outputs]
        if not probes:
            return torch.zeros(x.shape[1:], dtype=torch.float64)
        (gradient,) = torch.autograd.grad(sum(probe.sum() for probe in probes), x, materialize_grads=True)  # type: ignore[arg-type]
    return gradient.double().nan_to_num(0, 0, 0).square().mean(0).sqrt()


def _spread(batch: Tensor) -> Tensor:
    return batch.std(0, correction=0).clamp(min=1e-6 * batch.abs().max().item())


def _output_affines(network: Network, calibration: Calibration) -> Iterator[tuple[int, Affine]]:
    nodes, fed_back = outputs_of(network.graph), {state.output for state in network.states}
    places = [
        place
        for place, node in enumerate(nodes[: len(network.outputs)])
        if is_float(node) and not is_constant(node) and shape_of(node) and place not in fed_back
    ]
    found: dict[int, Affine] = {}
    for indices in dict.fromkeys(map(tuple, (calibration.spread(_FIRST_LOOK), calibration.fitted))):
        if not places:
            return
        results = (evaluate(network.graph, batch) for batch in calibration.batches(network.graph, indices))
        moments = _moments([outputs[place] for place in places] for outputs in results)
        choices = zip(
            places, map(_output_affine, (nodes[place] for place in places), moments, strict=True), strict=True
        )
        found = {place: affine for place, affine in choices if affine}
        places = list(found)
    yield from found.items()


def _output_affine(node: Node, moments: _Moments) -> Affine | None:
    """Whole numbers, such as a class index beside its score, have to come back exactly and so are left alone."""
    if not math.isfinite(moments.shared_reach) or (moments.is_whole & (moments.high > moments.low)).any():
        return None
    best, most, labels = None, 1.0, _range_labels(node)
    for positions in _along_each_axis(shape_of(node)):
        centre, reach = moments.by_feature(_merged(positions, labels))
        if not reach.any():
            continue
        affine = _affine(centre, reach.where(reach > 0, reach.max()))
        gains = (moments.shared_reach / affine.gain.expand(reach.shape))[reach > 0]
        worth = max(
            gains.quantile(0.9, interpolation="higher").item() / _OUTPUT_GAIN, gains.max().item() / _LONE_OUTPUT_GAIN
        )
        if worth > most:
            best, most = affine, 2 * worth  # a plainer choice stands unless the next is clearly better
    return best


def _range_labels(node: Node) -> Tensor:
    """Elements with one label have to share a range.

    The columns of a layer each vary about as the samples show. After a softmax, a sigmoid or a ReLU that is not so:
    a class that is silent on the samples may be loud later.
    """
    piece, channel, kind = labels_of(node)
    return piece * (channel.max() + 1) + channel.where(kind == Kind.PLAIN, 0)


def _merged(positions: Tensor, labels: Tensor) -> Tensor:
    """Positions whose elements have the same labels are one feature."""
    if positions.numel() == 1:
        return positions
    axis = positions.shape.index(positions.numel())
    rows = labels.movedim(axis, 0).reshape(positions.numel(), -1)
    return rows.unique(dim=0, return_inverse=True)[1].reshape(positions.shape)
