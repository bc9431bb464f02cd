"""Executes a build on the host."""

import numpy as np
import torch

from armc.artifacts.build import Build
from armc.artifacts.tensors import decode, encode
from armc.tosa.executor import Executor
from armc.tosa.flatbuffer import deserialize


class Runner:
    """Takes and gives the model's own tensors, and keeps its state from call to call."""

    def __init__(self, build: Build) -> None:
        self.manifest = build.manifest
        self.executors = [Executor(deserialize(content)) for content in build.tosa]
        self.state = {
            spec.name: decode(np.array(spec.initial).astype(spec.dtype), spec) for spec in build.manifest.state
        }

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        tensors = self.state | {spec.name: x for spec, x in zip(self.manifest.inputs, inputs, strict=True)}
        for partition, executor in zip(self.manifest.partitions, self.executors, strict=True):
            stored = (torch.from_numpy(encode(tensors[spec.name], spec)) for spec in partition.inputs)
            results = executor(*(q.to(x.dtype) for q, x in zip(stored, executor.graph.inputs, strict=True)))
            tensors |= {spec.name: decode(q.numpy(), spec) for spec, q in zip(partition.outputs, results, strict=True)}
        self.state = {name: tensors[name] for name in self.state}
        return [tensors[spec.name] for spec in self.manifest.outputs]
