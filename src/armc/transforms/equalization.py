"""Scales each channel of a tensor up to the tensor's range, and undoes it in the weights that read it."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import shared_layers
from armc.graph.evaluation import evaluate
from armc.graph.formulas import formula_of, is_homogeneous, lookup, times
from armc.graph.primitives import EXTREMES, RESAMPLING, VIEWS, WEIGHTED, axis_after, channel_axis
from armc.graph.symbol import aten, is_float, shape_of, sole_user
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware
from armc.measure.threads import in_order
from armc.registry import transforms

_SAMPLES = 32


class Channels:
    """Follows each channel that a layer writes through the operators that commute with a positive factor."""

    def __init__(self, graph: Graph) -> None:
        self.parents = [0]  # a union-find over channels, in which 0 is the class of those that must stay as they are
        self.tracks: dict[Node, tuple[int, np.ndarray]] = {}  # a tensor's channel axis, and the channel at each index
        self.tables: list[Any] = []
        self.shared = shared_layers(graph)
        for node in graph.nodes:
            tracked = [x for x in node.all_input_nodes if x in self.tracks]
            followed = self._follow(node, tracked) if is_float(node) and "fixed_encoding" not in node.meta else []
            for x in tracked:
                if x not in followed:
                    self._join(self.tracks[x][1], np.zeros_like(self.tracks[x][1]))

    def root(self, channel: int) -> int:
        while self.parents[channel] != channel:
            self.parents[channel] = channel = self.parents[self.parents[channel]]
        return channel

    def _join(self, these: np.ndarray, those: np.ndarray) -> None:
        for a, b in zip(these.tolist(), those.tolist(), strict=True):
            low, high = sorted((self.root(a), self.root(b)))
            self.parents[high] = low

    def _follow(self, node: Any, tracked: list[Node]) -> list[Node]:
        """Track the node's result, and return the inputs whose channels it lets be scaled."""
        op, shape = node.target, shape_of(node)
        if op in WEIGHTED and node not in self.shared:
            fresh = np.arange(len(self.parents), len(self.parents) + shape[channel_axis(node)])
            self.parents += fresh.tolist()
            self.tracks[node] = channel_axis(node), fresh
            return [x for x in tracked if self.tracks[x][0] == channel_axis(node)]
        if not tracked:
            return []
        first = max(tracked, key=lambda x: math.prod(shape_of(x)))
        axis, channels = self.tracks[first]
        if op is aten.cat.default and node.args[1] == axis:
            tracked = [x for x in tracked if self.tracks[x][0] == axis]
            pieces = [self.tracks[x][1] if x in tracked else np.zeros(shape_of(x)[axis], int) for x in node.args[0]]
            self.tracks[node] = axis, np.concatenate(pieces)
            return tracked
        if op in (aten.add.Tensor, aten.sub.Tensor, aten.cat.default, *EXTREMES):
            if tracked != node.all_input_nodes or any(
                (self.tracks[x][0], len(self.tracks[x][1])) != (axis, len(channels)) for x in tracked
            ):
                return []
            for x in tracked:
                self._join(channels, self.tracks[x][1])
        elif op is aten.slice.Tensor:
            channels = channels[slice(*node.args[2:])] if node.args[1] == axis else channels
        elif op in VIEWS:
            if (moved := axis_after(node, axis)) is None:
                return []
            axis = moved
        elif op is lookup and not _commutes(node):  # but its entries can take one factor for all channels
            self.tracks[node] = axis, np.full(len(channels), len(self.parents))
            self.parents.append(len(self.parents))
            self.tables.append(node)
            return []
        elif not _commutes(node):
            return []
        if (op not in VIEWS and len(shape) != len(shape_of(first))) or shape[axis] != len(channels):
            return []
        self.tracks[node] = axis, channels
        return [first] if op is aten.mul.Tensor else tracked


def _commutes(node: Any) -> bool:
    """Whether scaling a channel of the input scales the same channel of the result."""
    if formula := formula_of(node):
        return is_homogeneous(formula)
    if node.target is aten.clamp.default:  # as long as no scaled channel reaches a bound, which `_room` sees to
        return (node.args[1] or 0) <= 0 <= (node.args[2] or 0)
    if node.target is aten.mul.Tensor:
        return node.args[0] is not node.args[1]
    if node.target is aten.constant_pad_nd.default:
        return node.args[2] == 0
    return node.target in (*RESAMPLING, aten.sum.dim_IntList, aten.amax.default, aten.expand.default)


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
    channels = Channels(graph)
    roots = np.array([channels.root(channel) for channel in range(len(channels.parents))])
    tracks = {node: (axis, torch.from_numpy(roots[indices])) for node, (axis, indices) in channels.tracks.items()}
    tracks = {node: track for node, track in tracks.items() if track[1].any()}
    factors = torch.full([len(roots)], most)
    for node, extremes in _extremes(graph, calibration, tracks).items():
        classes, places = tracks[node][1].unique(return_inverse=True)
        peaks = torch.zeros(*extremes.shape[:2], len(classes))
        peaks.scatter_reduce_(2, places.expand_as(extremes), extremes, "amax")
        factors.scatter_reduce_(0, classes, _room(node, peaks).clamp(max=most), "amin")
    factors = factors.clamp(min=1).index_fill(0, torch.tensor(0), 1)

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
