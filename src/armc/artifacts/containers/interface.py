"""What a container is given, and what it has to do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from armc.artifacts.containers.execution import Executable, Step
from armc.artifacts.description import Description
from armc.artifacts.manifest import Estimate, Manifest
from armc.backends.ethos_u.vela import Compiled, Placement

Files = Mapping[str, bytes]  # by suffix

SCRATCH_REGION = 1


class Vectors(NamedTuple):
    """The stored tensors of a first call. The new state follows the outputs, if the container shows it."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


@dataclass(frozen=True)
class NpuProgram:
    """What the driver needs of one partition."""

    command_stream: bytes = field(repr=False)
    weights: bytes = field(repr=False)
    scratch: int
    fast_scratch: int  # UNSTATED where the file does not say
    inputs: list[Placement]
    outputs: list[Placement]

    @classmethod
    def of(cls, vela: Compiled) -> Self:
        return cls(vela.command_stream, vela.weights, vela.scratch, vela.fast_scratch, vela.inputs, vela.outputs)


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    programs: Sequence[NpuProgram]  # one for each of the manifest's partitions
    cpu_parts: Sequence[Any] = ()  # only for a container with `cpu_kernels`, which defines their form
    name: str = "model"  # of the files, without the suffix
    vectors: Vectors | None = None


@dataclass(frozen=True)
class Written:
    """The files, and the bytes of memory that firmware needs for them, as in `Estimate`."""

    files: Files = field(repr=False)
    flash: int
    scratch: int
    planned: int
    runtime: int
    kernels: Sequence[str] = ()


@dataclass(frozen=True)
class Artifact:
    """What the files themselves hold."""

    description: Description
    programs: list[NpuProgram]  # in the order in which they run
    load: Callable[[Sequence[Step]], Executable]  # given what executes each of the programs
    vectors: Vectors | None = None


class Container(ABC):
    name: str  # in options, boards and the manifest
    title: str  # in a sentence
    suffixes: tuple[str, ...]  # the main file's first

    cpu_kernels = False  # it can leave operators and conversions to the CPU
    feature_scales = False  # an input or output may have a scale for each feature
    keeps_state = False  # otherwise the state follows the inputs and the outputs, and the caller passes it back
    camera_firmware = False  # its users write a camera's bytes into the input, whatever its scale
    is_source = False  # it has a header of its own, holds the test vectors, and its symbols carry the files' name

    # By option value: given the main file, the files that tie it into a build system.
    packages: Mapping[str, Callable[[Path], dict[Path, bytes]]] = {}

    @abstractmethod
    def write(self, contents: Contents) -> Written: ...

    @abstractmethod
    def recognizes(self, data: bytes) -> bool:
        """Whether this can be the main file."""

    @abstractmethod
    def read(self, files: Files) -> Artifact:
        """The files may come from another compiler, or be damaged."""

    def memory_macros(self, estimate: Estimate) -> dict[str, str]:
        """The sizes that firmware allocates, for `--header`."""
        return {}
