"""A PyTorch tensor as a TOSA value whose axes may lie in another order.

Permuting and most reshaping only change the description. Data moves when an operator needs another order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from armc.tosa.builder import Builder
from armc.tosa.ir import Encoding, Shape, Value

_ONE_ROW = 256  # positions; up to here a sequence keeps the shape that MATMUL needs


@dataclass(frozen=True)
class View:
    value: Value  # of any shape that holds the elements in the stored order
    shape: Shape
    order: tuple[int, ...]  # the tensor's axes as they are stored, outermost first

    @staticmethod
    def dense(value: Value) -> View:
        return View(value, value.shape, tuple(range(len(value.shape))))

    @property
    def encoding(self) -> Encoding:
        return self.value.encoding

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def is_stored_as(self, order: Sequence[int]) -> bool:
        return [a for a in self.order if self.shape[a] > 1] == [a for a in order if self.shape[a] > 1]

    def ordered(self, g: Builder, order: Sequence[int]) -> View:
        value = self.value
        if not self.is_stored_as(order):
            value = g.shuffle(value, self.stored_shape, [self.order.index(axis) for axis in order])
        return View(value, self.shape, tuple(order))

    def exactly(self, g: Builder, order: Sequence[int] | None = None) -> Value:
        """A value whose axes are the tensor's, in this order."""
        view = self.ordered(g, self.order if order is None else order)
        return g.reshape(view.value, view.stored_shape)

    def as_image(self, g: Builder) -> View:
        """With a value of rank 4, as convolutions need. Vela copies a tensor whose readers see two shapes."""
        return replace(self, value=g.reshape(self.value, (1,) * (4 - len(self.value.shape)) + self.value.shape))

    def innermost(self, g: Builder, axis: int) -> View:
        return self.ordered(g, [*(other for other in self.order if other != axis), axis])

    def around(self, g: Builder, axis: int) -> tuple[Value, int]:
        """A value that has this axis whole, and the axis's place in it. No data moves."""
        place = self.order.index(axis)
        outer, length = math.prod(self.stored_shape[:place]), self.shape[axis]
        # Vela repeats an operator for each element of the axes ahead of the last three.
        for own in (self.value.shape, self.stored_shape):
            for index in reversed(range(len(own) if math.prod(own[:-3]) == 1 else 0)):
                if own[index] == length and math.prod(own[:index]) == outer:
                    return g.reshape(self.value, own), index
        if place == len(self.order) - 1 or outer * length == self.value.size:
            return g.reshape(self.value, (1, *grid(outer), length)), 3
        return g.reshape(self.value, (1, outer, length, -1)), 2

    def permuted(self, dims: Sequence[int]) -> View:
        return View(self.value, tuple(self.shape[dim] for dim in dims), tuple(dims.index(a) for a in self.order))

    def reshaped(self, g: Builder, shape: Sequence[int]) -> View:
        groups = _groups(self.shape, shape)

        def place(group: tuple[list[int], list[int]]) -> int:
            """That of its innermost long axis, so that the channels stay innermost if they can."""
            long = min(8, max(self.shape[axis] for axis in group[0]))
            return max(self.order.index(axis) for axis in group[0] if self.shape[axis] >= long)

        groups.sort(key=place)
        units = [[axis for axis, length in enumerate(dims) if length == 1] for dims in (self.shape, shape)]
        old, new = ([*units[side], *(axis for group in groups for axis in group[side])] for side in (0, 1))
        return View(self.ordered(g, old).value, tuple(shape), tuple(new))


def _groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements."""
    groups: list[tuple[list[int], list[int]]] = []
    pending = [[axis for axis, length in enumerate(dims) if length > 1] for dims in (old, new)]
    sizes = [1, 1]
    while pending[0] or pending[1]:
        if sizes[0] == sizes[1]:
            groups.append(([], []))
        side = int(sizes[0] > sizes[1])
        groups[-1][side].append(pending[side].pop(0))
        sizes[side] *= (old, new)[side][groups[-1][side][-1]]
    return groups


def grid(rows: int) -> tuple[int, int]:
    """A height and width for rows that may lie anywhere.

    The MAC array takes up to four positions along the width at a time, and Vela saves memory by stripes of the height.
    """
    widths = (w for w in range(16, rows + 1) if rows % w == 0 and -w % 4 <= w / 32)
    width = next(widths, rows) if rows > _ONE_ROW else rows
    return rows // width, width


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))
