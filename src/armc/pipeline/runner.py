"""Executes a build on the host."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch

from armc.artifacts.build import Build
from armc.artifacts.containers.pte import file as pte
from armc.artifacts.containers.pte.program import Call, DelegateCall, Program, Tensor, tensors_in
from armc.artifacts.containers.pte.runtime import HostMethod
from armc.artifacts.tensors import decode, encode
from armc.backends.ethos_u import blob
from armc.tosa.executor import Executor
from armc.tosa.flatbuffer import deserialize

Step = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


class Runner:
    """Takes and gives the model's own tensors, and keeps its state from call to call."""

    def __init__(self, build: Build, npu: Callable[[bytes], Step] | None = None) -> None:
        """`npu` makes what runs a TOSA graph, if not armc's own executor."""
        self.manifest = build.manifest
        self.graphs = list(map(npu or on_executor, build.tosa))
        self.state = {spec.name: np.array(spec.initial, spec.dtype).reshape(spec.shape) for spec in self.manifest.state}
        self.method = _Method(build.pte, self.graphs) if build.pte and self.manifest.cpu_ops else None

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        pairs = list(zip(inputs, self.manifest.inputs, strict=True))
        if self.method:
            return list(map(decode, self.method([encode(*pair) for pair in pairs]), self.manifest.outputs, strict=True))
        (partition,), (graph,), given = self.manifest.partitions, self.graphs, {spec.name: x for x, spec in pairs}
        results = graph([encode(given[x.name], x) if x.name in given else self.state[x.name] for x in partition.inputs])
        count = len(self.manifest.outputs)
        self.state = dict(zip(self.state, results[count:], strict=True))
        return list(map(decode, results[:count], partition.outputs, strict=True))


def on_executor(tosa: bytes) -> Step:
    executor = Executor(deserialize(tosa))

    def run(stored: Sequence[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(stored, executor.graph.inputs, strict=True)
        return [y.numpy() for y in executor(*(torch.tensor(q).reshape(x.shape).to(x.dtype) for q, x in pairs))]

    return run


class _Method:
    """Follows the .pte's own instructions: kernels on ExecuTorch's host runtime, delegates on their TOSA graphs."""

    def __init__(self, data: bytes, graphs: Sequence[Step]) -> None:
        self.program = program = pte.read(data).methods[0].program
        self.memory = {x: np.frombuffer(x.initial, x.dtype) for x in program.tensors if x.initial is not None}
        self.steps: list[tuple[Step, list[Tensor], list[Tensor]]] = []
        known, remaining, done = {*program.inputs, *self.memory}, iter(graphs), 0
        for _, group in groupby(program.calls, lambda call: isinstance(call, DelegateCall) and id(call)):
            calls = list(group)
            used, done = _tensors(calls), done + len(calls)
            if isinstance(calls[0], DelegateCall):
                count, arguments = len(blob.unpack(calls[0].blob).inputs), calls[0].arguments
                self.steps.append((next(remaining), cast(Any, arguments[:count]), cast(Any, arguments[count:])))
            else:
                needed = {*_tensors(program.calls[done:]), *program.outputs, *self.memory}
                reads, writes = [x for x in used if x in known], [x for x in used if x in needed]
                self.steps.append((HostMethod(Program([*reads], [*writes], calls)), reads, writes))
            known.update(used)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.memory.update(zip(tensors_in(self.program.inputs), inputs, strict=True))
        for step, reads, writes in self.steps:
            results = step([np.array(self.memory[x], x.dtype, order="C").reshape(x.shape) for x in reads])
            self.memory.update(zip(writes, results, strict=True))
        return [self.memory[y] for y in tensors_in(self.program.outputs)]


def _tensors(calls: Sequence[Call]) -> list[Tensor]:
    return [x for x in tensors_in(value for call in calls for value in call.arguments) if x.constant is None]
