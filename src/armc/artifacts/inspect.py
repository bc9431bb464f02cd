"""Describes any Ethos-U .pte from its bytes alone, whichever compiler wrote it."""

import hashlib
import struct

from pydantic import BaseModel

from armc.artifacts.containers.pte import file as container
from armc.artifacts.containers.pte.program import (
    DelegateCall,
    KernelCall,
    Tensor,
    Value,
    align,
    kernel_scratch,
    runtime_bytes,
)
from armc.backends.ethos_u import blob
from armc.backends.ethos_u.vela import Placement


class TensorInfo(BaseModel):
    dtype: str  # for a value that is not a tensor, its Python type
    shape: list[int]
    dim_order: list[int] | None = None  # None for contiguous


class NpuTensor(BaseModel):
    shape: list[int]  # padded to rank 6
    element_size: int
    address: int  # in the scratch area


class DelegateInfo(BaseModel):
    """Sizes are in bytes. Another backend's delegate has only `backend` and `size`."""

    backend: str
    size: int
    target: str | None = None
    command_stream: int = 0
    weights: int = 0
    scratch: int = 0
    inputs: list[NpuTensor] = []
    outputs: list[NpuTensor] = []


class MethodInfo(BaseModel):
    name: str
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    state: list[TensorInfo]
    delegates: list[DelegateInfo]
    kernels: list[str]
    kernel_calls: int
    planned: int
    scratch: int
    ram: int  # without what depends on the memory mode, which a .pte does not record


class Description(BaseModel):
    size: int
    sha256: str
    methods: list[MethodInfo]
    segments: list[int]  # sizes
    named_data: dict[str, int]


def describe(pte: bytes) -> Description:
    contents = container.read(pte)
    return Description(
        size=len(pte),
        sha256=hashlib.sha256(pte).hexdigest(),
        methods=[_method(method, contents.named_data) for method in contents.methods],
        segments=[len(segment) for segment in contents.segments],
        named_data={key: len(data) for key, data in contents.named_data.items()},
    )


def _method(method: container.Method, named_data: dict[str, bytes]) -> MethodInfo:
    program = method.program
    delegates = [_delegate(call, named_data) for call in program.calls if isinstance(call, DelegateCall)]
    scratch = max([kernel_scratch(program), *(delegate.scratch for delegate in delegates)])
    return MethodInfo(
        name=method.name,
        inputs=[_tensor(value) for value in program.inputs],
        outputs=[_tensor(value) for value in program.outputs],
        state=[_tensor(tensor) for tensor in program.tensors if tensor.initial is not None],
        delegates=delegates,
        kernels=program.kernels,
        kernel_calls=sum(isinstance(call, KernelCall) for call in program.calls),
        planned=method.planned,
        scratch=scratch,
        ram=method.planned + align(scratch) + runtime_bytes(program),
    )


def _tensor(value: Value) -> TensorInfo:
    if not isinstance(value, Tensor):
        return TensorInfo(dtype=type(value).__name__, shape=[])
    dim_order = list(value.dim_order) if value.dim_order else None
    return TensorInfo(dtype=value.dtype, shape=list(value.shape), dim_order=dim_order)


def _delegate(call: DelegateCall, named_data: dict[str, bytes]) -> DelegateInfo:
    if call.backend != blob.BACKEND_ID:
        return DelegateInfo(backend=call.backend, size=len(call.blob))
    contents = blob.unpack(call.blob, named_data)
    return DelegateInfo(
        backend=call.backend,
        size=len(call.blob),
        target=_target(contents.command_stream),
        command_stream=len(contents.command_stream),
        weights=len(contents.weights),
        scratch=contents.scratch,
        inputs=[_npu_tensor(placement) for placement in contents.inputs],
        outputs=[_npu_tensor(placement) for placement in contents.outputs],
    )


def _npu_tensor(placement: Placement) -> NpuTensor:
    return NpuTensor(shape=list(placement.shape), element_size=placement.element_size, address=placement.address)


def _target(command_stream: bytes) -> str | None:
    """A stream starts with the value of the CONFIG register that the driver compares with the NPU's."""
    if not command_stream.startswith(b"COP1\x01") or len(command_stream) < 12:
        return None
    (config,) = struct.unpack_from("<I", command_stream, 8)
    family = {0: "u55", 1: "u65", 2: "u85"}.get(config >> 28)
    return f"ethos-{family}-{1 << (config & 0xF)}" if family else None
