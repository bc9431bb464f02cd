"""The .tosa file: TOSA 1.0 written with tosa-tools' serializer, and read back."""

import hashlib
import importlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import tosa_serializer as ts
from tosa.Attribute import Attribute
from tosa.TosaGraph import TosaGraph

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
    "rounding_mode": ts.RoundingMode.SINGLE_ROUND,
    "input_unsigned": False,
    "output_unsigned": False,
    "round": False,
}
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
_ATTRIBUTE_TABLES = {number: name for name, number in vars(Attribute).items() if name.endswith("Attribute")}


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
    attr = value.attrs[name]
    if name in ("min_val", "max_val"):
        return list(torch.tensor([attr], dtype=value.dtype).numpy().tobytes())
    if name == "acc_type":
        return _DTYPES[attr]
    return getattr(ts.ResizeMode, attr) if name == "mode" else attr


def deserialize(content: bytes) -> Graph:
    """Read a file that `serialize` wrote. Scales are not in it, so the encodings are bare."""
    block = TosaGraph.GetRootAs(content).Regions(0).Blocks(0)
    tensors = {tensor.Name(): tensor for tensor in _vector(block, "Tensors")}
    shapes = {
        shape.Name(): tuple(_bytes(shape).view(np.int64)[: shape.Rank()].tolist()) for shape in _vector(block, "Shapes")
    }

    def declare(name: bytes, op: str) -> Value:
        tensor = tensors[name]
        return Value(op, (), tuple(_vector(tensor, "Shape")), Encoding(_TORCH_DTYPES[tensor.Type()]))

    values = {name: declare(name, "INPUT") for name in _vector(block, "Inputs")}
    inputs = list(values.values())
    for operator in _vector(block, "Operators"):
        op, name = ts.Op(operator.Op()).name, operator.Outputs(0)
        if op == "CONST_SHAPE":
            continue
        value = values[name] = declare(name, op)
        if value.is_constant:
            value.attrs["values"] = _tensor(_bytes(tensors[name]), value.dtype, value.shape)
            continue
        signature, operands = SIGNATURES.get(op, Signature()), _vector(operator, "Inputs")
        split = len(operands) - len(signature.operands)
        value.inputs = tuple(values[operand] for operand in operands[:split])
        for key, operand in zip(signature.operands, operands[split:], strict=True):
            value.attrs[key] = shapes[operand] if operand in shapes else values[operand].data
        for key in signature.attributes:
            if key not in _ALWAYS:
                value.attrs[key] = _read_attribute(operator, value, key)
    return Graph(inputs, [values[name] for name in _vector(block, "Outputs")])


def _vector(table: Any, name: str) -> list[Any]:
    return [getattr(table, name)(index) for index in range(getattr(table, name + "Length")())]


def _bytes(table: Any) -> np.ndarray:
    return table.DataAsNumpy() if table.DataLength() else np.zeros(0, np.uint8)


def _tensor(raw: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    count = math.prod(shape)
    if dtype is INT48:  # six bytes each
        wide = np.pad(raw[: 6 * count].reshape(count, 6), ((0, 0), (2, 0)))
        return torch.from_numpy(wide.view(np.int64) >> 16).reshape(shape)
    return torch.from_numpy(raw[: count * dtype.itemsize].copy()).view(dtype).reshape(shape)


def _read_attribute(operator: Any, value: Value, key: str) -> Any:
    kind = _ATTRIBUTE_TABLES[operator.AttributeType()]
    table = getattr(importlib.import_module(f"tosa.{kind}"), kind)()
    table.Init(operator.Attribute().Bytes, operator.Attribute().Pos)
    name = key.title().replace("_", "")
    if key in ("min_val", "max_val"):
        return _tensor(np.array(_vector(table, name), np.uint8), value.dtype, ()).item()
    if hasattr(table, name + "Length"):
        return tuple(_vector(table, name))
    attr = getattr(table, name)()
    return _TORCH_DTYPES[attr] if key == "acc_type" else ts.ResizeMode(attr).name if key == "mode" else attr
