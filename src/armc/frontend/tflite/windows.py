"""Convolution, pooling and resizing."""

from collections.abc import Sequence
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from armc.frontend.foreign import windows
from armc.frontend.foreign.layout import channels_first, channels_last
from armc.frontend.foreign.operands import numbers
from armc.frontend.tflite.table import reads


def _strides(options: Any) -> list[int]:
    return [options.strideH, options.strideW]


def _pads(options: Any, sizes: Sequence[int], spans: Sequence[int]) -> list[tuple[int, int]]:
    if options.padding == schema.Padding.VALID:
        return [(0, 0), (0, 0)]
    return windows.same_pads(sizes, spans, _strides(options))


def _convolved(options: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dilation = [options.dilationHFactor, options.dilationWFactor]
    pads = _pads(options, x.shape[1:3], windows.spans(weight.shape[2:], dilation))
    groups = x.shape[3] // weight.shape[1]
    y = windows.convolve(channels_first(x), weight.contiguous(), bias, _strides(options), pads, dilation, groups)
    return channels_last(y)


@reads("CONV_2D")
def conv(options: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _convolved(options, x, channels_first(weight), bias)


@reads("DEPTHWISE_CONV_2D")
def depthwise_conv(options: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _convolved(options, x, weight.permute(3, 0, 1, 2), bias)


@reads("TRANSPOSE_CONV")
def transposed_conv(options: Any, shape: Tensor, weight: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """It undoes the geometry of a convolution of a tensor of that shape."""
    wanted, kernel, strides, crops = numbers(shape, "shape")[1:3], weight.shape[1:3], _strides(options), []
    for axis, (before, _) in enumerate(_pads(options, wanted, kernel)):
        crops.append((before, (x.shape[1 + axis] - 1) * strides[axis] + kernel[axis] - before - wanted[axis]))
    weight = weight.permute(3, 0, 1, 2).contiguous()
    return channels_last(windows.convolve_transposed(channels_first(x), weight, bias, strides, crops, [1, 1], 1))


def _window(options: Any, x: Tensor) -> tuple[Tensor, list[int], list[int], windows.Pads]:
    kernel = [options.filterHeight, options.filterWidth]
    return channels_first(x), kernel, _strides(options), _pads(options, x.shape[1:3], kernel)


@reads("MAX_POOL_2D")
def max_pool(options: Any, x: Tensor) -> Tensor:
    return channels_last(windows.max_pool(*_window(options, x), [1, 1]))


@reads("AVERAGE_POOL_2D")
def average_pool(options: Any, x: Tensor) -> Tensor:
    return channels_last(windows.average_pool(*_window(options, x)))


def _sources(options: Any, x: Tensor, sizes: Tensor) -> dict[int, Tensor]:
    """In float32, as the runtime works them out, and measured from the edge if centres are what counts."""
    sources = {}
    for axis, (old, new) in enumerate(zip(x.shape[1:3], numbers(sizes, "sizes"), strict=True), 2):
        step = (old - 1) / (new - 1) if options and options.alignCorners and new > 1 else old / new
        sources[axis] = (torch.arange(new) + _offset(options)) * torch.tensor(step)
    return sources


def _offset(options: Any) -> float:
    return 0.5 if options and options.halfPixelCenters else 0.0


@reads("RESIZE_BILINEAR")
def resize_bilinear(options: Any, x: Tensor, sizes: Tensor) -> Tensor:
    sources = {axis: source.double() - _offset(options) for axis, source in _sources(options, x, sizes).items()}
    return channels_last(windows.linear(channels_first(x), sources))


@reads("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(options: Any, x: Tensor, sizes: Tensor) -> Tensor:
    half = 0.5 if options and options.alignCorners else 0.0
    sources = {axis: (source + half).floor() for axis, source in _sources(options, x, sizes).items()}
    return channels_last(windows.nearest(channels_first(x), sources))
