"""Executes a build on this computer: the container's own contents, with the emulator as the NPU."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched

import numpy as np
import torch

from armc.artifacts.build import Build
from armc.artifacts.containers.execution import Executable, carrying, sample_count
from armc.artifacts.containers.interface import Artifact, Vectors
from armc.artifacts.manifest import Manifest, TensorSpec
from armc.artifacts.tensors import byte_count, decode, encode, initial_state
from armc.backends.ethos_u.emulator import DataError, Emulator, StreamError
from armc.errors import ArmcError, InputError
from armc.tosa.executor import Executor
from armc.tosa.flatbuffer import deserialize
from armc.tosa.ir import Graph

Step = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
Sample = Sequence[np.ndarray]

_BATCH_BYTES = 32 << 20  # of the firmware's RAM, for all the samples that run together
_MAX_BATCH = 256


class Runner:
    """Takes and gives the model's own tensors, and keeps its state from call to call."""

    def __init__(self, build: Build, npu: Callable[[bytes], Step] | None = None) -> None:
        """`npu` makes what runs one sample through a TOSA graph, in place of the command stream."""
        self.manifest = manifest = build.manifest
        initial = [initial_state(spec) for spec in manifest.state]
        if build.container is None:
            self.executable = carrying(_plain_tosa(manifest, (npu or on_executor)(build.tosa[0])), initial)
        else:
            artifact = build.read()
            with _blaming_the_build():
                npus = [_each(npu(tosa)) for tosa in build.tosa] if npu else list(map(Emulator, artifact.programs))
            executable = artifact.load(npus)
            self.executable = executable if build.container.keeps_state else carrying(executable, initial)

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return next(self.many([inputs]))

    def many(self, samples: Iterable[Sample]) -> Iterator[list[np.ndarray]]:
        """The outputs of consecutive calls, which run together if the model has no state."""
        manifest = self.manifest
        ram = manifest.estimate.ram if manifest.estimate else sum(byte_count(x.dtype, x.shape) for x in manifest.inputs)
        stored = (list(map(encode, sample, manifest.inputs, strict=True)) for sample in samples)
        with _blaming_the_build():
            for results in _calls(self.executable, stored, ram):
                yield list(map(decode, results, manifest.outputs, strict=True))

    def vectors(self, sample: Sample) -> Vectors:
        inputs = list(map(encode, sample, self.manifest.inputs, strict=True))
        outputs = self.executable([x[None] for x in inputs])
        return Vectors(inputs, [y[0, ...] for y in (*outputs, *self.executable.state)])


def load_stored(artifact: Artifact) -> Executable:
    """For a file without a manifest, whose faults are not armc's."""
    with _blaming_the_file():
        return artifact.load(list(map(Emulator, artifact.programs)))


def run_stored(executable: Executable, samples: Iterable[Sample], ram: int) -> Iterator[list[np.ndarray]]:
    with _blaming_the_file():
        yield from _calls(executable, samples, ram)


@contextmanager
def _blaming_the_build() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise InputError(f"the NPU has no defined result for these inputs: {error}") from None
    except StreamError as error:
        raise ArmcError(f"the NPU could not run this build's command stream: {error}; compile again") from None


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ArmcError as error:
        raise InputError(f"the file cannot run: {error}") from None


def on_executor(tosa: bytes) -> Step:
    executor = Executor(deserialize(tosa))

    def run(stored: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [y.numpy() for y in executor(*tosa_inputs(executor.graph, stored))]

    return run


def tosa_inputs(graph: Graph, stored: Sequence[np.ndarray]) -> list[torch.Tensor]:
    return [torch.tensor(q).reshape(x.shape).to(x.dtype) for q, x in zip(stored, graph.inputs, strict=True)]


def _calls(executable: Executable, samples: Iterable[Sample], ram: int) -> Iterator[list[np.ndarray]]:
    size = 1 if executable.has_state else max(1, min(_BATCH_BYTES // (ram or 1), _MAX_BATCH))
    for batch in batched(samples, size, strict=False):
        results = executable([np.stack(column) for column in zip(*batch, strict=True)])
        results = [np.broadcast_to(y, (len(batch), *y.shape[1:])) for y in results]  # a model without inputs gives one
        for index in range(len(batch)):
            yield [y[index, ...] for y in results]


def _each(step: Step) -> Step:
    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = [step([x[index, ...] for x in inputs]) for index in range(sample_count(inputs))]
        return [np.stack(column) for column in zip(*results, strict=True)]

    return run


def _plain_tosa(manifest: Manifest, graph: Step) -> Step:
    """No file converts for --io float here, so this does."""
    (partition,) = manifest.partitions
    specs = [*manifest.inputs, *manifest.state]
    results = [*manifest.outputs, *manifest.state]

    def convert(x: np.ndarray, source: TensorSpec, result: TensorSpec) -> np.ndarray:
        if (source.dtype, source.scale, source.permutation) == (result.dtype, result.scale, result.permutation):
            return x.reshape(result.shape)
        return encode(decode(x, source), result)

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        given = {spec.name: (x, spec) for x, spec in zip(inputs, specs, strict=True)}
        outputs = graph([convert(*given[stored.name], stored) for stored in partition.inputs])
        return list(map(convert, outputs, partition.outputs, results, strict=True))

    return _each(run)
