"""The operators at which decomposition stops, and what the passes may assume about each."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from torch.fx import Node

from armc.graph.symbol import aten, shape_of, sole_user

# A mask's stand-in for infinity. It is finite so that differences of masked values are not NaN.
HUGE = 1e30

Family = Literal[
    "weighted", "function", "arithmetic", "extreme", "comparison", "logic", "integer", "view", "resampling", "other"
]
Property = Literal[
    "pointwise",  # an element of the result depends only on the operands' elements in its own place
    "moves",  # it rearranges elements without looking at them
    "selects",  # each element of the result is one of the operands', or padding
    "keeps scale",  # the result stays within the range of the operands and the padding
    "homogeneous",  # a positive factor on all float operands comes out as the same factor
    "linear",  # the result for a sum of operands is the sum of the results
    "channelwise",  # it treats each channel of an image on its own, and all alike
]


@dataclass(frozen=True)
class Primitive:
    op: Any
    family: Family = "other"
    properties: tuple[Property, ...] = ()


_SELECTS: tuple[Property, ...] = ("selects", "keeps scale", "homogeneous")
_MOVES: tuple[Property, ...] = ("moves", "linear", *_SELECTS)
_RECORDS = (
    Primitive(aten.conv2d.default, "weighted"),
    Primitive(aten.linear.default, "weighted"),
    Primitive(aten.bmm.default),
    Primitive(aten.softmax.int),
    Primitive(aten.abs.default, "function", ("pointwise", "homogeneous")),
    Primitive(aten.ceil.default, "function", ("pointwise",)),
    Primitive(aten.cos.default, "function", ("pointwise",)),
    Primitive(aten.erf.default, "function", ("pointwise",)),
    Primitive(aten.exp.default, "function", ("pointwise",)),
    Primitive(aten.floor.default, "function", ("pointwise",)),
    Primitive(aten.log.default, "function", ("pointwise",)),
    Primitive(aten.reciprocal.default, "function", ("pointwise",)),
    Primitive(aten.rsqrt.default, "function", ("pointwise",)),
    Primitive(aten.sigmoid.default, "function", ("pointwise",)),
    Primitive(aten.sin.default, "function", ("pointwise",)),
    Primitive(aten.tanh.default, "function", ("pointwise",)),
    Primitive(aten.add.Tensor, "arithmetic", ("pointwise", "homogeneous", "linear")),
    Primitive(aten.sub.Tensor, "arithmetic", ("pointwise", "homogeneous", "linear")),
    Primitive(aten.mul.Tensor, "arithmetic", ("pointwise",)),
    Primitive(aten.maximum.default, "extreme", ("pointwise", *_SELECTS)),
    Primitive(aten.minimum.default, "extreme", ("pointwise", *_SELECTS)),
    Primitive(aten.eq.Tensor, "comparison", ("pointwise",)),
    Primitive(aten.gt.Tensor, "comparison", ("pointwise",)),
    Primitive(aten.ge.Tensor, "comparison", ("pointwise",)),
    Primitive(aten.logical_and.default, "logic", ("pointwise",)),
    Primitive(aten.logical_or.default, "logic", ("pointwise",)),
    Primitive(aten.logical_xor.default, "logic", ("pointwise",)),
    Primitive(aten.logical_not.default, "other", ("pointwise",)),
    Primitive(aten.bitwise_and.Tensor, "integer", ("pointwise",)),
    Primitive(aten.bitwise_or.Tensor, "integer", ("pointwise",)),
    Primitive(aten.bitwise_xor.Tensor, "integer", ("pointwise",)),
    Primitive(aten.bitwise_left_shift.Tensor, "integer", ("pointwise",)),
    Primitive(aten.bitwise_right_shift.Tensor, "integer", ("pointwise",)),
    Primitive(aten.div.Tensor_mode, "integer", ("pointwise",)),
    Primitive(aten.where.self, "other", ("pointwise", "keeps scale")),
    Primitive(aten.clamp.default, "other", ("pointwise",)),
    Primitive(aten._to_copy.default, "other", ("pointwise",)),
    Primitive(aten.reshape.default, "view", _MOVES),
    Primitive(aten.permute.default, "view", _MOVES),
    Primitive(aten.slice.Tensor, "other", _MOVES),
    Primitive(aten.cat.default, "other", _MOVES),
    Primitive(aten.constant_pad_nd.default, "other", ("moves", "selects", "keeps scale")),
    Primitive(aten.expand.default, "other", _MOVES),
    Primitive(aten.flip.default, "other", _MOVES),
    Primitive(aten.index_select.default, "other", _MOVES),
    Primitive(aten.max_pool2d.default, "resampling", ("channelwise", *_SELECTS)),
    Primitive(aten.upsample_nearest2d.default, "resampling", ("channelwise", *_MOVES)),
    Primitive(aten.upsample_bilinear2d.default, "resampling", ("channelwise", "keeps scale", "homogeneous", "linear")),
    Primitive(aten.sum.dim_IntList, "other", ("homogeneous", "linear")),
    Primitive(aten.amax.default, "other", _SELECTS),
    Primitive(aten.argmax.default),
)
PRIMITIVES = {primitive.op: primitive for primitive in _RECORDS}


def having(wanted: Property) -> tuple[Any, ...]:
    return tuple(primitive.op for primitive in _RECORDS if wanted in primitive.properties)


def has(node: Node, wanted: Property) -> bool:
    return node.target in PRIMITIVES and wanted in PRIMITIVES[node.target].properties


def _family(name: Family) -> tuple[Any, ...]:
    return tuple(primitive.op for primitive in _RECORDS if primitive.family == name)


WEIGHTED = _family("weighted")
FUNCTIONS = _family("function")
ARITHMETIC = _family("arithmetic")
EXTREMES = _family("extreme")
COMPARISONS = _family("comparison")
LOGIC = _family("logic")
INTEGER_ONLY = _family("integer")
VIEWS = _family("view")
RESAMPLING = _family("resampling")
POINTWISE = having("pointwise")
MOVEMENT = having("moves")
BROADCASTING = (*ARITHMETIC, *EXTREMES, *COMPARISONS, *LOGIC, *INTEGER_ONLY, aten.where.self)


def channel_axis(node: Node) -> int:
    """Of the input and output of a convolution or linear layer."""
    return 1 if node.target is aten.conv2d.default else node.meta["val"].dim() - 1


def is_depthwise(node: Any) -> bool:
    return node.target is aten.conv2d.default and shape_of(node.args[0])[1] == node.args[6] == shape_of(node)[1] > 1


def is_square(node: Node) -> bool:
    return node.target is aten.mul.Tensor and node.args[0] is node.args[1]


def is_below_maximum(node: Any) -> bool:
    """Whether `node` is x - max(x), with which a softmax begins."""
    return node.target is aten.sub.Tensor and getattr(node.args[1], "target", None) is aten.amax.default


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
