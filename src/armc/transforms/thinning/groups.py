"""Which channels of a graph can only be removed together, and their removal."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import mixes_channels, shared_layers
from armc.graph.driver import erase_unused
from armc.graph.formulas import lookup
from armc.graph.primitives import POINTWISE, RESAMPLING, VIEWS, WEIGHTED, axis_after, channel_axis, is_depthwise, shrunk
from armc.graph.symbol import aten, is_constant, is_float, node_of, shape_of

FIXED = 0  # the group of all channels that must stay, such as those of an output
_FEWEST = 2  # channels of a tensor; a single one would broadcast


@dataclass(frozen=True)
class Track:
    """The channels of one tensor."""

    axis: int
    groups: Tensor  # of each index along the axis
    operands: list[Node]  # that its channels come from; none for a layer that mixes channels
    places: Tensor | None = None  # if it moves channels, where each is among those of the operands in a row


class ChannelGroups:
    """Follows each channel that a layer writes until other layers read it.

    Channels that meet on the way, as in a residual sum or a gate, are one group. Groups are numbered below `count`.
    """

    def __init__(self, graph: Graph) -> None:
        self.tracks: dict[Any, Track] = {}  # in the graph's order
        self.readers: list[Any] = []  # the layers that mix the channels of a tracked tensor
        self.count = 1
        self._links = [torch.zeros(2, 0, dtype=torch.int64)]
        shared = shared_layers(graph)
        for node in graph.nodes:
            is_free = node.op == "call_function" and is_float(node) and "fixed_encoding" not in node.meta
            followed: list[Node] = []
            if is_free and node not in shared and node.target in WEIGHTED and mixes_channels(node, channel_axis(node)):
                followed = self._add_layer(node)
            elif is_free and (track := self._follow(node)):
                self.tracks[node] = track
                followed = track.operands
            for x in node.all_input_nodes:
                if x in self.tracks and x not in followed:
                    self._link(self.tracks[x].groups, torch.tensor(FIXED))
        roots = _components(self.count, torch.cat(self._links, 1))
        self.tracks = {
            node: Track(track.axis, roots[track.groups], track.operands, track.places)
            for node, track in self.tracks.items()
        }

    def is_along(self, x: Node, axis: int) -> bool:
        return x in self.tracks and self.tracks[x].axis == axis

    def with_fewest(self, kept: Tensor) -> Tensor:
        """A mask of groups, with those added that must stay: the fixed one, and two channels of every tensor."""
        kept = kept.clone()
        kept[FIXED] = True
        for track in self.tracks.values():
            if (missing := _FEWEST - int(kept[track.groups].sum())) > 0:
                kept[track.groups[~kept[track.groups]][:missing]] = True
        return kept

    def _link(self, these: Tensor, those: Tensor) -> None:
        self._links.append(torch.stack(torch.broadcast_tensors(these, those)))

    def _add_layer(self, node: Any) -> list[Node]:
        axis = channel_axis(node)
        if (length := shape_of(node)[axis]) > 1:
            self.tracks[node] = Track(axis, torch.arange(self.count, self.count + length), [])
            self.count += length
        if not self.is_along(node.args[0], axis):
            return []
        self.readers.append(node)
        return [node.args[0]]

    def _follow(self, node: Any) -> Track | None:
        tracked = [x for x in node.all_input_nodes if x in self.tracks]
        if not tracked:
            return None
        source = max(tracked, key=lambda x: math.prod(shape_of(x)))
        axis, length = self.tracks[source].axis, len(self.tracks[source].groups)
        if node.target in VIEWS:
            return self._viewed(node, axis)
        if node.target is aten.cat.default and node.args[1] == axis:
            return self._moved(axis, node.args[0], torch.arange(shape_of(node)[axis]))
        if node.target is aten.slice.Tensor and node.args[1] == axis and node.args[4] == 1:
            return self._moved(axis, [source], torch.arange(length)[node.args[2] : node.args[3]])
        if not keeps_channels_apart(node, axis):
            return None
        operands = [x for x in spanning(node, axis) if not is_constant(x)]
        for x in operands:
            self._link(self.tracks[source].groups, self._groups_of(x, axis))
        if not all(self.is_along(x, axis) for x in operands):
            return None
        return Track(axis, self.tracks[source].groups, operands)

    def _groups_of(self, x: Node, axis: int) -> Tensor:
        return self.tracks[x].groups if self.is_along(x, axis) else torch.full([shape_of(x)[axis]], FIXED)

    def _moved(self, axis: int, pieces: list[Node], places: Tensor) -> Track | None:
        if len(places) < _FEWEST or any(x in self.tracks and not self.is_along(x, axis) for x in pieces):
            return None
        return Track(axis, torch.cat([self._groups_of(x, axis) for x in pieces])[places], list(pieces), places)

    def _viewed(self, view: Any, axis: int) -> Track | None:
        """A view may also merge the channels with other axes, as `flatten` does ahead of a linear layer."""
        x, groups = view.args[0], self.tracks[view.args[0]].groups
        if (moved := axis_after(view, axis)) is not None:
            return Track(moved, groups, [x], torch.arange(len(groups)))
        channels = torch.arange(len(groups)).reshape(-1, *[1] * (len(shape_of(x)) - axis - 1))
        places = shrunk(channels.expand(shape_of(x)).reshape(shape_of(view)))
        if places.numel() not in places.shape:
            return None
        return Track(places.shape.index(places.numel()), groups[places.flatten()], [x], places.flatten())


def keeps_channels_apart(node: Any, axis: int) -> bool:
    """Whether each channel of the result comes from the same channel of the operands, and from no other."""
    op = node.target
    if op in (*POINTWISE, lookup):
        return True
    if op in RESAMPLING or is_depthwise(node):
        return axis == 1
    if op in (aten.slice.Tensor, aten.cat.default, aten.index_select.default):
        return node.args[1] != axis
    if op in (aten.sum.dim_IntList, aten.amax.default):
        return bool(node.args[2]) and bool(node.args[1]) and axis not in node.args[1]
    if op is aten.flip.default:
        return axis not in node.args[1]
    if op is aten.constant_pad_nd.default:
        return not any(node.args[1][2 * (len(shape_of(node)) - 1 - axis) :][:2])
    return op is aten.expand.default and shape_of(node.args[0])[axis] > 1


def spanning(node: Any, axis: int) -> list[Node]:
    """The operands of such a node that have its channels, and are not broadcast over them."""
    if node.target in (*WEIGHTED, aten.index_select.default):
        return [node.args[0]]
    return [x for x in node.all_input_nodes if shape_of(x)[axis : axis + 1] > (1,)]


def channel_constants(node: Any, axis: int) -> list[tuple[Node, int]]:
    """The constants that have an entry for each channel of a node's result, with the axis of those entries."""
    if node.target in WEIGHTED:
        return [(constant, 0) for constant in node.args[1:3]]
    return [(x, axis) for x in spanning(node, axis) if is_constant(x)]


