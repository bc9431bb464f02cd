"""Which elements of a tensor may be given ranges of their own."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_arg

from armc.graph.primitives import ARITHMETIC, WEIGHTED, channel_axis, has
from armc.graph.symbol import aten, is_constant, shape_of

_DEPTH = 16


def labels_of(node: Any, depth: int = _DEPTH) -> Tensor:
    """Elements with one label have to share a range.

    The columns of a layer each vary about as the samples show. After a softmax, a sigmoid or a ReLU that is not so:
    a class that is silent on the samples may be loud later, so what such a function gives has one label.
    """
    shape = shape_of(node)
    if is_constant(node):
        return node.meta["val"].unique(return_inverse=True)[1]
    if node.target in WEIGHTED:
        axis = channel_axis(node)
        return torch.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1)).expand(shape)
    if depth and node.target is aten.cat.default:
        pieces = [labels_of(x, depth - 1) for x in node.args[0]]
        return torch.cat([piece * len(pieces) + index for index, piece in enumerate(pieces)], node.args[1])
    if depth and has(node, "moves") and len(node.all_input_nodes) == 1:
        return node.target(*map_arg(node.args, lambda x: labels_of(x, depth - 1)))
    if depth and node.target in ARITHMETIC:
        first, second = (labels_of(x, depth // 2 if len(_variables(node)) > 1 else depth - 1) for x in node.args[:2])
        return (first * (second.max() + 1) + second).unique(return_inverse=True)[1].expand(shape)
    return torch.zeros(shape, dtype=torch.long)


def _variables(node: Any) -> list[Any]:
    return [x for x in node.all_input_nodes if not is_constant(x)]
