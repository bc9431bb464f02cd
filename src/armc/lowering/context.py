"""What a lowering rule works with, and how one is declared."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from armc.errors import CannotLowerError
from armc.graph.symbol import dtype_of, shape_of
from armc.lowering.view import View, grid
from armc.tosa.builder import Builder
from armc.tosa.ir import BOOL, INT32, Encoding, Shape, Value

Rule = Callable[..., View]
RULES: dict[Any, Rule] = {}

_NOT_FLOAT = {
    torch.bool: BOOL,
    torch.uint8: Encoding(torch.int8, 1.0, -128),
    torch.int8: Encoding(torch.int8),
    torch.int16: Encoding(torch.int16),
    torch.int32: INT32,
    torch.int64: INT32,
}


def lowers(*operators: Any) -> Callable[[Rule], Rule]:
    """Declare a rule. It gets the context, then the node's arguments with a view for each tensor."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


class Context(Builder):
    node: Node
    rounds_twice = False  # after a convolution, so that a TFLite file gives the integers of its own kernels

    def __init__(self, float_dtype: torch.dtype) -> None:
        super().__init__()
        self.float_encoding = Encoding(float_dtype)
        self.slack: dict[Node, float] = {}  # the steps by which a node's result may differ from the exact one

    def encoding_of(self, node: Node) -> Encoding:
        dtype = dtype_of(node)
        if dtype.is_floating_point:
            return node.meta.get("encoding", self.float_encoding)
        if dtype not in _NOT_FLOAT:
            raise CannotLowerError(f"TOSA has no {dtype}; use float32 or int32")
        return _NOT_FLOAT[dtype]

    @property
    def out(self) -> Encoding:
        return self.encoding_of(self.node)

    @property
    def shape(self) -> Shape:
        return shape_of(self.node)

    def result(self, value: Value, like: View) -> View:
        """The node's result, stored in the same order as `like`."""
        return View(value, self.shape, like.order)

    def converted(self, x: View) -> View:
        """In the encoding of the node's result."""
        if x.value.is_constant and x.value.dtype.is_floating_point:
            return View(self.constant(self.out.encode(x.value.data), self.out), x.shape, x.order)
        return View(self.requantize(x.value, self.out), x.shape, x.order)

    def as_int16(self, x: Value) -> Value:
        return x if x.dtype is torch.int16 else self.requantize(x, Encoding(torch.int16, x.encoding.step / 128))

    def same_width(self, *operands: Value) -> list[Value]:
        """The NPU reads both operands at one width."""
        width = max((x.dtype for x in operands if x.encoding.scale), key=lambda d: d.itemsize, default=None)
        if width is None:
            return list(operands)
        return [
            self._exact_scalar(x, width) if x.dtype.is_floating_point else x if x.dtype is width else self.as_int16(x)
            for x in operands
        ]

    def _exact_scalar(self, x: Value, dtype: torch.dtype) -> Value:
        encoding = Encoding(dtype, abs(x.data.item()) / torch.iinfo(dtype).max or 1.0)
        return self.constant(encoding.encode(x.data), encoding)

    def aligned(self, *operands: View) -> tuple[list[Value], View]:
        """Values of one rank that broadcast as the tensors do, and the view whose order they share."""
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        operands = tuple(x.reshaped(self, (1,) * (len(shape) - len(x.shape)) + x.shape) for x in operands)
        lead = max(operands, key=lambda x: (not x.value.is_constant, x.value.size))
        views = [x.ordered(self, lead.order) for x in operands]
        stored = [shape[axis] for axis in lead.order]
        # A reshape between two operators stops Vela from fusing and cascading them.
        kept = [x.value.shape for x in views if x.value.size == math.prod(shape) and not x.value.is_constant]
        for candidate in (*kept, _merged(stored, views)):
            shapes = [_broadcast_form(x.stored_shape, stored, candidate) for x in views]
            if None not in shapes:
                break
        return [self.reshape(x.value, new) for x, new in zip(views, shapes, strict=True)], lead  # type: ignore[arg-type]


def _broadcast_form(own: Shape, full: list[int], candidate: Shape) -> Shape | None:
    """The shape that broadcasts to `candidate` as `own` does to `full`, if there is one."""
    if list(own) == full:
        return candidate
    try:
        strides = torch.empty(own, device="meta").expand(full).view(candidate).stride()
    except RuntimeError:
        return None
    return tuple(length if stride else 1 for length, stride in zip(candidate, strides, strict=True))


def _merged(stored: list[int], views: list[View]) -> Shape:
    """As few axes as the broadcasts allow; each axis ahead of the last three costs an NPU operation per element."""
    axes = [axis for axis, length in enumerate(stored) if length > 1]
    runs = itertools.groupby(axes, lambda axis: [x.stored_shape[axis] > 1 for x in views])
    lengths = [math.prod(stored[axis] for axis in run) for _, run in runs]
    if len(lengths) == 2:
        lengths = [*grid(lengths[0]), lengths[1]]
    return (*[1] * (4 - len(lengths)), *lengths)
