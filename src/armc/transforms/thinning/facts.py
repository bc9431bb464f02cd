"""What the weights prove about each channel: its bounds, whether it depends on the inputs, and its equals."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.evaluation import evaluate
from armc.graph.formulas import formula_of, is_homogeneous, lookup
from armc.graph.primitives import EXTREMES, HUGE, MOVEMENT, RESAMPLING, WEIGHTED, channel_axis
from armc.graph.symbol import aten, is_constant, is_float, shape_of
from armc.measure.calibration import Calibration
from armc.transforms.thinning.groups import ChannelGroups, Track, channel_constants

# An integer tensor saturates at about its peak on the samples. The bounds allow this many times as much.
_MARGIN = 16
_ROUNDING = torch.finfo(torch.float32).eps / 2
_NARROW = 1e-6  # an interval over which any activation is as good as straight


@dataclass(frozen=True)
class Facts:
    """One entry for each channel."""

    low: Tensor
    high: Tensor
    varies: Tensor  # with the model's inputs; one that does not may still differ from place to place
    labels: Tensor  # the same for channels that are equal


class Proofs:
    """The samples give only the size of each tensor, and of each channel's float rounding."""

    def __init__(self, graph: Graph, groups: ChannelGroups, calibration: Calibration, samples: Sequence[int]) -> None:
        self.facts: dict[Node, Facts] = {}
        self.matters: dict[Node, Tensor] = {}  # for a layer, the pairs of output and input channel above rounding
        self._groups = groups
        self._peaks = _peaks(graph, groups, calibration, samples)
        for node, track in groups.tracks.items():
            found = self._derived(node, track)
            limit = self._limit(node)
            low = found.low.nan_to_num(-limit).clamp(-limit, limit)
            high = found.high.nan_to_num(limit).clamp(-limit, limit)
            self.facts[node] = Facts(low, high, found.varies & (low != high), found.labels)
        for layer in groups.readers:
            if layer not in groups.tracks:
                self._weighted(layer)

    def _limit(self, node: Node) -> float:
        return min(_MARGIN * self._peaks[node].max().item(), HUGE) or HUGE

    def _of(self, x: Node, axis: int) -> Facts:
        if self._groups.is_along(x, axis):
            return self.facts[x]
        length = shape_of(x)[axis] if shape_of(x) else 1
        if is_constant(x):
            low, high = _by_channel(x.meta["val"], axis).double().aminmax(dim=1)
        else:
            high = torch.full([length], self._limit(x) if is_float(x) else HUGE, dtype=torch.float64)
            low = -high
        return Facts(low, high, torch.full([length], not is_constant(x)), torch.arange(length))

    def _derived(self, node: Any, track: Track) -> Facts:
        if track.places is not None:
            axes = [self._groups.tracks[x].axis if x in self._groups.tracks else track.axis for x in track.operands]
            return _moved(list(map(self._of, track.operands, axes, strict=True)), track.places)
        descriptions = [self.facts[x].labels.tolist() for x in track.operands]
        for constant, axis in channel_constants(node, track.axis):
            descriptions.append([row.tobytes() for row in _by_channel(constant.meta["val"], axis).numpy()])
        labels = _numbered(zip(*descriptions, strict=True))
        if node.target in WEIGHTED:
            return Facts(*self._weighted(node), labels)
        if node.target is aten.index_select.default:
            source = self.facts[node.args[0]]
            return Facts(source.low, source.high, source.varies | (not is_constant(node.args[2])), labels)
        operands = {x: self._of(x, track.axis) for x in node.all_input_nodes}
        varies = torch.stack(torch.broadcast_tensors(*(x.varies for x in operands.values()))).any(0)
        bounds = _extremes(node, operands) or [torch.full([len(labels)], bound) for bound in (-HUGE, HUGE)]
        low, high = torch.stack(torch.broadcast_tensors(*bounds)).double().aminmax(dim=0)
        return Facts(low, high, varies, labels)

    def _weighted(self, layer: Any) -> tuple[Tensor, Tensor, Tensor]:
        x = self._of(layer.args[0], channel_axis(layer))
        weight, bias = (constant.meta["val"] for constant in layer.args[1:3])
        low, high, varies = x.low, x.high, x.varies
        if is_padded(layer):
            low, high = low.clamp(max=0), high.clamp(min=0)
        if weight.shape[1] != len(low):  # depthwise
            low, high, varies = low[:, None], high[:, None], varies[:, None]
        taps = weight.reshape(*weight.shape[:2], -1)
        positive, negative = taps.clamp(min=0).sum(2).double(), taps.clamp(max=0).sum(2).double()
        matters = (positive - negative) * high.maximum(-low) > _ROUNDING * self._peaks[layer][:, None]
        self.matters[layer] = matters
        positive, negative = positive * matters, negative * matters
        least, most = positive * low + negative * high, positive * high + negative * low
        return least.sum(1) + bias, most.sum(1) + bias, (matters & varies).any(1)


