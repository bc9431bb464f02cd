"""The order in which weights are stored, and the records of each channel's bias and scale."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from armc.backends.ethos_u.emulator.errors import require
from armc.backends.ethos_u.emulator.kernels import Pair, exact_float

FILLER = -1
SUBKERNEL = 8  # a kernel is cut into pieces that span at most this many pixels each way
RECORD_BYTES = 10
PLACE_VALUES = 256 ** np.arange(6, dtype=np.int64)


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def subkernels(taps: Pair, dilation: Pair) -> list[list[np.ndarray]]:
    """Rows of pieces. Each piece holds the numbers of its taps, which count row by row through the whole kernel."""
    grid = np.arange(taps[0] * taps[1]).reshape(taps)
    height, width = SUBKERNEL // dilation[0], SUBKERNEL // dilation[1]
    return [[grid[y : y + height, x : x + width] for x in range(0, taps[1], width)] for y in range(0, taps[0], height)]


def filled(taps: Sequence[int], multiple: int) -> tuple[int, ...]:
    return (*taps, *[FILLER] * (-len(taps) % multiple))


@dataclass(frozen=True)
class Layout:
    """From the outside in, a stream goes through blocks of outputs, blocks of inputs, the pieces of the kernel,
    groups of inputs, groups of outputs, taps, runs of inputs, the outputs of a group, and the inputs of a run.
    Groups are filled up with zeros.
    """

    outputs: int
    taps: Pair
    inputs: int  # 1 for a depthwise convolution
    output_block: int
    output_group: int
    input_block: int
    input_group: int
    run: int
    pieces: tuple[tuple[int, ...], ...]  # the taps of each, in the order of the stream
    snaking: bool  # every other block of outputs takes the blocks of inputs backward

    @cached_property
    def count(self) -> int:
        blocks, rest = divmod(self.outputs, self.output_block)
        outputs = blocks * round_up(self.output_block, self.output_group) + round_up(rest, self.output_group)
        return outputs * round_up(self.inputs, self.input_group) * sum(map(len, self.pieces))

    def _stretches(self) -> Iterator[tuple[range, range, int]]:
        """Outputs, inputs, and the direction of their blocks, which all have the same size."""
        whole = self.inputs - self.inputs % self.input_block
        parts = [part for part in (range(whole), range(whole, round_up(self.inputs, self.input_group))) if part]
        for number, first in enumerate(range(0, self.outputs, self.output_block)):
            direction = -1 if self.snaking and number % 2 else 1
            for inputs in parts[::direction]:
                yield range(first, min(first + self.output_block, self.outputs)), inputs, direction

    def arrange(self, values: np.ndarray) -> np.ndarray:
        """A stream's values as [output, kernel row, kernel column, input]."""
        taps = self.taps[0] * self.taps[1]
        weights = np.empty((self.outputs, taps + 1, round_up(self.inputs, self.input_group)), np.int16)
        position = 0
        for outputs, inputs, direction in self._stretches():
            lanes, block = round_up(len(outputs), self.output_group), min(len(inputs), self.input_block)
            size = lanes * len(inputs) * sum(map(len, self.pieces))
            blocks = values[position : position + size].reshape(len(inputs) // block, -1)[::direction]
            position += size
            start = 0
            for piece in self.pieces:
                stop = start + lanes * block * len(piece)
                groups = block // self.input_group, lanes // self.output_group
                stored = blocks[:, start:stop].reshape(
                    len(blocks), *groups, len(piece), -1, self.output_group, self.run
                )
                ordered = stored.transpose(2, 5, 3, 0, 1, 4, 6).reshape(lanes, len(piece), len(inputs))
                weights[outputs.start : outputs.stop, piece, inputs.start : inputs.stop] = ordered[: len(outputs)]
                start = stop
        weights = weights[:, :taps, : self.inputs]  # the filler went to the tap after the last
        require(np.count_nonzero(weights) == np.count_nonzero(values), "the weight stream has values where none belong")
        return weights.reshape(self.outputs, *self.taps, self.inputs)


class Filters:
    """The weights of a convolution, in the fastest type that sums inputs from `low` to `high` exactly."""

    def __init__(self, weights: np.ndarray, low: int, high: int) -> None:
        values = weights.astype(np.float32)
        totals, magnitudes = (x.sum((1, 2, 3), np.float64) for x in (values, np.abs(values)))
        self.largest_sum = int(magnitudes.max())
        positive, negative = (magnitudes + totals) / 2, (magnitudes - totals) / 2
        above, below = max(high, 0), max(-low, 0)
        self.peak = int(np.maximum(above * positive + below * negative, below * positive + above * negative).max())
        self.dtype = exact_float(self.peak)
        self.values: np.ndarray = values.astype(self.dtype, copy=False)


def channel_records(data: bytes, channels: int, bias_bytes: int, multiplier_bits: int) -> np.ndarray:
    """Rows of bias, multiplier and shift, which follow one another in each channel's record."""
    require(len(data) >= RECORD_BYTES * channels, "the scale stream is shorter than the output is deep")
    records = np.frombuffer(data, np.uint8, RECORD_BYTES * channels).reshape(channels, -1).astype(np.int64)
    shift_at = bias_bytes + round_up(multiplier_bits, 8) // 8
    bias = records[:, :bias_bytes] @ PLACE_VALUES[:bias_bytes]
    bias -= bias >> 8 * bias_bytes - 1 << 8 * bias_bytes
    multiplier = records[:, bias_bytes:shift_at] @ PLACE_VALUES[: shift_at - bias_bytes]
    return np.stack([bias, multiplier & (1 << multiplier_bits) - 1, records[:, shift_at] & 63])
