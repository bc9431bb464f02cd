"""Tensors whose channels are picked from those of others, however the model spells that."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from armc.graph.symbol import aten, shape_of
from armc.measure.hardware import elements
from armc.transforms.movement.tracing import is_move, trace

_SLOW_MOVES = (aten.permute.default, aten.flip.default, aten.index_select.default)

Source = tuple[Node, int]  # a tensor, and the axis of its channels
Run = tuple[Source, int, int]  # from one channel to before another


@dataclass(frozen=True)
class Selection:
    """A tensor each of whose channels is a whole channel of another."""

    node: Any
    axis: int
    picks: list[tuple[Source, int]]
    moves: list[Node]

    @property
    def sources(self) -> list[Source]:
        return sorted({source for source, _ in self.picks})

    @property
    def is_slow(self) -> bool:
        """Whether it takes more than one plain slice of each source."""
        return len(runs_of(self.picks)) > len(self.sources) or any(move.target in _SLOW_MOVES for move in self.moves)


def _selection_at(node: Node) -> Selection | None:
    if (traced := trace(node)) is None:
        return None
    shape = shape_of(node)
    for axis in sorted({1, len(shape) - 1} if len(shape) > 1 else {}):
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        sources = [(x, place) for x in traced.sources for place in _axes_between(shape_of(x), outer, inner)[:1]]
        if len(sources) < len(traced.sources):
            continue
        numbers = torch.arange(sum(map(elements, traced.sources))).split(list(map(elements, traced.sources)))
        whole = torch.cat([each.reshape(outer, -1, inner) for each in numbers], 1)
        positions = traced.positions.reshape(outer, -1, inner).long()
        places = torch.searchsorted(whole[0, :, 0].contiguous(), positions[0, :, 0].contiguous())
        channels = [(source, channel) for source in sources for channel in range(shape_of(source[0])[source[1]])]
        if places.max() < len(channels) and torch.equal(whole[:, places], positions):
            picks = [channels[place] for place in places.tolist()]
            is_view = len(sources) == 1 and picks == channels
            return None if is_view or len(set(picks)) < len(picks) else Selection(node, axis, picks, traced.moves)
    return None


def _axes_between(shape: tuple[int, ...], outer: int, inner: int) -> list[int]:
    sides = [(math.prod(shape[:axis]), math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    return [axis for axis, each in enumerate(sides) if each == (outer, inner)]


def selections_in(graph: Graph) -> list[Selection]:
    """The last ones before the results of moves are used, in the graph's order."""
    found: dict[Node, Selection | None] = {}
    for node in reversed(graph.nodes):
        if is_move(node) and any(not is_move(user) or found.get(user, node) is None for user in node.users):
            found[node] = _selection_at(node)
    return [selection for selection in reversed(found.values()) if selection]


def runs_of(picks: list[tuple[Source, int]]) -> list[Run]:
    groups = itertools.groupby(enumerate(picks), lambda entry: (entry[1][0], entry[1][1] - entry[0]))
    runs = [[pick for _, pick in group] for _, group in groups]
    return [(run[0][0], run[0][1], run[-1][1] + 1) for run in runs]
