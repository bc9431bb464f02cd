"""Follows channels into attention, where those of one head can only go together."""

from typing import Any

import torch
from torch.fx import Graph, Node

from armc.graph.primitives import shrunk
from armc.graph.symbol import aten, shape_of
from armc.transforms.thinning.groups import ChannelGroups, Track


class HeadGroups(ChannelGroups):
    def __init__(self, graph: Graph) -> None:
        self.splits: set[Node] = set()  # the views that make heads of channels
        super().__init__(graph)

    def _follow(self, node: Any) -> Track | None:
        if node.target is aten.bmm.default and all(self.is_along(x, 0) for x in node.args):
            self._link(*(self.tracks[x].groups for x in node.args))
            return Track(0, self.tracks[node.args[0]].groups, list(node.args))
        if node.target is aten.softmax.int and (track := self.tracks.get(node.args[0])):
            is_apart = track.axis != node.args[1] % len(shape_of(node))
            return Track(track.axis, track.groups, [node.args[0]]) if is_apart else None
        return super()._follow(node)

    def _viewed(self, view: Any, axis: int) -> Track | None:
        """Channels that are split as [heads, size] or [3, heads, size] are followed along the heads."""
        if (track := super()._viewed(view, axis)) or view.target is not aten.reshape.default:
            return track
        x, groups = view.args[0], self.tracks[view.args[0]].groups
        spread = groups.reshape(-1, *[1] * (len(shape_of(x)) - axis - 1)).expand(shape_of(x))
        labels = shrunk(spread.reshape(shape_of(view)))
        axes = [dim for dim, length in enumerate(labels.shape) if length > 1]
        if len(axes) < 2:
            return None
        heads = labels.movedim(axes[-2], 0).flatten(1)
        self._link(heads[:, :1].expand_as(heads).flatten(), heads.flatten())
        self.splits.add(view)
        return Track(axes[-2], heads[:, 0], [x], torch.arange(len(heads)))
