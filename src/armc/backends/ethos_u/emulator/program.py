"""Runs a compiled program as ExecuTorch's Ethos-U backend and the driver would."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from armc.backends.ethos_u.emulator.decoder import LARGEST_REGION
from armc.backends.ethos_u.emulator.errors import require
from armc.backends.ethos_u.emulator.memory import (
    FAST_SCRATCH,
    SCRATCH,
    TABLE_BYTES,
    TABLES,
    WEIGHTS,
    Machine,
    SamplesDifferError,
)
from armc.backends.ethos_u.emulator.stream import Stream
from armc.backends.ethos_u.emulator.weights import round_up

# Samples run together until a typical array outgrows the caches, or the largest or the regions take too much memory.
TYPICAL_ELEMENTS, MOST_ELEMENTS, MOST_BYTES = 1 << 17, 1 << 23, 1 << 27


class Placement(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def element_size(self) -> int: ...
    @property
    def address(self) -> int: ...
    @property
    def region(self) -> int: ...


class Program(Protocol):
    """It may also state `fast_scratch`, in bytes. If it does not, it has what its stream uses."""

    @property
    def command_stream(self) -> bytes: ...
    @property
    def weights(self) -> bytes: ...
    @property
    def scratch(self) -> int: ...
    @property
    def inputs(self) -> Sequence[Placement]: ...
    @property
    def outputs(self) -> Sequence[Placement]: ...


def _noise(region: int, size: int) -> np.ndarray:
    """What uninitialized memory holds, as one row."""
    words = np.random.PCG64(region).random_raw(round_up(size, 64) // 8)
    return words.view(np.uint8)[None]


def _bytes_of(place: Placement, scratch: int) -> slice:
    require(place.region == SCRATCH, "an input or output is not in the scratch memory, where ExecuTorch puts them")
    require(place.element_size in (1, 2, 4, 8), f"an input or output has elements of {place.element_size} bytes")
    end = place.address + math.prod(place.shape) * place.element_size
    inside = place.address >= 0 and end <= min(scratch, LARGEST_REGION) and min(place.shape, default=1) > 0
    require(inside, "an input or output lies outside the scratch memory")
    return slice(place.address, end)


class Emulator:
    """Decodes a program once, to run it on any number of samples. A sample's result does not depend on the others."""

    def __init__(self, program: Program) -> None:
        fast_scratch = getattr(program, "fast_scratch", LARGEST_REGION)
        sizes = {WEIGHTS: len(program.weights), SCRATCH: program.scratch, FAST_SCRATCH: fast_scratch}
        self._stream = Stream(bytes(program.command_stream), sizes)
        self._inputs = [(place, _bytes_of(place, program.scratch)) for place in program.inputs]
        self._outputs = [(place, _bytes_of(place, program.scratch)) for place in program.outputs]
        extents = self._stream.extents
        self.fast_scratch = extents[FAST_SCRATCH]  # the bytes that the stream uses
        scratch = max([extents[SCRATCH], *(where.stop for _, where in self._inputs + self._outputs)])
        used = {SCRATCH: scratch, FAST_SCRATCH: self.fast_scratch, TABLES: TABLE_BYTES}
        self._noise = {region: _noise(region, size) for region, size in used.items()}
        self._weights = np.frombuffer(program.weights, np.uint8)[None]
        elements = [step.elements + 1 for step in self._stream.steps]
        batches = TYPICAL_ELEMENTS * len(elements) // sum(elements), MOST_ELEMENTS // max(elements)
        self._batch = max(1, min(*batches, MOST_BYTES // sum(used.values())))

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each input has samples along a new first axis. So has each output, as signed integers."""
        require(len(inputs) == len(self._inputs), f"the program takes {len(self._inputs)} inputs, not {len(inputs)}")
        samples = len(inputs[0]) if len(inputs) else 1
        for number, (x, (place, _)) in enumerate(zip(inputs, self._inputs, strict=True)):
            elements = math.prod(place.shape)
            fits = len(x) == samples and x.size == samples * elements and x.itemsize == place.element_size
            require(fits, f"input {number} needs {samples} samples of {elements} {8 * place.element_size}-bit elements")
        outputs = [np.empty((samples, *place.shape), f"<i{place.element_size}") for place, _ in self._outputs]
        done = 0
        while done < samples:
            batch = slice(done, min(done + self._batch, samples))
            try:
                self._run(batch.stop - done, [x[batch] for x in inputs], [y[batch] for y in outputs])
                done = batch.stop
            except SamplesDifferError:
                self._batch = 1
        return outputs

    def _run(self, samples: int, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        regions = {region: noise.repeat(samples, axis=0) for region, noise in self._noise.items()}
        for x, (_, where) in zip(inputs, self._inputs, strict=True):
            regions[SCRATCH][:, where] = np.ascontiguousarray(x).reshape(samples, -1).view(np.uint8)
        self._stream.run(Machine(samples, regions | {WEIGHTS: self._weights}))
        for y, (_, where) in zip(outputs, self._outputs, strict=True):
            y.reshape(samples, -1).view(np.uint8)[...] = regions[SCRATCH][:, where]


@lru_cache(maxsize=4)
def _decoded(command_stream: bytes, sizes: tuple[tuple[int, int], ...]) -> Stream:
    return Stream(command_stream, dict(sizes))


def run(command_stream: bytes, regions: Mapping[int, np.ndarray]) -> None:
    """Does what the driver does with a stream and its base addresses. The flat uint8 regions change in place."""
    stream = _decoded(bytes(command_stream), tuple((region, len(memory)) for region, memory in regions.items()))
    rows = {region: memory[None] for region, memory in regions.items()}
    stream.run(Machine(1, rows | {TABLES: _noise(TABLES, TABLE_BYTES)}))
