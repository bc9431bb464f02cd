"""Turns a CPU part into calls to ExecuTorch's kernels. Only this module imports `executorch.exir`, which is slow."""

import operator
import warnings
from collections.abc import Iterator, Sequence

import executorch.kernels.quantized  # noqa: F401  (registers them)
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from torch.fx import Node

from armc.artifacts.containers.pte import file as pte
from armc.artifacts.containers.pte.program import Program, Tensor, ValueList
from armc.artifacts.containers.pte.runtime import HostMethod, firmware_kernels
from armc.artifacts.containers.pte.wiring import CpuPart
from armc.errors import ArmcError, CannotLowerError, Refusal, UnsupportedError
from armc.frontend.files import MAX_STEPS
from armc.graph.symbol import as_module, aten, is_constant, origin_of, shape_of
from armc.pipeline import checks
from armc.pipeline.partition import Part

_RECURRENT = (aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input)  # batch_first is last


@torch.no_grad()
def kernel_program(part: Part, values: dict[Node, torch.Tensor]) -> Program:
    """The result is run on `values`, a sample of each node, and held against PyTorch."""
    for node in part.nodes:
        if str(node.target).startswith("aten.rand"):
            raise CannotLowerError("its result is random, so it cannot be checked; make it an input")
        if node.target in _RECURRENT and shape_of(node.all_input_nodes[0])[bool(node.args[-1])] > MAX_STEPS:
            raise CannotLowerError(f"ExecuTorch would unroll over {MAX_STEPS} steps too; pass the state in and out")
    module = as_module(part.graph())
    sample = tuple(values[x].clone(memory_format=torch.contiguous_format) for x in part.inputs.values())
    if not sample:
        arrays = (y.numpy() for y in module())
        return Program([], [Tensor(y.dtype.name, y.shape, constant=y.tobytes()) for y in arrays], [])
    try:
        with warnings.catch_warnings(action="ignore"):
            edge = to_edge(
                torch.export.export(module, sample),
                compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
            )
            # Memory is planned again for the whole method, where no tensor is a view of another.
            data = edge.to_executorch(ExecutorchBackendConfig(remove_view_copy=False)).buffer
    except Exception as error:
        raise CannotLowerError("ExecuTorch has no kernel for it either") from error
    program = pte.read(data).methods[0].program
    if missing := [kernel for kernel in program.kernels if kernel not in firmware_kernels()]:
        raise CannotLowerError(f"ExecuTorch has no kernel for it either in firmware ({', '.join(missing)})")
    gives_scalar = any(not isinstance(call.arguments[-1], Tensor | ValueList) for call in program.calls)
    if gives_scalar or any(x.dim_order for x in program.tensors):
        raise CannotLowerError("ExecuTorch's kernels for it need dynamic shapes or another memory layout")
    try:
        actual = HostMethod(program)([x.numpy() for x in sample])
    except ArmcError as error:
        raise CannotLowerError("ExecuTorch's kernel refuses these arguments too") from error
    checks.check_close(
        [*map(_real, module(*sample))], [_real(torch.from_numpy(y)) for y in actual], "ExecuTorch's kernels"
    )
    return program


def without_kernels(part: Part, values: dict[Node, torch.Tensor]) -> Iterator[tuple[Node, str]]:
    """The nodes that fail on their own, each with the reason."""
    for node in (node for node in part.nodes if node.target is not operator.getitem):
        items = [user for user in node.users if user.target is operator.getitem]
        inputs = {x.name: x for x in node.all_input_nodes if not is_constant(x)}
        try:
            kernel_program(Part(False, [node, *items], inputs, {y.name: y for y in items or [node]}, {}), values)
        except CannotLowerError as error:
            yield node, str(error)


def _real(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def cpu_parts(parts: Sequence[Part], values: dict[Node, torch.Tensor], target: str) -> list[CpuPart]:
    """Raises with every operator that the CPU cannot run either."""
    found, refusals, partitions = [], [], 0
    for part in parts:
        if part.on_npu:
            partitions += 1
            continue
        try:
            found.append(CpuPart(kernel_program(part, values), list(part.inputs), list(part.outputs), partitions))
        except CannotLowerError as error:
            blamed = [*without_kernels(part, values)] or [(node, str(error)) for node in part.nodes]
            if not blamed:
                raise ArmcError(f"cannot copy {', '.join(part.inputs)} on the CPU") from error
            refusals += [Refusal(origin_of(node), f"the NPU cannot run it, and {why}") for node, why in blamed]
    if refusals:
        raise UnsupportedError(target, refusals)
    return found
