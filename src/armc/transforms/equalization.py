"""Scales each channel of a tensor up to the tensor's range, and undoes it in the weights that read it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import shared_layers
from armc.graph.evaluation import evaluate
from armc.graph.formulas import is_homogeneous, lookup, times
from armc.graph.primitives import WEIGHTED, has, is_square
from armc.graph.symbol import aten, is_float, shape_of, sole_user
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware
from armc.measure.threads import in_order
from armc.registry import transforms
from armc.transforms.thinning.groups import FIXED, ChannelGroups, Track

_SAMPLES = 32


class _Scalable(ChannelGroups):
    """The channels that must share a factor, as it passes through the operators that commute with it."""

    def __init__(self, graph: Graph) -> None:
        self.tables: list[Any] = []  # that take one factor for all their channels
        self._shared = shared_layers(graph)
        super().__init__(graph)

    def _follow(self, node: Any) -> Track | None:
        if node.target in WEIGHTED:  # in groups, each of which can undo one factor and apply another
            operands = [x for x in node.args[:1] if self.is_along(x, 1)]
            return None if node in self._shared else Track(1, self._new_groups(shape_of(node)[1]), operands)
        if not (tracked := [x for x in node.all_input_nodes if x in self.tracks]):
            return None
        source = max(tracked, key=lambda x: math.prod(shape_of(x)))
        axis, groups = self.tracks[source].axis, self.tracks[source].groups
        if node.target is lookup and not is_homogeneous(node.args[1]):
            self.tables.append(node)
            return Track(axis, self._new_groups(1).expand(len(groups)), [])
        if node.target is aten.mul.Tensor:  # the other factor stays as it is
            return None if is_square(node) else Track(axis, groups, [source])
        is_joining = node.target is aten.cat.default and node.args[1] == axis
        floats = list(filter(is_float, node.all_input_nodes))
        is_whole = is_joining or all(self.is_along(x, axis) for x in floats)
        return super()._follow(node) if is_whole and _commutes(node) else None

    def _new_groups(self, count: int) -> Tensor:
        self.count += count
        return torch.arange(self.count - count, self.count)


def _commutes(node: Any) -> bool:
    """Whether scaling a channel of every operand scales the same channel of the result."""
    if node.target is aten.clamp.default:  # as long as no scaled channel reaches a bound, which `_room` sees to
        return (node.args[1] or 0) <= 0 <= (node.args[2] or 0)
    if node.target is aten.constant_pad_nd.default:
        return node.args[2] == 0
    return node.target is lookup or has(node, "homogeneous")


def _bounds(peaks: Tensor) -> Tensor:
    """What each channel may reach on new samples, judged by how far one sample has surpassed all the others."""
    if len(peaks) < 4:
        return peaks.max().expand(peaks.shape[1])
    highest, second = peaks.topk(2, 0).values
    growth = (highest / second).nan_to_num(1).quantile(0.9).square().clamp(max=2)
    surprise = (highest - growth * second).max().clamp(min=0)  # a channel that is silent until its feature appears
    return growth * highest + 2 * surprise + highest.max() / 64


def _limits(node: Any) -> dict[int, float]:
    """How far a clamp lets its result go below (0) and above (1) zero, where that is neither nothing nor unlimited."""
    bounds = node.args[1:] if node.target is aten.clamp.default else ()
    return {side: abs(bound) for side, bound in enumerate(bounds) if bound}


def _sets_a_range(node: Node) -> bool:
    user = sole_user(node)
    return not (user and user.target in (aten.clamp.default, aten.cat.default))


def _extremes(graph: Graph, calibration: Calibration, tracks: dict[Node, tuple[int, Tensor]]) -> dict[Node, Tensor]:
    """By sample, side and channel, how far each tensor that limits the factors goes from zero."""
    watched = {node for node in tracks if _sets_a_range(node) or _limits(node)}

    def observe(batch: list[Tensor]) -> dict[Node, Tensor]:
        found = {}

        def visit(node: Node, x: Tensor) -> None:
            if node in watched:
                rows = x.movedim(tracks[node][0] + 1, -1).reshape(len(x), -1, len(tracks[node][1]))
                found[node] = torch.stack([-rows.amin(1), rows.amax(1)], 1).nan_to_num(0, 0, 0)

        evaluate(graph, batch, visit)
        return found

    # At a clamp, a factor that is too large for some sample would change the function.
    samples = calibration.fitted if any(map(_limits, watched)) else calibration.spread(_SAMPLES)
    samples = sorted({*samples, *calibration.unusual}) if watched else []
    batches = list(in_order(observe, calibration.batches(graph, samples)))
    return {node: torch.cat([found[node] for found in batches]) for node in watched}


def _room(node: Node, peaks: Tensor) -> Tensor:
    """The factor by which each channel can grow, within the tensor's range and each bound of a clamp."""
    rooms = [limit / _bounds(peaks[:, side]) for side, limit in _limits(node).items()]
    if _sets_a_range(node):
        rooms.append((peaks.max() / _bounds(peaks.amax(1))).nan_to_num(1))
    return torch.stack(rooms).amin(0)


@transforms(needs=("real data", "free weights"))
def equalize_channels(graph: Graph, calibration: Calibration, hardware: Hardware, *, most: float = 32.0) -> list[Node]:
    """channels of unequal range -> equal ones, with the factors folded into the neighbouring weights"""
    channels = _Scalable(graph)
    tracks = {node: (track.axis, track.groups) for node, track in channels.tracks.items() if track.groups.any()}
    factors = torch.full([channels.count], most)
    for node, extremes in _extremes(graph, calibration, tracks).items():
        classes, places = tracks[node][1].unique(return_inverse=True)
        peaks = torch.zeros(*extremes.shape[:2], len(classes))
        peaks.scatter_reduce_(2, places.expand_as(extremes), extremes, "amax")
        factors.scatter_reduce_(0, classes, _room(node, peaks).clamp(max=most), "amin")
    factors = factors.clamp(min=1).index_fill(0, torch.tensor(FIXED), 1)

    changed = [node for node in channels.tables if node in tracks and factors[tracks[node][1][0]] > 1]
    for node in changed:
        node.update_arg(1, times(node.args[1], factors[tracks[node][1][0]].item()))
    for node in (
        node for node in graph.nodes if node.target in WEIGHTED and (node in tracks or node.args[0] in tracks)
    ):
        weight, bias = (x.meta["val"] for x in node.args[1:3])
        tail = [1] * (weight.dim() - 2)
        if node.args[0] in tracks:
            groups = node.args[6] if tail else 1
            columns = factors[tracks[node.args[0]][1]].reshape(groups, 1, -1, *tail)
            weight = (weight.unflatten(0, (groups, -1)) / columns).flatten(0, 1)
        if node in tracks:
            weight, bias = weight * factors[tracks[node][1]].reshape(-1, 1, *tail), bias * factors[tracks[node][1]]
            changed.append(node)
        node.args[1].meta["val"], node.args[2].meta["val"] = weight, bias
    return changed
