"""Spreads the few huge channels of a transformer's residual stream over all, so that 8 bits can hold it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import mixes_channels, shared_layers, stream_of, transform
from armc.graph.primitives import WEIGHTED, is_square
from armc.graph.symbol import aten, shape_of
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware
from armc.registry import transforms

_LAYERS_PER_GAIN = 16  # a gain has to become a whole layer, which only a long stream makes up for


def _length_axis(node: Any) -> int | None:
    """The axis along which `node` squares a tensor only to add the squares up. A rotation keeps that sum."""
    if not is_square(node) or len(node.users) != 1:
        return None
    (total,) = node.users
    return total.args[1][0] if total.target is aten.sum.dim_IntList and len(total.args[1]) == 1 else None


def _is_gain(node: Any, axis: int) -> bool:
    """Whether `node` is the gain and offset of a norm whose result leaves the stream."""
    return node.target is aten.conv2d.default and axis == 1 and shape_of(node.args[1]) == (node.args[6], 1, 1, 1)


def _readers(x: Node, axis: int) -> list[Node]:
    return [u for u in x.users if _length_axis(u) == axis or mixes_channels(u, axis) or _is_gain(u, axis)]


def _rotation(size: int) -> Tensor:
    """The DCT-IV, whose entries are all small, after random signs."""
    halves = torch.arange(size, dtype=torch.float64) + 0.5
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (signs * (torch.outer(halves, halves) * math.pi / size).cos() * math.sqrt(2 / size)).float()


@transforms(needs=("free weights",))
def rotate_streams(graph: Graph, calibration: Calibration, hardware: Hardware) -> list[Node]:
    """a residual stream that only RMS norms and layers read -> the same rotated, by those layers' weights"""
    seen: set[Node] = set()
    changed: list[Node] = []
    shared = shared_layers(graph)
    for node in graph.nodes:
        if (axis := _length_axis(node)) is None or node.args[0] in seen:
            continue
        stream = stream_of(node.args[0], axis, _readers) or {}
        seen.update(stream)
        layers: list[Any] = [u for x, place in stream.items() for u in _readers(x, place) if u.target in WEIGHTED]
        gains = [layer for layer in layers if layer.args[6:] > (1,)]
        if stream and not shared & {*stream, *layers} and len(gains) <= len(layers) // _LAYERS_PER_GAIN:
            for gain in gains:
                gain.args[1].meta["val"] = gain.args[1].meta["val"].flatten().diag()[..., None, None]
                gain.update_arg(6, 1)
            transform(stream, _rotation(shape_of(node)[axis]).__rmatmul__, layers)
            changed += layers
    return changed
