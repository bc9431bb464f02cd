"""Makes a graph take a camera's own pixels, with the mean and std of its training inside it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from armc.graph.network import Network, Port
from armc.graph.primitives import shrunk
from armc.graph.symbol import arguments, aten, call_like, inputs_of, is_float, shape_of
from armc.measure.calibration import Calibration
from armc.tosa.ir import Encoding
from armc.transforms.editing import replace_node
from armc.transforms.features.folding import Affine, substitute

_LEVELS = 255
_STORED_BLACK = -128
_ROUNDING = 1e-5  # of float32, in levels
_PIXELS_AS_ONE = (4, 5, 3, 2, 1)  # the NPU takes 16 channels at a time, and a picture has 3


class Normalization(NamedTuple):
    """The model's value is `(pixel / 255 - mean) / std`."""

    input: str
    axis: int  # of the channels, counted from the end
    mean: Sequence[float]
    std: Sequence[float]


def take_pixels(
    network: Network, calibration: Calibration, *, pictures: Sequence[Normalization]
) -> tuple[Network, list[Node]]:
    """a normalised picture -> int8 `pixel - 128`, channels last

    The graph gets `pixel - middle`, where `middle` is the whole level nearest to the mean. So a layer's own padding,
    which is the zero point, is as near to the model's as one value for all channels can be.
    """
    ports, changed = list(network.inputs), []
    for picture in pictures:
        place = next((place for place, port in enumerate(ports) if port.name == picture.input), None)
        if place is None:  # it belongs to another partition
            continue
        node = inputs_of(network.graph)[place]
        axes = list(range(len(shape_of(node))))
        axes.append(axes.pop(picture.axis))
        node.meta["fixed_order"] = tuple(axes)
        if not is_float(node):  # uint8 is stored as pixel - 128 anyway
            continue
        mean, std = (_along(values, picture.axis, node) * _LEVELS for values in (picture.mean, picture.std))
        middle = round(mean.mean().clamp(0, _LEVELS).item())
        affine = Affine(shrunk(1 / std), shrunk((middle - mean).round(decimals=6) / std))
        node.meta["fixed_encoding"] = Encoding(torch.int8, 1.0, middle + _STORED_BLACK)
        before = set(network.graph.nodes)
        substitute(node, affine)
        for restored in [x for x in network.graph.nodes if x not in before and x.target is aten.add.Tensor]:
            _pad_before_restoring(restored)
        ports[place] = Port(picture.input, *affine)
        changed.append(node)
    return replace(network, inputs=ports), changed


def _along(values: Sequence[float], axis: int, node: Node) -> Tensor:
    shape = [1] * len(shape_of(node))
    shape[axis] = -1
    return torch.tensor(values, dtype=torch.float64).reshape(shape)


def _pad_before_restoring(restored: Any) -> None:
    """pad(x * gain + offset) -> pad(x), with the gain and offset in the layer behind it"""
    source, offset = arguments(restored)
    gain = torch.ones(())
    if source.node.target is aten.mul.Tensor:
        source, gain = arguments(source.node)
    gain, offset = (shrunk(part.expand(source.shape)) for part in (gain, offset))
    shift = shrunk(offset / gain)
    # Within half a level, the padding rounds to the zero point, so the layer pads by itself and it costs nothing.
    is_near = shift.numel() == 1 and abs(shift.item()) <= 0.5 + _ROUNDING
    varies = [max(lengths) > 1 for lengths in zip(gain.shape, offset.shape, strict=True)]
    for user in list(restored.users):
        pad = _own_padding(user) if user.target is aten.conv2d.default and any(user.args[4]) else user
        if pad.target is not aten.constant_pad_nd.default or pad.args[2]:
            continue
        amounts: Any = pad.args[1]
        if any(amount and varies[-1 - at // 2] for at, amount in enumerate(amounts)):
            continue
        if is_near:
            build = partial(aten.constant_pad_nd.default, source, amounts, -round(shift.item(), 4))
            left = Affine(gain.double(), offset.double())
        else:
            build = partial(_shifted_and_padded, source, shift, amounts)
            left = Affine(gain.double(), torch.zeros_like(gain).double())
        substitute(replace_node(pad, build), left)


def _own_padding(layer: Any) -> Node:
    """Takes a convolution's padding out of it, without the end that no window reaches."""
    x, weight, bias, stride, padding, dilation, groups = arguments(layer)
    amounts = []
    for axis in (-1, -2):
        reach = (shape_of(layer)[axis] - 1) * stride[axis] + (weight.shape[axis] - 1) * dilation[axis] + 1
        amounts += [padding[axis], max(reach - x.shape[axis] - padding[axis], 0)]

    def build() -> Tensor:
        return call_like(
            layer, aten.constant_pad_nd.default(x, amounts, 0.0), weight, bias, stride, [0, 0], dilation, groups
        )

    return replace_node(layer, build).all_input_nodes[0]


def _shifted_and_padded(x: Tensor, shift: Tensor, amounts: Sequence[int]) -> Tensor:
    return aten.constant_pad_nd.default(_shifted(x, shift), amounts, 0.0)


def _shifted(x: Tensor, shift: Tensor) -> Tensor:
    """`x + shift` in one pass. The NPU pads all channels alike, so unequal means have to come off first."""
    axes = [axis for axis, length in enumerate(shift.shape) if length > 1]
    if len(axes) != 1:
        return x + shift
    pixels = x.movedim(axes[0], -1)
    width, channels = pixels.shape[-2:]
    count = next(count for count in _PIXELS_AS_ONE if width % count == 0)
    cells, shifts = pixels.reshape(1, -1, width // count, count * channels), shift.flatten().repeat(count)
    # Vela cascades a depthwise convolution with the layers behind it, so unlike an addition it takes no more SRAM.
    ones = torch.ones(len(shifts), 1, 1, 1)
    result = torch.conv2d(cells.movedim(-1, 1), ones, shifts, groups=len(shifts)).movedim(1, -1)
    return result.reshape(pixels.shape).movedim(-1, axes[0])
