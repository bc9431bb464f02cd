"""The .tosa file: TOSA 1.0 written with tosa-tools' serializer, and read back."""

import hashlib
import math
import struct
from typing import Any, NamedTuple

import numpy as np
import torch
from tosa_tools import tosa_serializer as ts

from armc.flatbuffer import Table
from armc.tosa.ir import INT48, Encoding, Graph, Value


class Signature(NamedTuple):
    """What follows an operator's tensor inputs: compile-time operands, then attributes, in the schema's order."""

    operands: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()


_ZERO_POINTS = ("input_zp", "weight_zp")
_CONVOLUTION = Signature(_ZERO_POINTS, ("pad", "stride", "dilation", "local_bound", "acc_type"))
_AXIS, _AXIS_AND_NAN = Signature((), ("axis",)), Signature((), ("axis", "nan_mode"))
SIGNATURES = {
    "ARGMAX": _AXIS_AND_NAN,
    "ARITHMETIC_RIGHT_SHIFT": Signature((), ("round",)),
    "AVG_POOL2D": Signature(("input_zp", "output_zp"), ("kernel", "stride", "pad", "acc_type")),
    "CLAMP": Signature((), ("min_val", "max_val", "nan_mode")),
    "CONCAT": _AXIS,
    "CONV2D": _CONVOLUTION,
    "DEPTHWISE_CONV2D": _CONVOLUTION,
    "MATMUL": Signature(("a_zp", "b_zp")),
    "MAXIMUM": Signature((), ("nan_mode",)),
    "MAX_POOL2D": Signature((), ("kernel", "stride", "pad", "nan_mode")),
    "MINIMUM": Signature((), ("nan_mode",)),
    "MUL": Signature(("shift",)),
    "PAD": Signature(("padding", "pad_const")),
    "REDUCE_MAX": _AXIS_AND_NAN,
    "REDUCE_SUM": _AXIS,
    "RESCALE": Signature(
        ("multiplier", "shift", "input_zp", "output_zp"),
        ("scale32", "rounding_mode", "per_channel", "input_unsigned", "output_unsigned"),
    ),
    "RESHAPE": Signature(("shape",)),
    "RESIZE": Signature(("scale", "offset", "border"), ("mode",)),
    "REVERSE": _AXIS,
    "SLICE": Signature(("start", "size")),
    "TABLE": Signature(("table",)),
    "TILE": Signature(("multiples",)),
    "TRANSPOSE": Signature((), ("perms",)),
}
_ALWAYS = {
    "local_bound": False,
    "nan_mode": ts.NanPropagationMode.PROPAGATE,
    "input_unsigned": False,
    "output_unsigned": False,
}
_DEFAULTS = {"round": False, "rounding_mode": "SINGLE_ROUND"}
_DTYPES = {
    torch.bool: ts.DType.BOOL,
    torch.int8: ts.DType.INT8,
    torch.int16: ts.DType.INT16,
    torch.int32: ts.DType.INT32,
    INT48: ts.DType.INT48,
    torch.float16: ts.DType.FP16,
    torch.float32: ts.DType.FP32,
}
_TORCH_DTYPES = {int(tosa): dtype for dtype, tosa in _DTYPES.items()}


class Serialized(NamedTuple):
    content: bytes
    operators: list[Value | None]  # by position in the file; None for constants