def _components(count: int, links: Tensor) -> Tensor:
    """For each number, the least that a chain of links leads to."""
    roots, ends = torch.arange(count), links.flip(0).flatten()
    while True:
        lower = roots.scatter_reduce(0, links.flatten(), roots[ends], "amin")
        if torch.equal(lower, roots):
            return roots
        roots = lower[lower]


def remove_channels(groups: ChannelGroups, kept: Tensor) -> list[Node]:
    """Remove every group outside the mask `kept` from the graph, as if its readers' weights for it were zero.

    Gives the layers that got smaller. `groups` no longer describes the graph afterwards.
    """
    kept = groups.with_fewest(kept)
    masks = {node: kept[track.groups] for node, track in groups.tracks.items() if not kept[track.groups].all()}
    readers = [layer for layer in groups.readers if layer.args[0] in masks]
    for layer in readers:
        _narrow_constant(layer, layer.args[1], 1, masks[layer.args[0]])
    for node, track in groups.tracks.items():
        if node.target is aten.slice.Tensor and node.args[1] == track.axis and node.args[0] in masks:
            start, end = (int(masks[node.args[0]][:bound].sum()) for bound in node.args[2:4])
            node.args = (*node.args[:2], start, end, 1)
    for node, mask in masks.items():
        _narrow(node, groups.tracks[node], mask)
    return list(dict.fromkeys([*(node for node in masks if node.target in WEIGHTED), *readers]))


def set_operand(node: Node, constant: Node, value: Tensor) -> None:
    """Give a node another value for one of its constants, which other nodes may read too."""
    with node.graph.inserting_before(node):
        node.replace_input_with(constant, node_of(node.graph, value))
    erase_unused([constant])


def _narrow_constant(node: Node, constant: Node, axis: int, mask: Tensor) -> None:
    set_operand(node, constant, constant.meta["val"].index_select(axis, mask.nonzero().flatten()))


def _narrow(node: Any, track: Track, mask: Tensor) -> None:
    shape = list(shape_of(node))
    shape[track.axis] = int(mask.sum())
    for constant, axis in channel_constants(node, track.axis) if track.places is None else []:
        _narrow_constant(node, constant, axis, mask)
    if node.target in (aten.reshape.default, aten.expand.default):
        node.update_arg(1, shape)
    elif node.target is aten.conv2d.default and track.operands:
        node.update_arg(6, shape[track.axis])
    node.meta["val"] = node.meta["val"].new_empty(shape)
