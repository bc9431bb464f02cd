"""Convolution, pooling and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from armc.frontend.foreign import windows
from armc.frontend.foreign.operands import (
    numbers,
    require,
)
from armc.frontend.onnx.table import Context, reads

Ints = Sequence[int] | None
_ROUNDINGS = {
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


def _ones(x: Tensor, given: Ints) -> list[int]:
    return list(given or [1] * (x.dim() - 2))


def _pairs(x: Tensor, pads: Ints) -> list[tuple[int, int]]:
    rank = x.dim() - 2
    return list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank


def _pads(x: Tensor, spans: list[int], strides: list[int], pads: Ints, auto_pad: str) -> list[tuple[int, int]]:
    if not auto_pad.startswith("SAME"):
        return _pairs(x, None if auto_pad == "VALID" else pads)
    same = windows.same_pads(x.shape[2:], spans, strides)
    return same if auto_pad == "SAME_UPPER" else [(after, before) for before, after in same]


def _rounded_up(x: Tensor, spans: list[int], strides: list[int], pads: windows.Pads) -> list[tuple[int, int]]:
    """With room for a last window that is not whole, unless that would start in the padding."""
    longer = []
    for size, span, stride, (before, after) in zip(x.shape[2:], spans, strides, pads, strict=True):
        last = math.ceil((size + before + after - span) / stride) * stride
        longer.append((before, after if last >= size + before else last + span - size - before))
    return longer


@reads("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    strides, dilations = _ones(x, strides), _ones(x, dilations)
    pairs = _pads(x, windows.spans(weight.shape[2:], dilations), strides, pads, auto_pad)
    return windows.convolve(x, weight, bias, strides, pairs, dilations, group)


@reads("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    strides, dilations, crops = _ones(x, strides), _ones(x, dilations), []
    for axis, span in enumerate(windows.spans(weight.shape[2:], dilations)):
        size, extra = x.shape[2 + axis], output_padding[axis] if output_padding else 0
        before, after = _pairs(x, pads)[axis]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(strides)] if output_shape else size * strides[axis]
            total = (size - 1) * strides[axis] + span + extra - wanted
            before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        crops.append((before, after - extra))
    return windows.convolve_transposed(x, weight, bias, strides, crops, dilations, group)


@reads("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Tensor:
    strides, dilations = _ones(x, strides), _ones(x, dilations)
    spans = windows.spans(kernel_shape, dilations)
    pairs = _pads(x, spans, strides, pads, auto_pad)
    pairs = _rounded_up(x, spans, strides, pairs) if ceil_mode else pairs
    return windows.max_pool(x, kernel_shape, strides, pairs, dilations)


@reads("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    require(max(_ones(x, dilations)) == 1, "dilation")
    strides = _ones(x, strides)
    own = _pads(x, kernel_shape, strides, pads, auto_pad)
    pairs = _rounded_up(x, kernel_shape, strides, own) if ceil_mode else own
    return windows.average_pool(x, kernel_shape, strides, pairs, own if count_include_pad else None)


@reads("Upsample")
def upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    return _resized(x, dict(enumerate(numbers(scales, "scales"))), {}, mode, "asymmetric", "floor")


@reads("Resize")
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    context: Context,
) -> Tensor:
    if context.opset < 11:  # the scales come second
        return upsample(x, roi, mode=mode)
    require(not antialias and keep_aspect_ratio_policy == "stretch", "antialiasing, or keeping the aspect ratio")
    axes = [axis % x.dim() for axis in axes or range(x.dim())]
    wanted = dict(zip(axes, numbers(sizes, "sizes"), strict=False))
    factors = {axis: size / x.shape[axis] for axis, size in wanted.items()}
    factors = factors or dict(zip(axes, numbers(scales, "scales"), strict=True))
    options = (mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, not exclude_outside)
    return _resized(x, factors, wanted, *options)


def _resized(
    x: Tensor,
    factors: dict[int, float],
    sizes: dict[int, int],
    mode: str,
    coordinates: str,
    rounding: str,
    steepness: float = -0.75,
    edges: bool = True,
) -> Tensor:
    sources = {}
    for axis, factor in factors.items():
        size = sizes.get(axis) or int(torch.tensor(factor) * x.shape[axis])  # in float32, as the runtime does
        if factor != 1:
            sources[axis] = _sources(x.shape[axis], size, factor, coordinates)
    if mode == "nearest":  # a tie must not be decided by the last bit
        return windows.nearest(x, {axis: _ROUNDINGS[rounding](each.float()) for axis, each in sources.items()})
    if mode != "cubic":
        return windows.linear(x, sources)

    def cubic(distance: Tensor) -> Tensor:
        near = ((steepness + 2) * distance - (steepness + 3)) * distance**2 + 1
        return near.where(distance <= 1, steepness * (((distance - 5) * distance + 8) * distance - 4))

    return windows.filtered(x, sources, cubic, edges)


def _sources(old: int, new: int, factor: float, coordinates: str) -> Tensor:
    positions = torch.arange(new, dtype=torch.float64)
    match coordinates:
        case "asymmetric":
            return positions / factor
        case "align_corners":
            return positions * (old - 1) / max(new - 1, 1)
        case "tf_half_pixel_for_nn":
            return (positions + 0.5) / factor
        case "half_pixel_symmetric":
            return windows.centres(new, factor) + (old - new / factor) / 2
        case "pytorch_half_pixel" if new == 1:
            return positions
    require(coordinates.endswith("half_pixel"), f"the mode {coordinates}")
    return windows.centres(new, factor)
