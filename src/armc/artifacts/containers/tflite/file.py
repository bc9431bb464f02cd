"""Writes and reads .tflite files. Field numbers are those of TensorFlow Lite's `schema.fbs`."""

import struct
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np
from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator
from ethosu.vela.tflite.TensorType import TensorType

from armc import flatbuffer
from armc.artifacts.containers.arena import Arena, Slot
from armc.artifacts.description import DelegateInfo, TensorInfo, describe_program
from armc.artifacts.tensors import ALIGNMENT
from armc.errors import InputError
from armc.flatbuffer import Fields, Scalar, Table, Vector

MODEL = IntEnum("MODEL", "version codes subgraphs description buffers metadata_buffer metadata", start=0)
CODE = IntEnum("CODE", "narrow_builtin custom version builtin", start=0)
SUBGRAPH = IntEnum("SUBGRAPH", "tensors inputs outputs operators name", start=0)
TENSOR = IntEnum("TENSOR", "shape type buffer name quantization is_variable", start=0)
QUANTIZATION = IntEnum("QUANTIZATION", "min max scale zero_point", start=0)
OPERATOR = IntEnum("OPERATOR", "code inputs outputs options_type options custom_options", start=0)

IDENTIFIER = b"TFL3"
_ETHOS_U = "ethos-u"
_OPTIONS = b"\x01\x04\x01"  # the flexbuffer integer 1, which the kernel requires
_PLAN = "OfflineMemoryAllocation"
_PLAN_HEADER = 3  # words: its version, the number of subgraphs, and the number of tensors
_UNPLANNED = -1
_TYPES = {code: name.lower() for name, code in vars(TensorType).items() if name.isupper()}
_OPERATORS = {code: name for name, code in vars(BuiltinOperator).items() if name.isupper()}


def write(arena: Arena, description: str) -> bytes:
    """Without the plan the model would still run, but the NPU and the application would use different addresses."""
    buffers: list[Fields] = [{}]
    tensors: list[Fields] = []
    offsets: list[int] = []

    def add_buffer(data: bytes) -> Scalar:
        buffers.append({0: Vector("B", data, ALIGNMENT)})
        return Scalar("I", len(buffers) - 1)

    def add(tensor: TensorInfo, offset: int, data: bytes = b"") -> int:
        tensors.append(_write_tensor(tensor) | ({TENSOR.buffer: add_buffer(data)} if data else {}))
        offsets.append(offset)
        return len(tensors) - 1

    def area(name: str, size: int) -> TensorInfo:
        return TensorInfo(name=name, dtype="uint8", shape=[size])

    commands = add(area("ethos_u_command_stream", len(arena.command_stream)), _UNPLANNED, arena.command_stream)
    weights = add(area("read_only", len(arena.weights)), _UNPLANNED, arena.weights)
    scratch = add(area("scratch", arena.scratch), 0)
    fast_scratch = add(area("scratch_fast", arena.fast_scratch), 0) if arena.fast_scratch else scratch
    inputs = [add(*slot) for slot in arena.inputs]
    outputs = [add(*slot) for slot in arena.outputs]
    operands = [index for index, slot in zip(inputs, arena.inputs, strict=True) if arena.is_read(slot)]
    operator: Fields = {
        OPERATOR.inputs: Vector("i", [commands, weights, scratch, fast_scratch, *operands]),
        OPERATOR.outputs: Vector("i", outputs),
        OPERATOR.custom_options: Vector("B", _OPTIONS),
    }
    subgraph: Fields = {
        SUBGRAPH.tensors: tensors,
        SUBGRAPH.inputs: Vector("i", inputs),
        SUBGRAPH.outputs: Vector("i", outputs),
        SUBGRAPH.operators: [operator],
        SUBGRAPH.name: "main",
    }
    custom = BuiltinOperator.CUSTOM
    plan = add_buffer(np.array([0, 1, len(offsets), *offsets], "<i4").tobytes())
    model: Fields = {
        MODEL.version: Scalar("I", 3),
        MODEL.codes: [
            {CODE.narrow_builtin: Scalar("B", custom), CODE.custom: _ETHOS_U, CODE.builtin: Scalar("i", custom)}
        ],
        MODEL.subgraphs: [subgraph],
        MODEL.description: description,
        MODEL.buffers: buffers,
        MODEL.metadata: [{0: _PLAN, 1: plan}],
    }
    return flatbuffer.build(model, IDENTIFIER, len(arena.command_stream) + len(arena.weights) + 4096)


