"""The memory of a run, and the patterns in which operations reach it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from armc.backends.ethos_u.emulator.errors import StreamError

WEIGHTS, SCRATCH, FAST_SCRATCH = 0, 1, 2  # the regions that ExecuTorch gives to the driver
TABLES, TABLE_BYTES = 8, 2048  # the NPU's own RAM for lookup tables, kept as one more region
BRICK = 16  # channels

Shape = tuple[int, int, int]  # height, width, depth


class Block(NamedTuple):
    """A strided array of runs, each of consecutive bytes."""

    region: int
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    run: np.dtype
    low: int  # the first byte
    high: int  # the byte after the last


def block(region: int, start: int, run: int, shape: tuple[int, ...] = (), strides: tuple[int, ...] = ()) -> Block:
    if not 0 < run < 1 << 31:
        raise StreamError(f"an access has a length of {run} bytes")
    low, high = start, start + run
    for count, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (count - 1) * stride
        else:
            high += (count - 1) * stride
    return Block(region, start, shape, strides, np.dtype((np.void, run)), low, high)


class SamplesDifferError(Exception):
    """Samples cannot run together, because they have different weights, tables or branches."""


class Machine:
    """What changes while some samples run together. Every array has the samples along its first axis."""

    def __init__(self, samples: int, regions: dict[int, np.ndarray]) -> None:
        self.samples = samples
        self.regions = regions  # contiguous uint8. The weights have one row for all samples
        self.chained: dict[int, np.ndarray] = {}
        self.accumulators = np.zeros(0, np.int64)
        self.last_result = np.zeros((samples, 1), np.int8)

    def view(self, where: Block) -> np.ndarray:
        memory = self.regions[where.region]
        shape, strides = (len(memory), *where.shape), (memory.shape[1], *where.strides)
        return np.ndarray(shape, where.run, memory, where.start, strides)

    def constant(self, where: Block) -> bytes:
        """Consecutive bytes that are the same for every sample."""
        rows = self.regions[where.region][:, where.low : where.high]
        first = rows[0].tobytes()
        if len(rows) > 1 and rows[1:].tobytes() != first * (len(rows) - 1):
            raise SamplesDifferError
        return first


Area = tuple[slice, slice, slice, slice]  # samples, rows, columns, channels


@dataclass(frozen=True)
class FeatureMap:
    """A tensor in memory, as the blocks of [rows, columns, runs of channels] that hold each area of it."""

    dtype: np.dtype
    shape: Shape
    pieces: tuple[tuple[Area, Block], ...]

    @cached_property
    def blocks(self) -> list[Block]:
        return [where for _, where in self.pieces]

    def read(self, machine: Machine) -> np.ndarray:
        values = np.empty((len(machine.regions[self.blocks[0].region]), *self.shape), self.dtype)
        for area, where in self.pieces:
            values[area].view(where.run)[...] = machine.view(where)
        return values

    def write(self, machine: Machine, values: np.ndarray) -> None:
        """`values` is contiguous, and has this map's type and shape."""
        for area, where in self.pieces:
            machine.view(where)[...] = values[area].view(where.run)

    def addresses(self) -> np.ndarray:
        """The first byte of each element."""
        addresses = np.empty((1, *self.shape), np.int64)
        for area, where in self.pieces:
            offsets = [np.arange(count) * stride for count, stride in zip(where.shape, where.strides, strict=True)]
            within = np.arange(0, where.run.itemsize, self.dtype.itemsize)
            addresses[area] = np.reshape(sum(np.ix_(*offsets, within), where.start), addresses[area].shape)
        return addresses
