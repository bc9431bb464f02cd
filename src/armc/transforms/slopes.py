"""PReLU with slopes above 1 in two passes of the elementwise unit, where the general form takes four."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import shared_layers
from armc.graph.driver import run_passes
from armc.graph.primitives import VIEWS, WEIGHTED, axis_after, channel_axis, has, views_above
from armc.graph.symbol import aten, is_constant, shape_of, sole_user, tensor_of
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware
from armc.passes.folding import fold_into_producer
from armc.registry import Tally, transforms
from armc.transforms.editing import replace_node
from armc.transforms.thinning.groups import keeps_channels_apart, set_operand


def _is_half(node: Any, bounds: tuple[int | None, int | None]) -> bool:
    return node.target is aten.clamp.default and node.args[1:] == bounds and sole_user(node) is not None


def _prelu(total: Any) -> tuple[Node, Tensor] | None:
    """x and the slopes, if a sum is `clamp(x, min=0) + clamp(x, max=0) * slopes` with a slope for each channel."""
    above, product = total.args
    if not _is_half(above, (0, None)) or product.target is not aten.mul.Tensor or not sole_user(product):
        return None
    below, slopes = product.args
    if not _is_half(below, (None, 0)) or below.args[0] is not above.args[0] or not is_constant(slopes):
        return None
    is_per_channel = shape_of(slopes)[1:2] == (slopes.meta["val"].numel(),) == shape_of(above)[1:2]
    return (above.args[0], slopes.meta["val"]) if is_per_channel else None


def _readers(node: Node, axis: int | None) -> list[Any] | None:
    """The layers that read a tensor, if only they do, and a channel's sign reaches them unchanged."""
    layers = []
    for user in node.users:
        if user.target in WEIGHTED and channel_axis(user) == axis:
            layers.append(user)
            continue
        if axis is None or len(user.all_input_nodes) > 1:
            return None
        is_odd = has(user, "linear") or (user.target is aten.constant_pad_nd.default and user.args[2] == 0)
        if user.target not in VIEWS and not (is_odd and keeps_channels_apart(user, axis)):
            return None
        if (further := _readers(user, axis_after(user, axis) if user.target in VIEWS else axis)) is None:
            return None
        layers += further
    return layers


def _negate(total: Node, x: Node, slopes: Tensor, shared: set[Node]) -> Node | None:
    readers, writer = _readers(total, 1), views_above(x.args[0] if x.target in VIEWS else x)[0]  # type: ignore[arg-type]
    readers = [] if readers is None or shared.intersection(readers) else readers
    if not readers and (writer.target not in WEIGHTED or len(x.users) > 2 or writer in shared):
        return None
    signs = torch.where(slopes > 1, -1.0, 1.0)
    for layer in readers:
        weight = layer.args[1].meta["val"]
        groups = signs.numel() // weight.shape[1]
        columns = signs.reshape(groups, 1, -1, *[1] * (weight.dim() - 2))
        set_operand(layer, layer.args[1], (weight.unflatten(0, (groups, -1)) * columns).flatten(0, 1))

    def build() -> Tensor:
        turned = tensor_of(x) * signs
        larger = torch.maximum(turned, turned * slopes)
        return larger if readers else larger * signs

    return replace_node(total, build)


@transforms(needs=("free weights", "no training"))
def negate_steep_channels(graph: Graph, calibration: Calibration, hardware: Hardware) -> list[Node]:
    """prelu(x) with slopes above 1 -> maximum(x, slope * x), with those channels negated in the weights beside it"""
    # For such a slope, prelu(x) = minimum(x, slope * x) = -maximum(-x, slope * -x).
    sums = [node for node in graph.find_nodes(op="call_function", target=aten.add.Tensor) if _prelu(node)]
    shared, changed = shared_layers(graph) if sums else set(), []
    for total in sums:
        if (found := _prelu(total)) and (new := _negate(total, *found, shared)):
            changed.append(new)
    if changed:
        run_passes(graph, [fold_into_producer], Tally())
    return changed
