"""Loads a TFLite file, in the one form that both armc and LiteRT are given."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils
from torch import Tensor

from armc.errors import CannotLowerError, InputError
from armc.frontend.files import blame_input, check_node_count
from armc.frontend.foreign.recording import Runtime
from armc.frontend.foreign.rounding import grid_for
from armc.frontend.tflite.table import dtype_for
from armc.graph.given import Grid

_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_FLOATS = (schema.TensorType.FLOAT32, schema.TensorType.FLOAT16)
_HYBRID_OPERATORS = (  # those that can pair float activations with integer weights
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"),
    *("UNIDIRECTIONAL_SEQUENCE_LSTM", "EMBEDDING_LOOKUP"),
)


@dataclass(frozen=True)
class Variable:
    """State, as tensors of the main graph."""

    name: str
    old: int
    new: int
    initial: Any  # a constant of the file, or None for zeros


def load(path: Path, notes: list[str]) -> Any:
    with blame_input(f"Cannot read {path}", "It is damaged, or not a TensorFlow Lite model."):
        content = path.read_bytes()
        if content[4:8] != b"TFL3":
            raise ValueError("it lacks the mark TFL3")
        model: Any = flatbuffer_utils.read_model_from_bytearray(content)
        model.signatureDefs = model.metadata = model.metadataBuffer = None
        for graph in model.subgraphs:
            graph.operators, graph.inputs = graph.operators or [], graph.inputs or []
        check_node_count(sum(len(graph.operators) for graph in model.subgraphs))
        if any(code.customCode == b"ethos-u" for code in model.operatorCodes or ()):
            raise InputError(
                f"{path} was already compiled by Vela: it holds a command stream in place of its layers. "
                "Give the .tflite file that Vela was given."
            )
        tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
        if model.externalBuffers or any(tensor.externalBuffer for tensor in tensors):
            raise InputError(f"{path} keeps its weights in another file. Convert the model with its weights inside.")
        for tensor in tensors:
            tensor.shape = tensor.shape or []
            if tensor.quantization and len(tensor.shape) == 1:  # older converters gave a bias the axis of its weights
                tensor.quantization.quantizedDimension = 0
        if _dequantize_hybrid_weights(model):
            notes.append("Only the file's weights are quantized, so it counts as a float model with their values.")
        if not model.subgraphs[0].outputs:
            raise ValueError("it has no outputs")
    return model


def operator_name(model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    return text(code.customCode) if number == schema.BuiltinOperator.CUSTOM else _NAMES.get(number, f"number {number}")


def text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def scales_of(tensor: Any) -> tuple[Tensor, Tensor] | None:
    """With the zero points, both shaped to broadcast against the tensor."""
    quantization = tensor.quantization
    if tensor.type in _FLOATS or not quantization or not np.any(quantization.scale):
        return None
    later_axes = len(tensor.shape) - 1 - quantization.quantizedDimension
    shape = [-1, *[1] * later_axes] if len(quantization.scale) > 1 else []
    zero_points = torch.tensor([0] if quantization.zeroPoint is None else quantization.zeroPoint)
    return torch.tensor(quantization.scale).reshape(shape), zero_points.reshape(shape if len(zero_points) > 1 else [])


def grid_in(tensor: Any) -> Grid | None:
    if (scales := scales_of(tensor)) is None:
        return None
    if scales[0].numel() > 1:
        raise CannotLowerError("only activations with one scale can be kept; quantize them per tensor")
    return grid_for(scales[0].item(), int(scales[1]), dtype_for(tensor.type))


def data_of(model: Any, tensor: Any) -> Tensor | None:
    """A constant as it is stored."""
    data = model.buffers[tensor.buffer].data
    if data is None or not len(data):
        return torch.zeros(tensor.shape, dtype=dtype_for(tensor.type)) if 0 in tensor.shape else None
    if tensor.sparsity or (tensor.quantization and tensor.quantization.detailsType):
        raise CannotLowerError("its weights are sparse or quantized in blocks; convert the model without that")
    raw = torch.from_numpy(np.frombuffer(data, np.int8).copy())
    if tensor.type == schema.TensorType.INT4:  # two in a byte, the low one first
        return torch.stack([raw << 4 >> 4, raw >> 4], 1).flatten()[: np.prod(tensor.shape)].reshape(tensor.shape)
    return raw.view(dtype_for(tensor.type)).reshape(tensor.shape)


def _dequantize_hybrid_weights(model: Any) -> bool:
    """LiteRT would round such an operator's float input with a scale that it finds at run time, which no NPU can."""
    found = False
    for graph in model.subgraphs:
        for operator in graph.operators:
            is_float = bool(operator.outputs) and graph.tensors[operator.outputs[0]].type == schema.TensorType.FLOAT32
            if not is_float or operator_name(model, operator) not in _HYBRID_OPERATORS:
                continue
            for tensor in (graph.tensors[index] for index in operator.inputs if index >= 0):
                if (scales := scales_of(tensor)) and (integers := data_of(model, tensor)) is not None:
                    real = (integers.float() - scales[1]) * scales[0]
                    model.buffers.append(schema.BufferT(data=real.numpy().ravel().view(np.uint8)))
                    tensor.buffer = len(model.buffers) - 1
                    tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None
                    found = True
    return found


