"""The lowest and highest element that an integer value can have, whatever the graph's inputs are."""

import itertools
import operator
from collections.abc import Callable

import torch

from armc.tosa.ir import INT32, Value

Interval = tuple[int, int]

# Each is monotonic in each operand, so its extremes lie at the corners.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
    "MAXIMUM": max,
    "MINIMUM": min,
    "LOGICAL_LEFT_SHIFT": lambda x, count: x << min(max(count, 0), 31),
    "ARITHMETIC_RIGHT_SHIFT": lambda x, count: x >> min(max(count, 0), 31),
}
_MOVING = ("RESHAPE", "TRANSPOSE", "SLICE", "CONCAT", "TILE", "REVERSE", "REDUCE_MAX", "IDENTITY")


def within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class Bounds:
    """Remembers its answers, which stay true while passes keep every integer."""

    def __init__(self) -> None:
        self.known: dict[Value, Interval] = {}

    def __call__(self, value: Value) -> Interval:
        pending = [value]
        while value not in self.known:
            last = pending[-1]
            missing = [x for x in last.inputs if x not in self.known] if last.dtype is torch.int32 else []
            if missing:
                pending += missing
            else:
                self.known[pending.pop()] = self._of(last)
        return self.known[value]

    def pass_on(self, old: Value, new: Value) -> None:
        """What is known of a value holds for its replacement, where the operators may no longer show it."""
        if old.dtype is new.dtype is torch.int32:
            (low, high), (new_low, new_high) = self(old), self(new)
            self.known[new] = max(low, new_low), min(high, new_high)

    def _of(self, value: Value) -> Interval:
        if "bounds" in value.attrs:  # beyond them the graph has no defined result
            return value.attrs["bounds"]
        if value.dtype.is_floating_point:
            return INT32.limits
        if value.is_constant:
            return int(value.data.min()), int(value.data.max())
        if value.dtype is torch.bool:
            return 0, 1
        if value.dtype is not torch.int32:
            return value.encoding.limits
        exact = _exact(value, [self.known[x] for x in value.inputs])
        return exact if within(exact, INT32.limits) else INT32.limits


def _rounded_shift(x: int, count: int) -> int:
    return (_MONOTONIC["ARITHMETIC_RIGHT_SHIFT"](2 * x, count) + 1) >> 1


def _exact(value: Value, operands: list[Interval]) -> Interval:
    """The bounds of an int32 result, if nothing overflows."""
    if value.op in _MONOTONIC:
        function = _rounded_shift if value.attrs.get("round") else _MONOTONIC[value.op]
        corners = list(itertools.starmap(function, itertools.product(*operands)))
        return min(corners), max(corners)
    if value.op in _MOVING:
        return min(low for low, _ in operands), max(high for _, high in operands)
    match value.op:
        case "RESCALE":
            factors = torch.ldexp(value.attrs["multiplier"].double(), -value.attrs["shift"].double())
            ends = (torch.tensor(operands[0], dtype=torch.float64) - value.attrs["input_zp"]) * factors[:, None]
            return int(ends.min().floor()), int(ends.max().ceil())
        case "REDUCE_SUM":
            count = value.inputs[0].size // value.size
            return operands[0][0] * count, operands[0][1] * count
        case "ARGMAX":
            return 0, value.inputs[0].size // value.size - 1
        case "CAST" | "GATHER":
            return operands[0]
        case "CLZ":
            return 0, 32
    return INT32.limits