def serialize(graph: Graph) -> Serialized:
    serializer = ts.TosaSerializer("", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
    block = serializer.currRegion.currBasicBlock
    operators: list[Value | None] = []
    constants: dict[Any, str] = {}

    def constant(data: torch.Tensor | tuple[int, ...]) -> str:
        """Equal constants are written once, so that Vela stores them once."""
        is_tensor = isinstance(data, torch.Tensor)
        array = data.contiguous().numpy() if isinstance(data, torch.Tensor) else np.array(data, np.int64)
        dtype = _DTYPES[data.dtype] if isinstance(data, torch.Tensor) else ts.DType.SHAPE
        key = (is_tensor, array.dtype, array.shape, hashlib.sha1(array.data).digest())
        if key not in constants:
            constants[key] = f"c{len(constants)}"
            serializer.addConst(list(array.shape), dtype, array, constants[key])
            operators.append(None)
        return constants[key]

    names = {value: f"in{index}" for index, value in enumerate(graph.inputs)}
    for value in graph.inputs:
        block.addTensor(names[value], list(value.shape), _DTYPES[value.dtype])
        block.addInput(names[value])
    for index, value in enumerate(graph.operators()):
        if value.is_constant:
            names[value] = constant(value.data)
            continue
        op, signature = getattr(ts.Op, value.op), SIGNATURES.get(value.op, Signature())
        inputs = [names[operand] for operand in value.inputs] + [constant(value.attrs[k]) for k in signature.operands]
        attribute = ts.TosaSerializerAttribute()
        attribute.setAttribute(op, *(_attribute(value, name) for name in signature.attributes))
        names[value] = f"t{index}"
        block.addTensor(names[value], list(value.shape), _DTYPES[value.dtype])
        serializer.addOperator(op, inputs, [names[value]], attribute)
        operators.append(value)
    for value in graph.outputs:
        block.addOutput(names[value])
    return Serialized(bytes(serializer.serialize()), operators)


def _attribute(value: Value, name: str) -> Any:
    if name in _ALWAYS:
        return _ALWAYS[name]
    attr: Any = (_DEFAULTS | value.attrs)[name]
    if name in ("min_val", "max_val"):
        return list(torch.tensor([attr], dtype=value.dtype).numpy().tobytes())
    if name == "acc_type":
        return _DTYPES[attr]
    if name == "rounding_mode":
        return getattr(ts.RoundingMode, attr)
    return getattr(ts.ResizeMode, attr) if name == "mode" else attr


def deserialize(content: bytes) -> Graph:
    """Read a file that `serialize` wrote. Scales are not in it, so the encodings are bare.

    The numbers are those of the fields in tosa.fbs. tosa-tools' own reader prints a warning for each TOSA 1.0 file.
    """
    block = Table(content).tables(1)[0].tables(1)[0]
    tensors = {tensor.string(0): tensor for tensor in block.tables(2)}
    shapes = {
        shape.string(0): struct.unpack_from(f"<{shape.scalar(1, 'I')}q", shape.data(2)) for shape in block.tables(5)
    }

    def declare(name: str, op: str) -> Value:
        tensor = tensors[name]
        return Value(op, (), tensor.vector(1, "i"), Encoding(_TORCH_DTYPES[tensor.scalar(2, "I")]))

    values = {name: declare(name, "INPUT") for name in block.strings(3)}
    inputs = list(values.values())
    for operator in block.tables(1):
        op, (name,) = ts.Op(operator.scalar(0, "I")).name, operator.strings(4)
        if op == "CONST_SHAPE":
            continue
        value = values[name] = declare(name, op)
        if value.is_constant:
            value.attrs["values"] = _tensor(tensors[name].data(3), value.dtype, value.shape)
            continue
        signature, operands = SIGNATURES.get(op, Signature()), operator.strings(3)
        split = len(operands) - len(signature.operands)
        value.inputs = tuple(values[operand] for operand in operands[:split])
        for key, operand in zip(signature.operands, operands[split:], strict=True):
            value.attrs[key] = shapes[operand] if operand in shapes else values[operand].data
        for number, key in enumerate(signature.attributes):
            if key not in _ALWAYS:
                value.attrs[key] = _read_attribute(operator.table(2), number, key, value)
    return Graph(inputs, [values[name] for name in block.strings(4)])


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    raw, count = np.frombuffer(data, np.uint8), math.prod(shape)
    if dtype is INT48:  # six bytes each
        wide = np.pad(raw[: 6 * count].reshape(count, 6), ((0, 0), (2, 0)))
        return torch.from_numpy(wide.view(np.int64) >> 16).reshape(shape)
    return torch.from_numpy(raw[: count * dtype.itemsize].copy()).view(dtype).reshape(shape)


def _read_attribute(attributes: Table, number: int, key: str, value: Value) -> Any:
    match key:
        case "min_val" | "max_val":
            return _tensor(attributes.data(number), value.dtype, ()).item()
        case "acc_type":
            return _TORCH_DTYPES[attributes.scalar(number, "I")]
        case "mode":
            return ts.ResizeMode(attributes.scalar(number, "I")).name
        case "rounding_mode":
            return ts.RoundingMode(attributes.scalar(number, "I")).name
        case "axis":
            return attributes.scalar(number, "i")
        case "scale32" | "per_channel" | "round":
            return attributes.scalar(number, "?")
    return attributes.vector(number, "i")
