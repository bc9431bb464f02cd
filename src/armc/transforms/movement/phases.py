"""Puts strided slices of an image into the strides of the convolution before or after them.

A convolution steps over pixels for nothing, where a strided slice or a space-to-depth is a copy in short bursts.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import shared_layers
from armc.graph.formulas import lookup
from armc.graph.primitives import VIEWS, axis_after, is_depthwise
from armc.graph.symbol import arguments, aten, call_like, shape_of, sole_user, tensor_of
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware
from armc.registry import transforms
from armc.transforms.editing import replace_node
from armc.transforms.movement.tracing import is_move, trace

_MOST_ZEROS = 4  # times as many weights, if the slices leave out pixels or channels between those that they take
_MAX_KERNEL, _MAX_STEP = 64, 3  # beyond them the NPU has no such convolution


class _Phases:
    """An image whose channel c holds `source[channels[c], offsets[c] + steps * (row, column)]`."""

    def __init__(self, source: Node, shape: tuple[int, ...], positions: Tensor) -> None:
        self.source, self.size = source, positions.shape[2:]
        self.shape = shape
        batch, channels, *pixels = torch.unravel_index(positions.long(), shape)
        self.channels = channels[0, :, 0, 0]
        self.offsets = torch.stack([each[0, :, 0, 0] for each in pixels])  # for rows and for columns
        ahead = [pixels[0][0, 0, :, 0], pixels[1][0, 0, 0]]
        self.steps = [int(each[1] - each[0]) if len(each) > 1 else 1 for each in ahead]
        rows, columns = (step * torch.arange(length) for step, length in zip(self.steps, self.size, strict=True))
        expected = [
            torch.arange(len(positions))[:, None, None, None],
            self.channels[:, None, None],
            self.offsets[0, :, None, None] + rows[:, None],
            self.offsets[1, :, None, None] + columns,
        ]
        found = zip((batch, channels, *pixels), expected, strict=True)
        self.holds = min(self.steps) > 0 and all(bool((a == b).all()) for a, b in found)


def _phases_of(x: Node) -> _Phases | None:
    traced = trace(x) if is_move(x) else None
    if traced is None or len(traced.sources) > 1:
        return None
    shape = shape_of(traced.sources[0])
    shape = (*shape[:2], 1, shape[2]) if len(shape) == 3 else shape
    if len(shape) != 4 or shape[0] != len(traced.positions):
        return None
    phases = _Phases(traced.sources[0], shape, traced.positions)
    spread = phases.offsets.amax(1) - phases.offsets.amin(1)
    is_within_a_step = bool((spread < torch.tensor(phases.steps)).all())
    return phases if phases.holds and max(phases.steps) > 1 and is_within_a_step else None


def _spread_weight(layer: Any, phases: _Phases) -> tuple[Tensor, list[int]]:
    """The layer's weights on the source's own pixels, and their dilation."""
    weight, places, dilations = layer.args[1].meta["val"], [], []
    for axis in (0, 1):
        taps = torch.arange(weight.shape[2 + axis]) * layer.args[5][axis] * phases.steps[axis]
        place = (phases.offsets[axis] - phases.offsets[axis].min())[:, None] + taps
        dilations.append(math.gcd(*place.unique().tolist()) or 1)
        places.append(place // dilations[-1])
    if is_depthwise(layer):
        return weight, dilations
    spread = weight.new_zeros(phases.shape[1], *(int(place.max()) + 1 for place in places), len(weight))
    indices = (phases.channels[:, None, None], places[0][:, :, None], places[1][:, None])
    return spread.index_put_(indices, weight.movedim(0, -1), accumulate=True).movedim(-1, 0).contiguous(), dilations


def _on_source(layer: Any, phases: _Phases, weight: Tensor, dilations: list[int]) -> Tensor:
    x, (_, _, bias, stride, padding, _, groups) = tensor_of(phases.source), arguments(layer)
    x = x if x.dim() == 4 else aten.reshape.default(x, phases.shape)
    for axis, step in enumerate(phases.steps):
        # What lies outside the slices must not take the place of the layer's padding.
        start = int(phases.offsets[axis].min())
        end = min(start + step * phases.size[axis], phases.shape[2 + axis])
        x = x if end - start == x.shape[2 + axis] else aten.slice(x, 2 + axis, start, end, 1)
    stride, padding = ([a * b for a, b in zip(each, phases.steps, strict=True)] for each in (stride, padding))
    return call_like(layer, x, weight, bias, stride, padding, dilations, groups)


def _fold_into_reader(layer: Any) -> Node | None:
    if (phases := _phases_of(layer.args[0])) is None:
        return None
    if layer.args[6] > 1:
        is_in_order = torch.equal(phases.channels, torch.arange(phases.shape[1]))
        if not (is_depthwise(layer) and is_in_order and bool((phases.offsets == phases.offsets[:, :1]).all())):
            return None
    weight, dilations = _spread_weight(layer, phases)
    if weight.numel() > _MOST_ZEROS * layer.args[1].meta["val"].numel() or max(weight.shape[2:]) > _MAX_KERNEL:
        return None
    if max(dilations) >= _MAX_STEP or (layer.args[6] > 1 and max(layer.args[3]) * max(phases.steps) > _MAX_STEP):
        return None
    return replace_node(layer, partial(_on_source, layer, phases, weight, dilations))


def _strided(node: Any, axis: int, start: int, step: int, shape: tuple[int, ...]) -> Tensor:
    """Every `step`th row or column of a convolution, and what is made of it pixel by pixel."""
    x, *rest = arguments(node)
    if node.target is aten.reshape.default:
        old = next(old for old in range(x.dim()) if axis_after(node, old) == axis)
        narrowed = (*x.shape[:old], shape[axis], *x.shape[old + 1 :])
        return call_like(node, _strided(node.args[0], old, start, step, narrowed), list(shape))
    if node.target is not aten.conv2d.default:
        return call_like(node, _strided(node.args[0], axis, start, step, shape), *rest)
    weight, bias, stride, padding, dilation, groups = rest
    stride, padding, side = list(stride), list(padding), axis - 2
    first = start * stride[side] - padding[side]
    stride[side], padding[side] = stride[side] * step, 0
    end = first + (shape[axis] - 1) * stride[side] + (weight.shape[axis] - 1) * dilation[side] + 1
    amounts = [*[0, 0] * (3 - axis), max(-first, 0), max(end - x.shape[axis], 0)]
    window = max(first, 0), min(end, x.shape[axis])
    x = x if window == (0, x.shape[axis]) else aten.slice(x, axis, *window, 1)
    x = aten.constant_pad_nd(x, amounts, 0) if any(amounts) else x
    return call_like(node, x, weight, bias, stride, padding, dilation, groups)


def _fold_into_writer(node: Any) -> Node | None:
    layer, axis, start, _, step = node.args
    place: int | None = axis
    while sole_user(layer) and layer.target in (aten.clamp.default, lookup, aten.reshape.default):
        if layer.target in VIEWS:
            axes = range(len(shape_of(layer.args[0])))
            place = next((old for old in axes if axis_after(layer, old) == place), -1)
        layer = layer.args[0]
    if layer.target is not aten.conv2d.default or not sole_user(layer) or place not in (2, 3):
        return None
    if layer.args[3][place - 2] * step > _MAX_STEP or layer.args[4][place - 2] >= shape_of(layer.args[1])[place]:
        return None
    return replace_node(node, partial(_strided, node.args[0], axis, start, step, shape_of(node)))


@transforms(needs=("free weights", "no training"))
def fold_strided_slices(graph: Graph, calibration: Calibration, hardware: Hardware) -> list[Node]:
    """space-to-depth or a strided slice, before or after a convolution -> a convolution with a larger stride"""
    slices = [node for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor) if node.args[4] != 1]
    changed = list(filter(None, map(_fold_into_writer, slices)))
    layers, shared = graph.find_nodes(op="call_function", target=aten.conv2d.default), shared_layers(graph)
    return [*changed, *filter(None, (_fold_into_reader(layer) for layer in layers if layer not in shared))]
