"""What a compiled file says about itself, whichever compiler wrote it."""

import hashlib
import struct
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel

from armc.backends.ethos_u.emulator.decoder import LARGEST_REGION
from armc.backends.ethos_u.vela import Placement

if TYPE_CHECKING:
    from armc.artifacts.containers.interface import NpuProgram


UNSTATED = LARGEST_REGION  # so the stream may use any amount


class TensorInfo(BaseModel):
    dtype: str  # for a value that is not a tensor, its Python type
    shape: list[int]
    dim_order: list[int] | None = None  # None for contiguous
    name: str | None = None
    scale: float | None = None
    zero_point: int | None = None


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
    fast_scratch: int | None = None  # a .pte does not record it
    inputs: list[NpuTensor] = []
    outputs: list[NpuTensor] = []


class MethodInfo(BaseModel):
    name: str
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    state: list[TensorInfo] = []
    delegates: list[DelegateInfo]
    kernels: list[str] = []
    kernel_calls: int = 0
    planned: int
    scratch: int
    ram: int  # without what depends on the memory mode


class Description(BaseModel):
    container: str
    size: int  # in flash
    sha256: str
    methods: list[MethodInfo]
    segments: list[int] = []  # sizes
    named_data: dict[str, int] = {}

    @property
    def main(self) -> MethodInfo:
        return next((method for method in self.methods if method.name == "forward"), self.methods[0])


class Npu(NamedTuple):
    product: int
    log2_macs: int


def npu_of(command_stream: bytes) -> Npu | None:
    """A stream starts with the value of the CONFIG register that the driver compares with the NPU's."""
    if not command_stream.startswith(b"COP1\x01") or len(command_stream) < 12:
        return None
    (config,) = struct.unpack_from("<I", command_stream, 8)
    return Npu(config >> 28, config & 0xF)


def describe_program(backend: str, size: int, program: NpuProgram) -> DelegateInfo:
    npu = npu_of(program.command_stream)
    family = npu and {0: "u55", 1: "u65", 2: "u85"}.get(npu.product)
    return DelegateInfo(
        backend=backend,
        size=size,
        target=f"ethos-{family}-{1 << npu.log2_macs}" if npu and family else None,
        command_stream=len(program.command_stream),
        weights=len(program.weights),
        scratch=program.scratch,
        fast_scratch=None if program.fast_scratch == UNSTATED else program.fast_scratch,
        inputs=[_npu_tensor(placement) for placement in program.inputs],
        outputs=[_npu_tensor(placement) for placement in program.outputs],
    )


def sha256(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()


def _npu_tensor(placement: Placement) -> NpuTensor:
    return NpuTensor(shape=list(placement.shape), element_size=placement.element_size, address=placement.address)
