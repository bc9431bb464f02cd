"""Executes the command streams of the Ethos-U55, U65 and U85."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from armc.errors import ArmcError

from . import u55, u85, u85_commands


class StreamError(ArmcError):
    """The stream is damaged, or asks for something that has no defined result on the NPU."""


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


def run(command_stream: bytes, regions: dict[int, np.ndarray]) -> None:
    family = u85 if command_stream[11:12] >= b"\x20" else u55
    try:
        family.run(bytes(command_stream), regions)
    except (ValueError, u85_commands.StreamError) as error:
        raise StreamError(str(error)) from None


class Emulator:
    def __init__(self, program: Program) -> None:
        self.program = program

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        program, noise = self.program, np.random.default_rng(0)
        samples = len(inputs[0]) if inputs else 1
        outputs = [np.empty((samples, *place.shape), f"i{place.element_size}") for place in program.outputs]
        for sample in range(samples):
            sizes = program.scratch, getattr(program, "fast_scratch", 1 << 22)
            scratch, fast = (noise.integers(0, 256, size, np.uint8) for size in sizes)
            for place, x in zip(program.inputs, inputs, strict=True):
                size = math.prod(place.shape) * place.element_size
                scratch[place.address : place.address + size] = np.frombuffer(x[sample].tobytes(), np.uint8)
            run(program.command_stream, {0: np.frombuffer(program.weights, np.uint8), 1: scratch, 2: fast})
            for place, y in zip(program.outputs, outputs, strict=True):
                y[sample] = np.ndarray(place.shape, y.dtype, scratch, place.address)
        return outputs
