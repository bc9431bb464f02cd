"""A convolution or linear layer as a matrix product: the rows that its flattened weights multiply."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from armc.graph.symbol import aten, shape_of


def patches_of(layer: Any, batch: Tensor) -> Tensor:
    """Three axes of places and then those of one output's weights, without a copy per place."""
    if layer.target is not aten.conv2d.default:
        return batch.reshape(-1, 1, 1, batch.shape[-1])
    images, kernel = batch.flatten(0, 1), shape_of(layer.args[1])[2:]
    stride, pad, dilation = layer.args[3:6]
    windows = F.pad(images, (pad[1], pad[1], pad[0], pad[0])) if any(pad) else images
    for axis in (0, 1):
        windows = windows.unfold(2 + axis, (kernel[axis] - 1) * dilation[axis] + 1, stride[axis])
    return windows[..., :: dilation[0], :: dilation[1]].movedim(1, 3)
