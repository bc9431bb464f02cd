"""Sliding windows, and the sums of products over them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from armc.backends.ethos_u.emulator.commands import Registers, field
from armc.backends.ethos_u.emulator.errors import require
from armc.backends.ethos_u.emulator.scaling import divide

Pair = tuple[int, int]  # vertical, horizontal
NO_UPSCALING, REPEATS, ZEROS = range(3)
TAPS = (3, 4)  # the axes of a window
PATCH_ELEMENTS = 1 << 21  # how much of a convolution's input is unfolded at a time


@dataclass(frozen=True)
class Kernel:
    output: Pair
    span: Pair  # with the dilation
    stride: Pair
    dilation: Pair
    before: Pair  # padding
    after: Pair
    upscaling: int
    kernel_first: bool  # the order of the weights

    @classmethod
    def of(cls, registers: Registers) -> Self:
        word = registers["KERNEL_STRIDE"]
        require(not field(word, 5), "4x4 kernel decomposition, which Vela never uses, is not modelled")
        kernel = cls(
            output=(registers["OFM_HEIGHT_M1"] + 1, registers["OFM_WIDTH_M1"] + 1),
            span=(registers["KERNEL_HEIGHT_M1"] + 1, registers["KERNEL_WIDTH_M1"] + 1),
            stride=(1 + field(word, 1) + 2 * field(word, 9), 1 + field(word, 0) + 2 * field(word, 6)),
            dilation=(1 + field(word, 4), 1 + field(word, 3)),
            before=(registers["IFM_PAD_TOP"], registers["IFM_PAD_LEFT"]),
            after=(registers["IFM_PAD_BOTTOM"], registers["IFM_PAD_RIGHT"]),
            upscaling=registers["IFM_UPSCALE"],
            kernel_first=bool(field(word, 2)),
        )
        require(max(kernel.stride) <= 3, "the stride is beyond the limit of 3")
        require(kernel.upscaling <= ZEROS, "the form of upscaling is unknown")
        require(kernel.upscaling == NO_UPSCALING or kernel.stride == (1, 1), "upscaling is combined with a stride")
        return kernel

    @cached_property
    def taps(self) -> Pair:
        return (self.span[0] - 1) // self.dilation[0] + 1, (self.span[1] - 1) // self.dilation[1] + 1

    @cached_property
    def padded(self) -> bool:
        return any(self.before + self.after)

    @cached_property
    def covered(self) -> Pair:
        """The size of the input with its padding."""
        height, width = ((self.output[i] - 1) * self.stride[i] + self.span[i] for i in (0, 1))
        return height, width

    @cached_property
    def unpadded(self) -> Pair:
        height, width = (max(self.covered[i] - self.before[i] - self.after[i], 0) for i in (0, 1))
        return height, width

    @cached_property
    def stored(self) -> Pair:
        """No register holds the height and width of the input: they are what the output needs."""
        height, width = self.unpadded
        return ((height + 1) // 2, (width + 1) // 2) if self.upscaling else (height, width)

    def windows(self, stored: np.ndarray, zero_point: int, dtype: type, fill: int = 0) -> np.ndarray:
        """The input less its zero point, as [sample, row, column, kernel row, kernel column, channel]."""
        samples, depth = len(stored), stored.shape[3]
        image: np.ndarray = np.empty((samples, *self.covered, depth), dtype)
        (top, left), (height, width) = self.before, self.unpadded
        inside = image[:, top : top + height, left : left + width]
        if self.padded:
            image[:, :top] = image[:, top + height :] = image[:, :, :left] = image[:, :, left + width :] = fill
        if self.upscaling:
            stored = stored.repeat(2, axis=1).repeat(2, axis=2)[:, :height, :width]
        inside[...] = stored
        if zero_point:
            inside -= zero_point
        if self.upscaling == ZEROS:
            inside[:, 1::2] = inside[:, :, 1::2] = 0
        sample, down, across, deeper = image.strides
        steps = down * self.stride[0], across * self.stride[1], down * self.dilation[0], across * self.dilation[1]
        return np.ndarray((samples, *self.output, *self.taps, depth), dtype, image, 0, (sample, *steps, deeper))

    def average(self, sums: np.ndarray) -> np.ndarray:
        """Divides by the number of pixels that are not padding. Ties round away from zero."""
        counts = self.windows(np.ones((1, *self.stored, 1), np.int8), 0, np.int64).sum(TAPS)
        require(counts.all(), "an average is taken of padding alone")
        return divide(2 * sums + np.sign(sums) * counts, 2 * counts)


def exact_float(peak: int) -> type:
    """Float arithmetic on integers is exact while every partial sum fits the significand."""
    return np.float32 if peak <= 1 << 24 else np.float64


def convolve(windows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weights are [output, kernel row, kernel column, input]."""
    positions = windows.shape[:3]
    if windows.size > PATCH_ELEMENTS and math.prod(positions) > 1 and weights.shape[1:3] != (1, 1):
        axis = next(axis for axis, count in enumerate(positions) if count > 1)
        return np.concatenate([convolve(half, weights) for half in np.array_split(windows, 2, axis)], axis)
    patches = np.ascontiguousarray(windows).reshape(math.prod(positions), -1)
    return (patches @ weights.reshape(len(weights), -1).T).reshape(*positions, -1)


def convolve_depthwise(windows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("nyxijc,ijc->nyxc", windows, np.ascontiguousarray(weights[..., 0].transpose(1, 2, 0)))