def is_padded(layer: Any) -> bool:
    return layer.target is aten.conv2d.default and any(layer.args[4])


def _by_channel(x: Tensor, axis: int) -> Tensor:
    return x.movedim(axis, 0).reshape(x.shape[axis], -1) if x.dim() else x.reshape(1, 1)


def _peaks(graph: Graph, groups: ChannelGroups, calibration: Calibration, samples: Sequence[int]) -> dict[Node, Tensor]:
    """The largest size on the samples: of each channel for a layer, else of the whole tensor."""
    followed = [*groups.tracks, *groups.readers]
    wanted = {*followed, *(x for node in followed for x in node.all_input_nodes)}
    peaks: dict[Node, Tensor] = {}

    def observe(node: Node, batch: Tensor) -> None:
        if node in wanted and is_float(node):
            channels = channel_axis(node) + 1 if node.target in WEIGHTED else None
            others = [dim for dim in range(batch.dim()) if dim != channels]
            peak = batch.amax(others).maximum(-batch.amin(others)).double()
            # A NaN or infinity says nothing of a channel's rounding, and sets a tensor no bound.
            peak = peak.nan_to_num(HUGE, HUGE) if channels is None else peak.nan_to_num(0, 0)
            peaks[node] = peak.maximum(peaks.get(node, peak))

    for batch in calibration.batches(graph, samples):
        evaluate(graph, batch, observe)
    return peaks


def _numbered(descriptions: Iterable[Hashable]) -> Tensor:
    """For each, the index of the first that equals it."""
    firsts: dict[Hashable, int] = {}
    return torch.tensor([firsts.setdefault(each, index) for index, each in enumerate(descriptions)])


def _moved(pieces: list[Facts], places: Tensor) -> Facts:
    low, high, varies = (torch.cat([getattr(x, name) for x in pieces])[places] for name in ("low", "high", "varies"))
    labels = [(index, label) for index, piece in enumerate(pieces) for label in piece.labels.tolist()]
    # A flattened channel has many places, and each equals only the corresponding place of an equal channel.
    turns = {place: itertools.count() for place in places.tolist()}
    return Facts(low, high, varies, _numbered((labels[place], next(turns[place])) for place in places.tolist()))


def _extremes(node: Any, operands: dict[Node, Facts]) -> list[Tensor]:
    """Values between which each channel of the result stays. There are none where nothing is known."""
    op, ends = node.target, {x: (facts.low, facts.high) for x, facts in operands.items()}
    if formula := formula_of(node):
        low, high = ends[node.args[0]]
        is_known = (high - low < _NARROW) | is_homogeneous(formula)
        points = ((low, -HUGE), (torch.zeros_like(low).clamp(low, high), 0), (high, HUGE))
        return [lookup(point, formula).where(is_known, otherwise) for point, otherwise in points]
    if op is aten.clamp.default:
        return [op(end, *node.args[1:]) for end in ends[node.args[0]]]
    if op in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, *EXTREMES):
        return [op(*corner) for corner in itertools.product(*(ends[x] for x in node.args))]
    if op is aten.sum.dim_IntList:
        return [end * math.prod(shape_of(node.args[0])[dim] for dim in node.args[1]) for end in ends[node.args[0]]]
    if op is aten.constant_pad_nd.default:
        return [*ends[node.args[0]], torch.tensor(float(node.args[2]), dtype=torch.float64)]
    if op in (*MOVEMENT, *RESAMPLING, aten.amax.default):
        return [end for pair in ends.values() for end in pair]
    return []