def expose_variables(model: Any) -> list[Variable]:
    """Take out the operators that read and write variables, so that state goes in and out like any tensor."""
    main = model.subgraphs[0]
    initial: dict[str, Any] = {}
    old: dict[str, int] = {}
    new: dict[str, int] = {}
    same: dict[int, int] = {}  # what a read gives is a tensor that is already there

    def handles(graph: Any) -> dict[int, str]:
        found = (op for op in graph.operators if operator_name(model, op) == "VAR_HANDLE")
        return {op.outputs[0]: text(op.builtinOptions.container) + text(op.builtinOptions.sharedName) for op in found}

    names, kept = handles(main), []
    for operator in main.operators:
        operator.inputs = [same.get(index, index) for index in operator.inputs or ()]
        match operator_name(model, operator):
            case "CALL_ONCE":
                setup = model.subgraphs[operator.builtinOptions.initSubgraphIndex]
                writes = (op.inputs for op in setup.operators if operator_name(model, op) == "ASSIGN_VARIABLE")
                initial |= {handles(setup)[handle]: setup.tensors[value] for handle, value in writes}
            case "READ_VARIABLE":
                name = names[operator.inputs[0]]
                same[operator.outputs[0]] = new[name] if name in new else old.setdefault(name, operator.outputs[0])
            case "ASSIGN_VARIABLE":
                new[names[operator.inputs[0]]] = operator.inputs[1]
            case other if other != "VAR_HANDLE":
                kept.append(operator)
    main.operators, main.outputs = kept, [same.get(index, index) for index in main.outputs]
    variables = [Variable(name, index, new.get(name, index), initial[name]) for name, index in old.items()]
    held = (index for index, tensor in enumerate(main.tensors) if tensor.isVariable)
    return [*variables, *(Variable(text(main.tensors[index].name), index, index, None) for index in held)]


def runtime(model: Any, variables: Sequence[Variable], path: Path, is_quantized: bool) -> Runtime:
    """Integers go through the reference kernels, which are also those of TensorFlow Lite Micro."""
    main = model.subgraphs[0]
    main.inputs += [variable.old for variable in variables if not main.tensors[variable.old].isVariable]
    main.outputs += [variable.new for variable in variables if variable.new not in (variable.old, *main.outputs)]
    kernels = OpResolverType.BUILTIN_REF if is_quantized else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    problem, remedy = f"LiteRT cannot run {path}", "Check --input-shape and the data, or convert the model again."
    with blame_input(problem, remedy):
        interpreter = Interpreter(
            model_content=bytes(flatbuffer_utils.convert_object_to_bytearray(model)),
            num_threads=1,
            experimental_op_resolver_type=kernels,
            experimental_preserve_all_tensors=is_quantized,
        )
        interpreter.allocate_tensors()
    lock = threading.Lock()  # an interpreter has one set of tensors

    def run(inputs: Mapping[int, Tensor], wanted: Sequence[int]) -> list[Tensor]:
        with lock, blame_input(problem, remedy):
            for index, x in inputs.items():
                interpreter.set_tensor(index, x.to(dtype_for(main.tensors[index].type)).contiguous().numpy())
            interpreter.invoke()
            results = [torch.from_numpy(np.asarray(interpreter.get_tensor(index))) for index in wanted]
        return [y.float() if y.is_floating_point() else y for y in results]

    return run
