"""Follows a method's instructions in its own planned memory, with kernels from ExecuTorch's host runtime."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from armc.artifacts.containers.execution import Step, sample_count, typed
from armc.artifacts.containers.pte.file import Method
from armc.artifacts.containers.pte.program import Call, DelegateCall, KernelCall, Program, Tensor, Value, tensors_in
from armc.artifacts.containers.pte.runtime import HostMethod
from armc.artifacts.tensors import align
from armc.backends.ethos_u.blob import BACKEND_ID, Blob
from armc.errors import InputError

_ADDRESS_SPACE = 1 << 32
_VIEW = "executorch_prim::et_view.default"


class _Instruction(NamedTuple):
    step: Step
    reads: list[Tensor]
    writes: list[Tensor]


class Interpreter:
    """Inside, each tensor has its axes in the order of memory, since a delegate copies bytes whatever the dim order."""

    def __init__(self, method: Method, blobs: Sequence[Blob], npus: Sequence[Step]) -> None:
        self.program = program = method.program
        _refuse_unknown(method, blobs)
        delegates = [call for call in program.calls if isinstance(call, DelegateCall)]
        # Kernels bring their own constants, which would otherwise be copied for each sample.
        views = [call for call in program.calls if isinstance(call, KernelCall) and call.operator == _VIEW]
        shown = set(Program([], program.outputs, [*delegates, *views]).tensors)
        held = [x for x in program.tensors if x.constant is None or x in shown]
        self.offsets, size = dict(method.offsets), align(method.planned)
        for tensor in held:
            if tensor not in self.offsets:  # a constant, a view, or memory that the caller brings
                self.offsets[tensor] = size
                size += align(tensor.size)
        if not 0 <= size <= _ADDRESS_SPACE or any(self.offsets[x] + x.size > size for x in held):
            raise InputError("the memory plan of the .pte is damaged")
        self.memory = np.zeros((1, size), np.uint8)
        for tensor in held:
            if contents := tensor.constant or tensor.initial:
                self._bytes(self.memory, tensor)[:] = np.frombuffer(contents, np.uint8)

        self.delegates = dict(zip(map(id, delegates), map(_delegate, delegates, blobs, npus, strict=True), strict=True))
        inherited = self._inherited()
        self.has_state = bool(inherited)
        # A tensor that no call writes, and that has no contents, is another's memory under a new shape.
        self.instructions = list(self._instructions(has_aliases=any(x.initial is None for x in inherited)))

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        count = sample_count(inputs)
        memory = self.memory if self.has_state else self.memory.repeat(count, axis=0)
        for tensor, x in zip(_tensors(self.program.inputs), inputs, strict=True):
            self._view(memory, tensor)[:] = _in_memory_order(x.reshape(count, *tensor.shape), tensor)
        for step, reads, writes in self.instructions:
            results = step([self._view(memory, x).copy() for x in reads])
            for tensor, y in zip(writes, results, strict=True):
                self._view(memory, tensor)[:] = typed(y, tensor.dtype, _memory_shape(tensor), count)
        return [_in_own_order(self._view(memory, y), y).copy() for y in _tensors(self.program.outputs)]

    def _bytes(self, memory: np.ndarray, tensor: Tensor) -> np.ndarray:
        return memory[:, self.offsets[tensor] : self.offsets[tensor] + tensor.size]

    def _view(self, memory: np.ndarray, tensor: Tensor) -> np.ndarray:
        return self._bytes(memory, tensor).view(tensor.dtype).reshape(len(memory), *_memory_shape(tensor))

    def _inherited(self) -> set[Tensor]:
        """The tensors that a call reads before anything has written them."""
        written, inherited = set(self.program.inputs), set[Tensor]()
        for call in self.program.calls:
            _, reads, writes = self.delegates[id(call)] if isinstance(call, DelegateCall) else (None, *_flow([call]))
            inherited.update(x for x in reads if x not in written)
            written.update(writes)
        inherited.update(y for y in _tensors(self.program.outputs) if y not in written)
        return {x for x in inherited if x.constant is None}

    def _instructions(self, has_aliases: bool) -> Iterator[_Instruction]:
        """Neighbouring kernels run as one method, whose memory is planned anew."""
        calls, done = self.program.calls, 0

        def alone(call: Call) -> int | None:
            return id(call) if has_aliases or isinstance(call, DelegateCall) or call.operator == _VIEW else None

        for _, members in groupby(calls, alone):
            group = list(members)
            done += len(group)
            if isinstance(group[0], DelegateCall):
                yield self.delegates[id(group[0])]
            elif group[0].operator == _VIEW:
                yield _Instruction(list, _tensors(group[0].arguments[:1]), _tensors(group[0].arguments[-1:]))
            else:
                reads, writes = _flow(group)
                if not has_aliases:
                    later = set(Program([], self.program.outputs, calls[done:]).tensors)
                    writes = [y for y in writes if y in later or y.initial is not None]
                yield _kernels(group, [x for x in reads if x.constant is None], writes)


def _refuse_unknown(method: Method, blobs: Sequence[Blob]) -> None:
    program = method.program
    backends = {call.backend for call in program.calls if isinstance(call, DelegateCall)} - {BACKEND_ID}
    if backends:
        raise InputError(f"the .pte calls the backend {min(backends)}, and armc runs only Ethos-U programs")
    if method.has_control_flow:
        raise InputError("the .pte branches or loops outside the NPU, which armc does not run")
    if any("persistent_size" in blob.blocks for blob in blobs):
        raise InputError("the .pte keeps state inside the delegate, which armc does not run")
    if any(x.dtype == "bfloat16" for x in program.tensors):
        raise InputError("the .pte has bfloat16 tensors, which armc does not run")


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    """Repeats are kept, because binding is by position."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) != len(values):
        raise InputError("the .pte passes a value that is not a tensor, which armc does not run")
    return tensors


