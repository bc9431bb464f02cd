"""A layer that looks at one position at a time runs on the smaller side of a mean or an upsampling."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import mixes_channels
from armc.graph.formulas import lookup
from armc.graph.primitives import channel_axis
from armc.graph.symbol import arguments, aten, call_like, shape_of, sole_user
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware, elements
from armc.registry import transforms
from armc.transforms.editing import layer_under, replace_node


def _is_pointwise(layer: Any) -> bool:
    if not mixes_channels(layer, channel_axis(layer)):
        return False
    return layer.target is aten.linear.default or (
        shape_of(layer.args[1])[2:] == tuple(layer.args[3]) == (1, 1) and not any(layer.args[4])
    )


def _on_sums(layer: Any, shape: tuple[int, ...]) -> Tensor:
    x, weight, bias, *rest = arguments(layer)
    positions = [axis for axis in range(x.dim()) if axis != channel_axis(layer) and x.shape[axis] > 1]
    y = call_like(layer, x.sum(positions, True), weight, bias * (elements(layer) // len(bias)), *rest)
    return y if y.shape == shape else aten.reshape.default(y, shape)


def _sum_first(total: Any) -> Node | None:
    layer, axis = layer_under(total.args[0]) or (None, None)
    if layer is None or axis in total.args[1] or not _is_pointwise(layer):
        return None
    inputs, outputs = shape_of(layer.args[1])[1::-1]  # type: ignore[arg-type]
    is_whole = elements(total) == outputs < elements(layer)
    # Summing an input costs no more than writing and summing an output, unless there are far more of them.
    return (
        replace_node(total, partial(_on_sums, layer, shape_of(total))) if is_whole and inputs <= 8 * outputs else None
    )


def _before_resizing(node: Any, resize: Any) -> Tensor:
    x = arguments(resize)[0] if node.args[0] is resize else _before_resizing(node.args[0], resize)
    return call_like(node, x, *arguments(node)[1:])


def _resize_last(resize: Any) -> Node | None:
    last: Any = sole_user(resize)
    if (
        not last
        or last.target is not aten.conv2d.default
        or not _is_pointwise(last)
        or elements(last) > elements(resize)
    ):
        return None
    while (user := sole_user(last)) and user.target in (aten.clamp.default, lookup):
        if resize.target is aten.upsample_bilinear2d.default:
            return None  # the activation would stay behind, and its input be rounded on a wider range
        last = user
    return replace_node(last, lambda: call_like(resize, _before_resizing(last, resize), *resize.args[1:]))


@transforms(needs=("free weights", "no training"))
def move_layers_to_fewer_positions(graph: Graph, calibration: Calibration, hardware: Hardware) -> list[Node]:
    """mean(layer(x)) -> layer(mean(x)), and layer(upsample(x)) -> upsample(layer(x)), for a linear or 1x1 layer"""
    moves = {
        aten.sum.dim_IntList: _sum_first,
        aten.upsample_nearest2d.default: _resize_last,
        aten.upsample_bilinear2d.default: _resize_last,
    }
    nodes: list[Any] = [node for node in graph.nodes if node.target in moves and "fixed_encoding" not in node.meta]
    return list(filter(None, (moves[node.target](node) for node in nodes)))
