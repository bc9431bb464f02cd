"""Cancels the transposes around the convolutions of a channels-last model.

Lowering moves no data for them either way, but the passes find more in a graph that is written channels first.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from armc.graph.driver import run_passes
from armc.graph.given import OPS
from armc.graph.symbol import aten, call, inputs_of, is_constant, shape_of, tensor_of
from armc.registry import Pass, Tally
from armc.torch_compat import (
    name_of,
)

_FIRST, _LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_POINTWISE = (OPS.quantize_per_tensor.default, OPS.dequantize_per_tensor.default, aten.hardswish.default)
_ALONG_ONE_AXIS = (aten.cat.default, aten.slice.Tensor, aten.softmax.int)
_REARRANGING = (aten.permute.default, aten.reshape.default, aten.transpose.int, aten.movedim.int)
_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default)


def channels_first(x: Tensor) -> Tensor:
    return x.movedim(-1, 1) if x.dim() != 4 else x.permute(_FIRST)


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1) if x.dim() != 4 else x.permute(_LAST)


def cancel_transposes(graph: Graph) -> None:
    run_passes(graph, [Pass("cancel-transposes", "aten", (), _sink)], Tally())


def _permutes(node: Node, order: tuple[int, ...]) -> bool:
    return node.target is aten.permute.default and tuple(node.args[1]) == order  # type: ignore[arg-type]


def _as_first(node: Any) -> Tensor:
    if _permutes(node, _LAST):
        return tensor_of(node.args[0])
    x = tensor_of(node)
    if x.dim() == 0 or (is_constant(node) and x.numel() == 1):
        return x
    return (x if x.dim() == 4 else x.reshape(*[1] * (4 - x.dim()), *x.shape)).permute(_FIRST)


def _sink(node: Any) -> Tensor | None:
    """op(channels_last(x)) -> channels_last(op(x))"""
    op, operands = node.target, node.all_input_nodes
    if not any(_permutes(x, _LAST) for x in operands) or not isinstance(node.meta["val"], Tensor):
        return None
    if _permutes(node, _FIRST):
        return _as_first(operands[0])
    if op in _REDUCTIONS and node.args[1]:
        axes = [_LAST[axis] for axis in node.args[1]]
        y = channels_last(op(_as_first(operands[0]), axes, True, **node.kwargs))
        return y if y.shape == shape_of(node) else y.reshape(shape_of(node))
    is_pointwise = op in _POINTWISE or torch.Tag.pointwise in getattr(op, "tags", ())
    if len(shape_of(node)) != 4 or not (is_pointwise or op in (*_ALONG_ONE_AXIS, aten.constant_pad_nd.default)):
        return None
    args = list(map_arg(node.args, _as_first))
    if op in _ALONG_ONE_AXIS:
        args[1] = _LAST[args[1]]
    if op is aten.constant_pad_nd.default:  # the amounts come in pairs, from the last axis on
        amounts = [*args[1], *[0] * (8 - len(args[1]))]
        args[1] = [*amounts[2:6], *amounts[:2], *amounts[6:]]
    return channels_last(call(node.graph, op, *args, **node.kwargs))


def convolves_channels_first(graph: Graph) -> bool:
    """Whether an input reaches a convolution with its axes as they are, so that the NPU wants them otherwise."""
    reached = {x for x in inputs_of(graph) if len(shape_of(x)) > 2}
    for node in graph.nodes:
        if node.target not in _REARRANGING and not reached.isdisjoint(node.all_input_nodes):
            if name_of(node.target).startswith("conv"):
                return True
            reached.add(node)
    return False


def keep_layout(graph: Graph) -> None:
    """Have the build store its inputs and outputs exactly as the file does."""
    for node in inputs_of(graph):
        node.meta["keeps_layout"] = True
