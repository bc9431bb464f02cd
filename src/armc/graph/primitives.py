"""The operators at which decomposition stops."""

import math
from typing import Any

from torch import Tensor
from torch.fx import Node

from armc.graph.symbol import aten, shape_of, sole_user

# A mask's stand-in for infinity. It is finite so that differences of masked values are not NaN.
HUGE = 1e30

WEIGHTED = (aten.conv2d.default, aten.linear.default)
FUNCTIONS = tuple(
    getattr(aten, name).default
    for name in "abs ceil cos erf exp floor log reciprocal rsqrt sigmoid sin tanh".split()  # noqa: SIM905
)
ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)
EXTREMES = (aten.maximum.default, aten.minimum.default)
COMPARISONS = (aten.eq.Tensor, aten.gt.Tensor, aten.ge.Tensor)
LOGIC = (aten.logical_and.default, aten.logical_or.default, aten.logical_xor.default)
INTEGER_ONLY = (
    *(aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_xor.Tensor),
    *(aten.bitwise_left_shift.Tensor, aten.bitwise_right_shift.Tensor, aten.div.Tensor_mode),
)
BROADCASTING = (*ARITHMETIC, *EXTREMES, *COMPARISONS, *LOGIC, *INTEGER_ONLY, aten.where.self)
POINTWISE = (*FUNCTIONS, *BROADCASTING, aten.clamp.default, aten.logical_not.default, aten._to_copy.default)
VIEWS = (aten.reshape.default, aten.permute.default)
RESAMPLING = (aten.max_pool2d.default, aten.upsample_nearest2d.default, aten.upsample_bilinear2d.default)
MOVEMENT = (
    *VIEWS,
    *(aten.slice.Tensor, aten.cat.default, aten.constant_pad_nd.default, aten.expand.default, aten.flip.default),
    *(aten.index_select.default, aten.upsample_nearest2d.default),
)
PRIMITIVES = frozenset(
    (
        *WEIGHTED,
        *POINTWISE,
        *MOVEMENT,
        *RESAMPLING,
        *(aten.bmm.default, aten.sum.dim_IntList, aten.amax.default, aten.argmax.default, aten.softmax.int),
    )
)


def channel_axis(node: Node) -> int:
    """Of the input and output of a convolution or linear layer."""
    return 1 if node.target is aten.conv2d.default else node.meta["val"].dim() - 1


def is_depthwise(node: Any) -> bool:
    return node.target is aten.conv2d.default and shape_of(node.args[0])[1] == node.args[6] == shape_of(node)[1] > 1


def is_square(node: Node) -> bool:
    return node.target is aten.mul.Tensor and node.args[0] is node.args[1]


def axis_after(view: Any, axis: int) -> int | None:
    """Where a reshape or permute puts an axis of its input, if it keeps it whole."""
    if view.target is aten.permute.default:
        return view.args[1].index(axis)
    old, new = shape_of(view.args[0]), shape_of(view)
    place = math.prod(old[:axis]), old[axis]
    return next((index for index, length in enumerate(new) if (math.prod(new[:index]), length) == place), None)


def views_above(node: Node) -> tuple[Node, list[Node]]:
    """What `node` is a private view of, and the views that lead back to it."""
    views: list[Node] = []
    while node.target in VIEWS and sole_user(node):
        views.append(node)
        node = node.args[0]  # type: ignore[assignment]
    return node, views


def shrunk(constant: Tensor) -> Tensor:
    """A constant with length 1 along every axis on which it does not vary."""
    for dim in range(constant.dim()):
        first = constant.narrow(dim, 0, min(1, constant.shape[dim]))
        if constant.stride(dim) == 0 or bool((constant == first).all()):
            constant = first
    return constant
