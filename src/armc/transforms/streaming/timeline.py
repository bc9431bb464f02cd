"""Tensors that run along time, a chunk a call, and the state that remembers their past."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.errors import CannotLowerError, Origin
from armc.graph.symbol import aten, node_of, placeholder


class StepError(Exception):
    """The step has to be a multiple of this many times itself."""

    def __init__(self, factor: int) -> None:
        self.factor = factor


@dataclass(frozen=True, eq=False)
class Stream:
    """In call k, `chunk` holds the whole tensor's positions from `k * size - delay` on.

    Positions below zero hold nothing of use. Padding makes the delay negative: the positions that no chunk holds are
    then constant, and are read from `whole`.
    """

    chunk: Tensor
    axis: int
    delay: int
    whole: Tensor  # for some input

    @property
    def size(self) -> int:
        return self.chunk.shape[self.axis]

    @property
    def length(self) -> int:
        return self.whole.shape[self.axis]

    def along(self, values: Tensor) -> Tensor:
        """A vector of one value for each position, shaped to broadcast against the chunk."""
        return values.reshape(-1, *[1] * (self.chunk.dim() - self.axis - 1))


class Timeline:
    """The graph of one call, while it is built."""

    def __init__(self, calls: int) -> None:
        self.graph, self.calls = Graph(), calls  # that make up one window
        self._initial: dict[Node, tuple[str, Tensor]] = {}  # with its layer
        self._updates: dict[Node, Node] = {}
        self.layer = ""  # that new state is named after
        self._histories: dict[tuple[Stream, int], Tensor] = {}
        self._flags: dict[tuple[int, int], Tensor] = {}

    def arrived(self, stream: Stream) -> int:
        """How many positions have been in a chunk by the end of a window."""
        return self.calls * stream.size - stream.delay

    def remember(self, initial: Tensor) -> Tensor:
        """New state, for which `update` has to follow."""
        last_input = list(self.graph.find_nodes(op="placeholder"))[-1]
        with self.graph.inserting_after(last_input):
            state = placeholder(self.graph, "past", initial)
        state.node.meta["origin"] = Origin(self.layer, "state")
        self._initial[state.node] = self.layer, initial.contiguous()
        return state

    def update(self, state: Tensor, value: Tensor) -> None:
        self._updates[node_of(self.graph, state)] = node_of(self.graph, value)

    def finished(self, results: Sequence[Tensor]) -> tuple[Graph, dict[str, Tensor]]:
        """A graph that gives these results, with only the state that they need, and that state's first values."""
        outputs = [node_of(self.graph, y) for y in results]
        needed, pending = set(), list(outputs)
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += [self._updates[node]] if node in self._updates else node.all_input_nodes
        graph, twins = Graph(), dict[Node, Node]()
        for node in self.graph.nodes:
            if node in needed or (node.op == "placeholder" and node not in self._initial):
                twins[node] = graph.node_copy(node, twins.__getitem__)
        kept = [node for node in self._initial if node in needed]
        graph.output([twins[y] for y in (*outputs, *(self._updates[node] for node in kept))])
        layers, values = [self._initial[node][0] for node in kept], [self._initial[node][1] for node in kept]
        names = [f"{layer}.past_{index}".lstrip(".") for index, layer in enumerate(layers)]
        return graph, {name: value.clone() for name, value in zip(names, values, strict=True)}

    def with_past(self, stream: Stream, count: int) -> Tensor:
        """The chunk, behind the `count` positions before it."""
        if count == 0:
            return stream.chunk
        if (stream, count) not in self._histories:
            known = stream.whole.narrow(stream.axis, 0, max(-stream.delay, 0))
            initial = padded(known, stream.axis, count - known.shape[stream.axis], 0)
            self._histories[stream, count] = self.shifted(initial, stream.chunk, stream.axis)
        return self._histories[stream, count]

    def shifted(self, initial: Tensor, chunk: Tensor, axis: int) -> Tensor:
        """A shift register's contents and then the chunk. The register keeps the newest."""
        register = self.remember(initial)
        joined = torch.cat([register, chunk], axis)
        self.update(register, joined.narrow(axis, chunk.shape[axis], initial.shape[axis]))
        return joined

    def delayed(self, stream: Stream, delay: int) -> Stream:
        if delay == stream.delay:
            return stream
        chunk = self.with_past(stream, delay - stream.delay).narrow(stream.axis, 0, stream.size)
        return replace(stream, chunk=chunk, delay=delay)

    def has_begun(self, size: int, delay: int) -> Tensor:
        """For each position of a chunk with this size and delay, 1 from position zero on and 0 before."""
        if (size, delay) not in self._flags:
            self._flags[size, delay] = self.shifted(torch.zeros(delay), torch.ones(size), 0)[:size]
        return self._flags[size, delay]

    def filled(self, stream: Stream, value: float) -> Stream:
        """With `value` at the positions below zero, as padding has it."""
        if stream.delay <= 0:
            return stream
        flags = stream.along(self.has_begun(stream.size, stream.delay))
        if value == 0 and stream.chunk.is_floating_point():
            return replace(stream, chunk=stream.chunk * flags)
        return replace(stream, chunk=torch.where(flags > 0.5, stream.chunk, value))

    def constant(self, values: Tensor, like: Stream) -> Tensor:
        """A constant that changes along time, as chunks. After its start it has to repeat with each call."""
        axis, size = like.axis - like.chunk.dim(), like.size
        used = values.narrow(axis, 0, min(self.arrived(like), like.length))
        rows, count = used.movedim(axis, 0).reshape(used.shape[axis], -1).double(), used.shape[axis]
        differs = ~torch.isclose(rows[size:], rows[: max(count - size, 0)], rtol=1e-5, atol=0).all(1)
        settled = max(differs.nonzero().flatten().tolist(), default=-1) + 1
        if settled + size > count or settled > count // 2:
            raise CannotLowerError("it depends on the position in the window, which a stream lacks; use relative ones")
        special = settled + like.delay if settled > max(-like.delay, 0) else 0  # positions that a register plays once
        positions = torch.arange(special + size) - like.delay
        repeating = used.index_select(axis, (positions[special:] - settled) % size + settled)
        if not special:
            return repeating
        first = used.index_select(axis, positions[:special].clamp(min=0))
        return self.shifted(first, repeating, axis).narrow(axis, 0, size)


def padded(x: Tensor, axis: int, before: int, after: int, value: float = 0) -> Tensor:
    return aten.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - axis) + [before, after], value)