def _flow(calls: Sequence[Call]) -> tuple[list[Tensor], list[Tensor]]:
    """What kernel calls read from outside, and what they write. A call's last argument is its result."""
    reads: dict[Tensor, None] = {}
    writes: dict[Tensor, None] = {}
    for call in calls:
        results = tensors_in(call.arguments[-1:])
        # An in-place kernel's first argument is its result too.
        operands = [*tensors_in(call.arguments[:1]), *(x for x in tensors_in(call.arguments) if x not in results)]
        reads |= dict.fromkeys(x for x in operands if x not in writes)
        writes |= dict.fromkeys(results)
    return list(reads), list(writes)


def _delegate(call: DelegateCall, blob: Blob, npu: Step) -> _Instruction:
    tensors = _tensors(call.arguments)
    if [x.size for x in tensors] != [placement.size for placement in (*blob.inputs, *blob.outputs)]:
        raise InputError("the tensors of the .pte differ in size from those of its NPU program")
    return _Instruction(npu, tensors[: len(blob.inputs)], tensors[len(blob.inputs) :])


def _kernels(calls: Sequence[Call], reads: list[Tensor], writes: list[Tensor]) -> _Instruction:
    assert all(isinstance(call, KernelCall) for call in calls)
    method = HostMethod(Program([*reads], [*writes], [*calls]))

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        own = list(map(_in_own_order, inputs, reads, strict=True))
        results = [method([x[index, ...] for x in own]) for index in range(sample_count(inputs))]
        return [_in_memory_order(np.stack(samples), y) for y, *samples in zip(writes, *results, strict=True)]

    return _Instruction(run, reads, writes)


def _memory_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape[axis] for axis in tensor.dim_order) if tensor.dim_order else tensor.shape


def _in_memory_order(samples: np.ndarray, tensor: Tensor) -> np.ndarray:
    return samples.transpose(0, *np.add(tensor.dim_order, 1)) if tensor.dim_order else samples


def _in_own_order(samples: np.ndarray, tensor: Tensor) -> np.ndarray:
    return samples.transpose(0, *np.argsort(tensor.dim_order) + 1) if tensor.dim_order else samples
