"""Puts a fixed order or choice of channels into the weights on either side of it.

The NPU stores channels innermost, so it shuffles them one at a time, where it copies a run of them at full rate.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import Stream, channelwise_operands, mixes_channels, shared_layers, stream_of, transform
from armc.graph.driver import erase_unused
from armc.graph.formulas import lookup
from armc.graph.primitives import WEIGHTED, channel_axis, is_depthwise
from armc.graph.symbol import arguments, aten, call_like, set_constant, shape_of, sole_user, tensor_of
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware, elements
from armc.registry import transforms
from armc.transforms.editing import replace_node
from armc.transforms.movement.selections import Run, Selection, Source, runs_of, selections_in
from armc.transforms.thinning.groups import keeps_channels_apart, spanning

_SHUFFLE_PASSES = 6  # what shuffling an element costs, in passes of the elementwise unit
_RUNS_PER_SOURCE = 2  # that are still worth a copy each
_LANES, _BRICK = 8, 16  # channels, which the NPU computes together and stores together
_ACTIVATIONS = (aten.clamp.default, lookup)


@dataclass(frozen=True)
class _Region:
    """The tensors that have the same channels, and the layers that read them: any order of the channels will do."""

    stream: Stream
    readers: list[Any]

    def reorder(self, order: list[int]) -> None:
        for layer in self.readers:
            _merge_groups(layer)
        transform(self.stream, partial(torch.index_select, dim=-1, index=torch.tensor(order)), self.readers)


def _merge_groups(layer: Any) -> None:
    """A grouped convolution as a dense one, with zeros."""
    if layer.args[6:] > (1,):
        blocks = layer.args[1].meta["val"].unflatten(0, (layer.args[6], -1))
        diagonal = torch.eye(len(blocks))[:, None, :, None, None, None]
        set_constant(layer.args[1], (blocks[:, :, None] * diagonal).flatten(2, 3).flatten(0, 1))
        layer.update_arg(6, 1)


class _Planner:
    def __init__(self, graph: Graph, hardware: Hardware, selections: list[Selection]) -> None:
        self.hardware, self.shared, self.selections = hardware, shared_layers(graph), selections
        self.moves = {move for each in selections for move in each.moves}
        ends = {each.node for each in selections}
        leaks = {move for move in self.moves - ends if not self.moves.issuperset(move.users)}
        pinned = {source for each in selections if leaks.intersection(each.moves) for source in each.sources}
        self.after = {each.node: self._region(each.node, each.axis, is_written=False) for each in selections}
        self.before: dict[Source, tuple[_Region, list[int]]] = {}
        readers: dict[Source, list[Selection]] = defaultdict(list)
        for each in selections:
            for source in each.sources:
                readers[source].append(each)
        axes = Counter(x for x, _ in readers)
        for source in readers:
            order = self._order_for(source, readers[source])
            is_free = source not in pinned and axes[source[0]] == 1
            if is_free and order != sorted(order) and (region := self._region(*source, is_written=True)):
                self.before[source] = region, order

    def _is_worth(self, layer: Any, extra_channels: int, moved: Node) -> bool:
        """Whether a layer had better read more channels, with weights of zero, than have a tensor shuffled."""
        macs = elements(layer) * math.prod(shape_of(layer.args[1])[2:]) * extra_channels
        return macs / self.hardware.macs <= elements(moved) * _SHUFFLE_PASSES * self.hardware.pass_cycles

    def _layers_reading(self, x: Node, axis: int) -> list[Any]:
        layers: list[Any] = [user for user in x.users if user.target in WEIGHTED and channel_axis(user) == axis]
        unread = {layer: shape_of(x)[axis] - shape_of(layer.args[1])[1] for layer in layers if not is_depthwise(layer)}
        return [layer for layer, count in unread.items() if self._is_worth(layer, count, x)]

    def _region(self, start: Node, axis: int, is_written: bool) -> _Region | None:
        def readers(x: Node, place: int) -> Collection[Node]:
            return [*self._layers_reading(x, place), *(self.moves.intersection(x.users) if x is start else ())]

        def operands(node: Node, place: int) -> Iterator[tuple[Node, int | None]]:
            if node is start and not is_written:
                return iter(())
            if keeps_channels_apart(node, place):
                return ((x, place) for x in spanning(node, place))
            return channelwise_operands(node, place)

        if (stream := stream_of(start, axis, readers, operands)) is None:
            return None
        layers = [layer for member in stream.items() for layer in self._layers_reading(*member)]
        return None if self.shared & {*stream, *layers} else _Region(stream, layers)

    def _order_for(self, source: Source, selections: list[Selection]) -> list[int]:
        """Channels that go to the same places lie together, and in the order of a reader that cannot adapt."""
        ranks = []
        for each in sorted(selections, key=lambda each: self.after[each.node] is not None):
            picked = [channel for x, channel in each.picks if x == source]
            ranks.append({channel: 0 if self.after[each.node] else place for place, channel in enumerate(picked)})
        channels = range(shape_of(source[0])[source[1]])
        wanted = [sorted(sorted(each), key=each.__getitem__) for each in ranks]
        if all(each == list(range(each[0], each[-1] + 1)) for each in wanted):
            return list(channels)
        return sorted(channels, key=lambda channel: [each.get(channel, math.inf) for each in ranks])

    def moved(self, selection: Selection) -> Selection:
        """The selection once the sources are in their new order."""
        orders = {x: self.before[x][1] for x in selection.sources if x in self.before}
        places = {(x, old): new for x, order in orders.items() for new, old in enumerate(order)}
        return replace(selection, picks=[(x, places.get((x, channel), channel)) for x, channel in selection.picks])

    def runs_for(self, selection: Selection) -> list[Run]:
        """The few slices to read in place of a selection, if there are any."""
        picks, region = self.moved(selection).picks, self.after[selection.node]
        runs = runs_of(sorted(picks) if region else picks)
        if len(runs) <= _RUNS_PER_SOURCE * len(selection.sources):
            return runs
        if region is None or len(region.stream) > 1:
            return []
        by_source = [list(group) for _, group in itertools.groupby(runs, lambda run: run[0])]
        spans = [(group[0][0], group[0][1], group[-1][2]) for group in by_source]
        extra = sum(end - start for _, start, end in spans) - len(picks)
        return spans if all(self._is_worth(layer, extra, selection.node) for layer in region.readers) else []

    def gains(self, selection: Selection) -> bool:
        is_adaptable = self.after[selection.node] is not None
        return any(source in self.before for source in selection.sources) or (is_adaptable and selection.is_slow)


def _adapt(region: _Region, selection: Selection, runs: list[Run]) -> None:
    """Have the readers of a selection take these runs instead."""
    channels = [(source, channel) for source, start, end in runs for channel in range(start, end)]
    places = {pick: place for place, pick in enumerate(selection.picks)}
    region.reorder([places.get(channel, 0) for channel in channels])
    unread = torch.tensor([channel not in places for channel in channels]).nonzero().flatten()
    for layer in region.readers:
        set_constant(layer.args[1], layer.args[1].meta["val"].index_fill(1, unread, 0))


def _pays_to_split(source: Source, runs: list[Run], hardware: Hardware) -> bool:
    """Whether the layer that writes a source had better be one layer for each run, which writes it where it is read."""
    layer: Any = source[0]
    spans = sorted((start, end) for x, start, end in runs if x == source)
    while layer.target in _ACTIVATIONS and sole_user(layer.args[0]):
        layer = layer.args[0]
    if not mixes_channels(layer, source[1]) or any(a[1] > b[0] for a, b in itertools.pairwise(spans)):
        return False
    if hardware.has_matmul:  # the U85 copies a narrow run at full rate, and the others as slowly as a whole brick
        return all(end - start >= _LANES for start, end in spans)
    idle_macs = sum((start - end) % _LANES for start, end in spans) * math.prod(shape_of(layer.args[1])[1:])
    return idle_macs / hardware.macs <= len(spans) * _BRICK * hardware.pass_cycles


def _part_of(node: Any, start: int, end: int) -> Tensor:
    """Some channels of a layer and its activation, computed on their own."""
    x, *rest = arguments(node)
    if node.target in _ACTIVATIONS:
        return call_like(node, _part_of(node.args[0], start, end), *rest)
    return call_like(node, x, rest[0][start:end], rest[1][start:end], *rest[2:])


def _read_runs(selection: Selection, runs: list[Run], moves: set[Node], split: set[Source]) -> Node:
    """Other moves go on reading the selection as it was."""
    node, axis = selection.node, selection.axis

    def joined() -> Tensor:
        pieces = []
        for source, start, end in runs:
            x, shape = tensor_of(source[0]), (*shape_of(node)[:axis], end - start, *shape_of(node)[axis + 1 :])
            if end - start < x.shape[source[1]]:
                x = _part_of(source[0], start, end) if source in split else aten.slice(x, source[1], start, end, 1)
            pieces.append(x if x.shape == shape else aten.reshape.default(x, shape))
        return torch.cat(pieces, axis) if len(pieces) > 1 else pieces[0]

    with node.graph.inserting_after(node):
        twin = node.graph.node_copy(node)
    node.replace_all_uses_with(twin, lambda user: user not in moves)
    new = replace_node(twin, joined)
    erase_unused([node])
    return new


@transforms(needs=("free weights", "no training"))
def fold_channel_shuffles(graph: Graph, calibration: Calibration, hardware: Hardware) -> list[Node]:
    """shuffled, strided or indexed channels -> runs of channels, with their order in the neighbours' weights"""
    selections = selections_in(graph)
    if not any(each.is_slow for each in selections):
        return []
    plan = _Planner(graph, hardware, selections)
    while len(possible := list(filter(plan.runs_for, plan.selections))) < len(plan.selections):
        plan = _Planner(graph, hardware, possible)
    chosen = [(plan.moved(each), plan.runs_for(each)) for each in plan.selections if plan.gains(each)]
    all_runs = [run for _, runs in chosen for run in runs]
    private = [source for source, (region, _) in plan.before.items() if not region.readers]
    private = [source for source in private if plan.moves.issuperset(source[0].users)]
    split = {source for source in private if _pays_to_split(source, all_runs, hardware)}
    for region, order in plan.before.values():
        region.reorder(order)
    for selection, runs in chosen:
        if after := plan.after[selection.node]:
            _adapt(after, selection, runs)
    return [_read_runs(selection, runs, plan.moves, split) for selection, runs in chosen]
