"""An ExecuTorch method as a list of calls, and the memory that it needs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from armc.artifacts.tensors import align

_KERNEL_LOOKUP = 32  # bytes per argument, while a kernel is being resolved


class ScalarType(NamedTuple):
    code: int  # in ExecuTorch's schema
    size: int


SCALAR_TYPES = {
    "uint8": ScalarType(0, 1),
    "int8": ScalarType(1, 1),
    "int16": ScalarType(2, 2),
    "int32": ScalarType(3, 4),
    "int64": ScalarType(4, 8),
    "float16": ScalarType(5, 2),
    "float32": ScalarType(6, 4),
    "float64": ScalarType(7, 8),
    "complex64": ScalarType(9, 8),
    "bool": ScalarType(11, 1),
    "bfloat16": ScalarType(15, 2),
}


@dataclass(frozen=True, eq=False)
class Tensor:
    """A constant, or a place in the method's planned memory. Two tensors are the same only if they are one object."""

    dtype: str
    shape: tuple[int, ...]
    initial: bytes | None = field(default=None, repr=False)  # makes it state, which persists between calls
    dim_order: tuple[int, ...] | None = None  # None for contiguous
    constant: bytes | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * SCALAR_TYPES[self.dtype].size


@dataclass(frozen=True)
class ValueList:
    kind: str  # double, bool, tensor or optional_tensor
    items: tuple[Value, ...]


Value = Tensor | ValueList | bool | int | float | str | tuple[int, ...] | None


def tensors_in(values: Iterable[Value]) -> list[Tensor]:
    items = (item for value in values for item in (value.items if isinstance(value, ValueList) else [value]))
    return list(dict.fromkeys(item for item in items if isinstance(item, Tensor)))


@dataclass(frozen=True)
class KernelCall:
    operator: str  # such as aten::permute_copy.out
    arguments: list[Value]  # those of the schema, `out` included, then the return value


@dataclass(frozen=True)
class DelegateCall:
    backend: str
    blob: bytes = field(repr=False)
    arguments: list[Value]  # the inputs, then the outputs


Call = KernelCall | DelegateCall


@dataclass(frozen=True)
class Program:
    inputs: list[Value]
    outputs: list[Value]
    calls: list[Call]

    @property
    def values(self) -> list[Value]:
        return [*self.inputs, *(value for call in self.calls for value in call.arguments), *self.outputs]

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in(self.values)

    @property
    def kernels(self) -> list[str]:
        return sorted({call.operator for call in self.calls if isinstance(call, KernelCall)})


def plan_memory(program: Program) -> tuple[dict[Tensor, int], int]:
    """Each tensor's offset, and the total size. Tensors that are not live together may share memory.

    An input and an output never do, so that an output can be passed straight back as the next call's input.
    """
    steps = [program.inputs, *(call.arguments for call in program.calls), program.outputs]
    lives: dict[Tensor, range] = {}
    for step, values in enumerate(steps):
        for value in tensors_in(values):
            if value.constant is None:
                start = lives[value].start if value in lives else step
                lives[value] = range(start, step + 1) if value.initial is None else range(len(steps))
    boundary = {*program.inputs, *program.outputs}

    def clash(a: Tensor, b: Tensor) -> bool:
        return {a, b} <= boundary or (lives[a].start < lives[b].stop and lives[b].start < lives[a].stop)

    offsets: dict[Tensor, int] = {}
    for tensor in sorted(lives, key=lambda tensor: -tensor.size):
        offset = 0
        for other in sorted((other for other in offsets if clash(tensor, other)), key=offsets.__getitem__):
            if offset + tensor.size > offsets[other]:
                offset = max(offset, align(offsets[other] + other.size))
        offsets[tensor] = offset
    return offsets, max((align(offset + tensor.size) for tensor, offset in offsets.items()), default=0)


def kernel_scratch(program: Program) -> int:
    """What kernels take from the temp allocator.

    Loading looks each one up there, with no other memory to fall back on, and topk sorts pairs of a value and an index.
    """
    calls = [call for call in program.calls if isinstance(call, KernelCall)]
    sorted_rows = [tensors_in(call.arguments)[0] for call in calls if call.operator == "aten::topk.values"]
    needs = [_KERNEL_LOOKUP * len(call.arguments) for call in calls]
    return max([0, *needs, *(16 * max(x.shape, default=1) + 16 for x in sorted_rows)])


def runtime_bytes(program: Program) -> int:
    """What loading the method allocates besides tensor data.

    The sizes are those of ExecuTorch's structures with 64-bit pointers, so on Cortex-M this is an upper bound.
    """
    method, evalue, tensor_impl, boxed_list, instruction, pointer = 192, 16, 80, 32, 24, 8
    delegate = 256  # the runtime's record, and the Ethos-U backend's handle
    total = method + sum(evalue + tensor_impl + align(4 * len(tensor.shape)) for tensor in program.tensors)
    for value in program.values:
        if isinstance(value, tuple | ValueList):
            length = len(value.items if isinstance(value, ValueList) else value)
            total += evalue + boxed_list + length * (evalue + pointer + 8)
        elif not isinstance(value, Tensor):
            total += evalue
    for call in program.calls:
        total += instruction + pointer * len(call.arguments)
        total += delegate if isinstance(call, DelegateCall) else _KERNEL_LOOKUP * len(call.arguments)
    return align(total + len(program.inputs))
