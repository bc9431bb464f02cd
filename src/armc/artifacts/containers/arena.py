"""One NPU program whose tensors the firmware reads and writes in place, for containers without CPU kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from armc.artifacts.containers.execution import Step, sample_count, typed
from armc.artifacts.containers.interface import SCRATCH_REGION, Contents, NpuProgram
from armc.artifacts.description import MethodInfo, TensorInfo, describe_program
from armc.artifacts.manifest import TensorSpec
from armc.artifacts.tensors import align, byte_count
from armc.backends.ethos_u.vela import Placement
from armc.errors import ArmcError

_NPU_RANK = 6


class Slot(NamedTuple):
    tensor: TensorInfo
    address: int

    @property
    def end(self) -> int:
        return self.address + byte_count(self.tensor.dtype, self.tensor.shape)

    @property
    def placement(self) -> Placement:
        shape = [1] * (_NPU_RANK - len(self.tensor.shape)) + self.tensor.shape
        return Placement(tuple(shape), byte_count(self.tensor.dtype, []), self.address, SCRATCH_REGION)


@dataclass(frozen=True)
class Arena:
    """The NPU's scratch area, and behind it a place for each input that the NPU does not read."""

    command_stream: bytes = field(repr=False)
    weights: bytes = field(repr=False)
    scratch: int
    fast_scratch: int
    inputs: list[Slot]  # the model's, then the state
    outputs: list[Slot]  # the model's, then the new state

    @classmethod
    def of(cls, contents: Contents) -> Self:
        manifest = contents.manifest
        if contents.cpu_parts or len(contents.programs) != 1:
            raise ArmcError("only a model that is one NPU partition can run in place")
        (partition,), (program,) = manifest.partitions, contents.programs
        names = [spec.name for spec in (*manifest.inputs, *manifest.state)]
        if len(set(names)) < len(names):
            raise ArmcError(f"the names {names} do not tell the model's inputs and state apart")
        addresses = {spec.name: at.address for spec, at in zip(partition.inputs, program.inputs, strict=True)}
        inputs, free = [], align(program.scratch)
        for spec in (*manifest.inputs, *manifest.state):
            inputs.append(_slot(spec, addresses.get(spec.name, free)))
            free = max(free, align(inputs[-1].end))
        results = zip([*manifest.outputs, *manifest.state], program.outputs, strict=True)
        outputs = [_slot(spec, at.address) for spec, at in results]
        return cls(program.command_stream, program.weights, program.scratch, program.fast_scratch, inputs, outputs)

    @property
    def size(self) -> int:
        return max([self.scratch, *(slot.end for slot in self.inputs)])

    def is_read(self, slot: Slot) -> bool:
        return slot.address < self.scratch

    @property
    def program(self) -> NpuProgram:
        inputs = [slot.placement for slot in self.inputs if self.is_read(slot)]
        outputs = [slot.placement for slot in self.outputs]
        return NpuProgram(self.command_stream, self.weights, self.scratch, self.fast_scratch, inputs, outputs)

    def step(self, npu: Step) -> Step:
        def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            results = npu([x for x, slot in zip(inputs, self.inputs, strict=True) if self.is_read(slot)])
            pairs = zip(results, self.outputs, strict=True)
            return [typed(y, slot.tensor.dtype, slot.tensor.shape, sample_count(inputs)) for y, slot in pairs]

        return run

    def describe(self, name: str, states: int, planned: int, runtime: int) -> MethodInfo:
        """The last `states` inputs and outputs are the state."""
        inputs = [slot.tensor for slot in self.inputs]
        outputs = [slot.tensor for slot in self.outputs]
        return MethodInfo(
            name=name,
            inputs=inputs[: len(inputs) - states],
            outputs=outputs[: len(outputs) - states],
            state=inputs[len(inputs) - states :],
            delegates=[describe_program("ethos-u", len(self.command_stream) + len(self.weights), self.program)],
            planned=planned,
            scratch=self.scratch,
            ram=align(self.scratch) + planned + runtime,
        )


def _slot(spec: TensorSpec, address: int) -> Slot:
    return Slot(TensorInfo(name=spec.name, dtype=spec.dtype, shape=spec.shape), address)