def _write_tensor(tensor: TensorInfo) -> Fields:
    fields: Fields = {
        TENSOR.shape: Vector("i", tensor.shape),
        TENSOR.type: Scalar("B", getattr(TensorType, tensor.dtype.upper())),
        TENSOR.name: tensor.name,
    }
    if tensor.scale is not None:
        scale, zero_point = Vector("f", [tensor.scale]), Vector("q", [tensor.zero_point])
        fields[TENSOR.quantization] = {QUANTIZATION.scale: scale, QUANTIZATION.zero_point: zero_point}
    return fields


@dataclass
class Model:
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    planned: int  # the arena's size
    delegates: list[DelegateInfo] = field(default_factory=list)
    cpu_operators: list[str] = field(default_factory=list)
    arena: Arena | None = None  # if the whole model is one NPU program
    obstacle: str = ""  # otherwise, why not


def read(data: bytes) -> Model:
    try:
        return _read(Table(data))
    except struct.error, ValueError, LookupError, TypeError:
        raise InputError("the .tflite file is damaged or cut short") from None


def _read(root: Table) -> Model:
    subgraph, buffers = root.tables(MODEL.subgraphs)[0], root.tables(MODEL.buffers)
    tensors = subgraph.tables(SUBGRAPH.tensors)
    plans = [buffers[entry.scalar(1, "I")].data(0) for entry in root.tables(MODEL.metadata) if entry.string(0) == _PLAN]
    offsets = np.frombuffer(plans[0], "<i4")[_PLAN_HEADER:].tolist() if plans else [_UNPLANNED] * len(tensors)
    slots = [Slot(_read_tensor(tensor), offsets[index]) for index, tensor in enumerate(tensors)]
    inputs, outputs = subgraph.vector(SUBGRAPH.inputs, "I"), subgraph.vector(SUBGRAPH.outputs, "I")
    planned = max((slot.end for slot in slots if slot.address != _UNPLANNED), default=0)
    model = Model([slots[index].tensor for index in inputs], [slots[index].tensor for index in outputs], planned)

    codes = [_operator_name(code) for code in root.tables(MODEL.codes)]
    for operator in subgraph.tables(SUBGRAPH.operators):
        if (name := codes[operator.scalar(OPERATOR.code, "I")]) != _ETHOS_U:
            model.cpu_operators.append(name)
            continue
        commands, weights, scratch, fast_scratch, *operands = operator.vector(OPERATOR.inputs, "I")
        results = operator.vector(OPERATOR.outputs, "I")
        arena = Arena(
            command_stream=buffers[tensors[commands].scalar(TENSOR.buffer, "I")].data(0),
            weights=buffers[tensors[weights].scalar(TENSOR.buffer, "I")].data(0),
            scratch=slots[scratch].tensor.shape[0],
            fast_scratch=0 if fast_scratch == scratch else slots[fast_scratch].tensor.shape[0],
            inputs=[slots[index] for index in operands],
            outputs=[slots[index] for index in results],
        )
        model.delegates.append(
            describe_program(_ETHOS_U, len(arena.command_stream) + len(arena.weights), arena.program)
        )

    if not model.delegates:
        model.obstacle = "the .tflite has no ethos-u operator; compile it with Vela first"
    elif names := ", ".join(sorted(set(model.cpu_operators))):
        model.obstacle = f"the .tflite leaves {names} to the CPU, and armc runs only NPU programs"
    elif any(tensor.scalar(TENSOR.is_variable, "B") for tensor in tensors):
        model.obstacle = "the .tflite keeps variables in its arena, which armc does not run"
    elif len(model.delegates) > 1 or set(operands) - set(inputs) or set(outputs) - set(results):
        model.obstacle = "the .tflite is not one NPU program from its inputs to its outputs"
    elif any(slots[index].address == _UNPLANNED for index in (*operands, *results)) or slots[scratch].address:
        model.obstacle = (
            f"the .tflite has lost its {_PLAN}, so the NPU and the application would use different addresses"
        )
    else:
        unread = arena.scratch
        given = [slots[x] if x in operands else Slot(slots[x].tensor, max(unread, slots[x].address)) for x in inputs]
        model.arena = replace(arena, inputs=given, outputs=[slots[index] for index in outputs])
    return model


def _operator_name(code: Table) -> str:
    builtin = max(code.scalar(CODE.builtin, "i"), code.scalar(CODE.narrow_builtin, "B"))
    return code.string(CODE.custom) or _OPERATORS.get(builtin, f"operator {builtin}")


def _read_tensor(table: Table) -> TensorInfo:
    quantization = table.table(TENSOR.quantization)
    return TensorInfo(
        name=table.string(TENSOR.name),
        dtype=_TYPES[table.scalar(TENSOR.type, "B")],
        shape=list(table.vector(TENSOR.shape, "I")),
        scale=next(iter(quantization.vector(QUANTIZATION.scale, "f")), None),
        zero_point=next(iter(quantization.vector(QUANTIZATION.zero_point, "q")), None),
    )
