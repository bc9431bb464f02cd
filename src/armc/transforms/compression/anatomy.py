"""What can be taken out of a graph: sets of channels, parts of a layer's weights, and residual branches."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import mixes_channels, shared_layers
from armc.graph.primitives import WEIGHTED, channel_axis
from armc.graph.symbol import aten, is_constant, origin_of, shape_of
from armc.transforms.compression.cut import Cut
from armc.transforms.compression.heads import HeadGroups
from armc.transforms.thinning.groups import FIXED

_BRICK = 8  # channels; every Ethos-U's MAC array works in multiples of it
_MOST_SIZES = 12
_MOST_COLUMNS = 4800  # of a layer's weights; refitting takes time with the cube of it


@dataclass(frozen=True, eq=False)
class ChannelSet:
    """Groups of channels that all lie in the same tensors, so that any of them saves as much as any other."""

    groups: Tensor
    tensors: dict[Node, int]  # with the channels that each group has in it
    readers: list[Any]

    @property
    def are_heads(self) -> bool:
        return any(node.target in (aten.bmm.default, aten.softmax.int) for node in self.tensors)


@dataclass(frozen=True, eq=False)
class Block:
    """`total` is `shortcut + branch`, and the branch is computed from the shortcut alone."""

    total: Node
    shortcut: Node
    branch: Node
    nodes: list[Node]  # that go with it


class Anatomy:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.groups = graph, HeadGroups(graph)
        self.names = _names(graph)
        shared = shared_layers(graph)
        self.free = [node for node in self.names if node not in shared and _has_free_weights(node)]
        self.layers: dict[str, Any] = {self.names[node]: node for node in self.free if _can_refit(node)}
        self.sets = dict(self._channel_sets())
        self.blocks = dict(self._blocks())

    def cuts(self) -> Iterator[Cut]:
        """All that are worth pricing; those of one place come mildest first."""
        for name, each in self.sets.items():
            count = len(each.groups)
            if each.are_heads and not self.groups.splits.isdisjoint(each.tensors):
                yield from (Cut(kind="heads", layer=name, keep=keep, of=count) for keep in _heads_below(count))
            elif self.groups.splits.isdisjoint(each.tensors):
                yield from (Cut(kind="channels", layer=name, keep=keep, of=count) for keep in _sizes_below(count))
        for name, layer in self.layers.items():
            outputs, inputs, *kernel = shape_of(layer.args[1])
            if inputs % _BRICK == 0:
                yield Cut(kind="sparse", layer=name)
            columns = inputs * math.prod(kernel)
            for rank in _sizes_below(min(outputs, columns)):
                if rank * (outputs + columns) < outputs * columns:
                    yield Cut(kind="rank", layer=name, keep=rank, of=min(outputs, columns))
        yield from (Cut(kind="block", layer=name) for name in self.blocks)

    def has(self, cut: Cut) -> bool:
        if cut.removes_channels:
            return cut.layer in self.sets and len(self.sets[cut.layer].groups) == cut.of
        return cut.layer in (self.blocks if cut.kind == "block" else self.layers)

    def _channel_sets(self) -> Iterator[tuple[str, ChannelSet]]:
        tracks = self.groups.tracks
        if not tracks:
            return
        counts = torch.stack([track.groups.bincount(minlength=self.groups.count) for track in tracks.values()], 1)
        counts[FIXED] = 0
        signatures, labels = counts.unique(dim=0, return_inverse=True)
        seen, refitted = Counter[str](), set(self.layers.values())
        for label in dict.fromkeys(labels.tolist()):
            tensors = {node: count for node, count in zip(tracks, signatures[label].tolist(), strict=True) if count}
            readers = [layer for layer in self.groups.readers if layer.args[0] in tensors]
            if readers and refitted.issuperset(readers):
                writer = self.names[next(iter(tensors))]
                seen[writer] += 1
                name = writer if seen[writer] == 1 else f"{writer}/{seen[writer]}"
                yield name, ChannelSet((labels == label).nonzero().flatten(), tensors, readers)

    def _blocks(self) -> Iterator[tuple[str, Block]]:
        totals: Any = self.graph.find_nodes(op="call_function", target=aten.add.Tensor)
        for total in totals:
            shortcut, branch = sorted(total.args[:2]) if len(total.all_input_nodes) == 2 else (total, total)
            if shortcut is branch or shape_of(shortcut) != shape_of(total) or is_constant(shortcut):
                continue
            nodes = _between(shortcut, total)
            if layers := [node for node in nodes if node in self.free]:
                yield self.names[layers[-1]], Block(total, shortcut, branch, nodes)


def _between(start: Node, end: Node) -> list[Node]:
    """The nodes after `start` up to `end`, if they read nothing else and nothing else reads them."""
    found, pending = {end}, [end]
    while pending:
        for x in pending.pop().all_input_nodes:
            if x is start or x in found or is_constant(x):
                continue
            if x < start or x.op == "placeholder":
                return []
            found.add(x)
            pending.append(x)
    return sorted(found) if all(found.issuperset(node.users) for node in found - {end}) else []


def _names(graph: Graph) -> dict[Any, str]:
    names, seen = {}, Counter[str]()
    for node in graph.nodes:
        if node.target in WEIGHTED:
            seen[path := origin_of(node).layer] += 1
            names[node] = path if seen[path] == 1 else f"{path}#{seen[path]}"
    return names


def _has_free_weights(layer: Any) -> bool:
    """Pooling is a layer whose weights are all the same, and should stay one."""
    weight = layer.args[1].meta["val"]
    return not {"fixed_encoding", "finest"} & layer.meta.keys() and bool(weight.min() < weight.max())


def _can_refit(layer: Any) -> bool:
    return mixes_channels(layer, channel_axis(layer)) and math.prod(shape_of(layer.args[1])[1:]) <= _MOST_COLUMNS


def _heads_below(count: int) -> list[int]:
    return list(reversed(range(2, count))) if count <= 2 * _MOST_SIZES else _sizes_below(count)


def _sizes_below(count: int) -> list[int]:
    step = _BRICK if count <= _BRICK * _MOST_SIZES else 2 * _BRICK * math.ceil(count / (2 * _BRICK * _MOST_SIZES))
    return list(reversed(range(step, count, step)))
