"""ExecuTorch's .pte: a method that calls the Ethos-U backend, and CPU kernels where it needs them."""

from collections.abc import Sequence

from armc.artifacts.containers.execution import Executable, Step
from armc.artifacts.containers.interface import Artifact, Container, Contents, Files, NpuProgram, Written
from armc.artifacts.containers.pte import file
from armc.artifacts.containers.pte.interpreter import Interpreter
from armc.artifacts.containers.pte.program import (
    DelegateCall,
    KernelCall,
    Tensor,
    Value,
    kernel_scratch,
    plan_memory,
    runtime_bytes,
)
from armc.artifacts.containers.pte.runtime import verify
from armc.artifacts.containers.pte.wiring import wire
from armc.artifacts.description import (
    UNSTATED,
    DelegateInfo,
    Description,
    MethodInfo,
    TensorInfo,
    describe_program,
    sha256,
)
from armc.artifacts.manifest import Estimate
from armc.artifacts.tensors import align
from armc.backends.ethos_u import blob
from armc.errors import InputError


class Pte(Container):
    name = "pte"
    title = "an ExecuTorch .pte file"
    suffixes = (".pte",)
    cpu_kernels = True
    feature_scales = True
    keeps_state = True

    def write(self, contents: Contents) -> Written:
        program = wire(contents.manifest, *map(blob.pack, contents.programs), cpu_parts=contents.cpu_parts)
        data = file.write(program)
        verify(data)
        _, planned = plan_memory(program)
        scratch = max([kernel_scratch(program), *(each.scratch for each in contents.programs)])
        return Written({".pte": data}, len(data), scratch, planned, runtime_bytes(program), program.kernels)

    def recognizes(self, data: bytes) -> bool:
        return data[4:8] == file.IDENTIFIER

    def read(self, files: Files) -> Artifact:
        data = files[".pte"]
        contents = file.read(data)
        if not contents.methods:
            raise InputError("the .pte has no method")
        description = Description(
            container=self.name,
            size=len(data),
            sha256=sha256(data),
            methods=[_describe(method, contents.named_data) for method in contents.methods],
            segments=[len(segment) for segment in contents.segments],
            named_data={key: len(value) for key, value in contents.named_data.items()},
        )
        method = next(method for method in contents.methods if method.name == description.main.name)
        calls = [call for call in method.program.calls if isinstance(call, DelegateCall)]
        blobs = [blob.unpack(call.blob, contents.named_data) for call in calls if call.backend == blob.BACKEND_ID]

        def load(npus: Sequence[Step]) -> Executable:
            interpreter = Interpreter(method, blobs, npus)
            return Executable(interpreter, interpreter.has_state)

        return Artifact(description, list(map(_npu_program, blobs)), load)

    def memory_macros(self, estimate: Estimate) -> dict[str, str]:
        return {
            "PLANNED_SIZE": f"{estimate.planned}u /* inputs, outputs and state */",
            "RUNTIME_SIZE": f"{estimate.runtime}u /* the method allocator, without the planned memory */",
            "SCRATCH_SIZE": f"{align(estimate.scratch, 32)}u /* the temp allocator; align it to 32 */",
            "FAST_SCRATCH_SIZE": f"{estimate.fast_scratch}u /* ethosu_fast_scratch */",
        }


def _npu_program(data: blob.Blob) -> NpuProgram:
    return NpuProgram(data.command_stream, data.weights, data.scratch, UNSTATED, data.inputs, data.outputs)


def _describe(method: file.Method, named_data: dict[str, bytes]) -> MethodInfo:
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
    return describe_program(call.backend, len(call.blob), _npu_program(blob.unpack(call.blob, named_data)))
