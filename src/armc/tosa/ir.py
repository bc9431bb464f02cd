"""The TOSA IR. Every operator has one result, so an operator and its value are one object."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from armc.errors import Origin

Shape = tuple[int, ...]
INT48 = torch.int64  # the accumulator of 16-bit operands; TOSA 1.0 has no 64-bit type


@dataclass(frozen=True)
class Encoding:
    """How a tensor's elements are stored. With a scale, q stands for `(q - zero_point) * scale`."""

    dtype: torch.dtype
    scale: float | None = None
    zero_point: int = 0

    @property
    def limits(self) -> tuple[int, int]:
        info = torch.iinfo(self.dtype)
        return info.min, info.max

    @property
    def step(self) -> float:
        return 1.0 if self.scale is None else self.scale

    def encode(self, x: torch.Tensor) -> torch.Tensor:
        if self.scale is None:
            return x.to(self.dtype)
        return (x.double() / self.scale).nan_to_num().round().add(self.zero_point).clamp(*self.limits).to(self.dtype)

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        """Encoded and decoded again, quickly."""
        low, high = (limit - self.zero_point for limit in self.limits)
        return (x / self.step).round_().clamp_(low, high).mul_(self.step)

    def decode(self, q: torch.Tensor) -> torch.Tensor:
        return q if self.scale is None else ((q.double() - self.zero_point) * self.scale).float()


BOOL, INT32 = Encoding(torch.bool), Encoding(torch.int32)


@dataclass(eq=False, repr=False)
class Value:
    """`attrs` holds TOSA's attributes and its compile-time operands, by their names in the specification."""

    op: str
    inputs: tuple[Value, ...]
    shape: Shape
    encoding: Encoding
    attrs: dict[str, Any] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)

    @property
    def dtype(self) -> torch.dtype:
        return self.encoding.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "CONST"

    @property
    def data(self) -> torch.Tensor:
        return self.attrs["values"]

    def __repr__(self) -> str:
        return f"{self.op} {str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def ancestors(outputs: Iterable[Value], stop: Iterable[Value] = ()) -> list[Value]:
    """The values that `outputs` depend on, producers first, without those in `stop` and what only they need."""
    order: list[Value] = []
    seen = set(stop)
    stack: list[tuple[Value | None, Iterator[Value]]] = [(None, iter(outputs))]
    while stack:
        value, operands = stack[-1]
        for operand in operands:
            if operand not in seen:
                seen.add(operand)
                stack.append((operand, iter(operand.inputs)))
                break
        else:
            stack.pop()
            if value is not None:
                order.append(value)
    return order


def count_readers(operators: Iterable[Value], outputs: Iterable[Value]) -> Counter[Value]:
    """How often each value is read; being an output counts."""
    return Counter([*(operand for value in operators for operand in value.inputs), *outputs])


@dataclass
class Graph:
    inputs: list[Value]
    outputs: list[Value]

    def operators(self) -> list[Value]:
        return ancestors(self.outputs, self.inputs)

    def readers(self) -> Counter[Value]:
        return count_readers(self.operators(), self.outputs)

    def users(self) -> dict[Value, list[Value]]:
        """The operators that read each value, once for each time that they do."""
        users = defaultdict(list)
        for value in self.operators():
            for operand in value.inputs:
                users[operand].append(value)
        return users

    def copy(self) -> Graph:
        twins = {x: Value("INPUT", (), x.shape, x.encoding, x.attrs, x.origin) for x in self.inputs}
        for old in self.operators():
            inputs = tuple(twins[operand] for operand in old.inputs)
            twins[old] = Value(old.op, inputs, old.shape, old.encoding, old.attrs, old.origin)
        return Graph([twins[x] for x in self.inputs], [twins[y] for y in self.outputs])

    def __str__(self) -> str:
        names = {value: f"%{index}" for index, value in enumerate([*self.inputs, *self.operators()])}
        lines = []
        for value, name in names.items():
            words = [names[operand] for operand in value.inputs]
            words += [f"{key}={text}" for key, attr in value.attrs.items() if (text := _brief(attr))]
            lines.append(f"{name} = {value!r}({', '.join(words)})  # {value.origin.layer}")
        return "\n".join([*lines, "return " + ", ".join(names[value] for value in self.outputs)])


def _brief(attr: object) -> str | None:
    if not isinstance(attr, torch.Tensor):
        return str(attr)
    return str(attr.item()) if attr.numel() == 1 else None
