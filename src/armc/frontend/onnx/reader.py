"""An ONNX file as a network."""

import functools
import inspect
import re
from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from armc.errors import CannotLowerError, InputError, Origin, Refusal, UnsupportedError
from armc.frontend.foreign.layout import convolves_channels_first, keep_layout
from armc.frontend.foreign.operands import require
from armc.frontend.foreign.recording import UNKNOWN, Recording, Skipped, Slot
from armc.frontend.foreign.rounding import grid_for
from armc.frontend.foreign.shapes import Declared, fixed_shapes
from armc.frontend.images import ImageOptions
from armc.frontend.onnx import arithmetic, file, movement, recurrent, reductions, windows  # noqa: F401  (they fill the table)
from armc.frontend.onnx.quantized import Stored, on_stored, takes_stored
from armc.frontend.onnx.table import OPERATORS, Context, dtype_for, tensor_from
from armc.frontend.programs import Shape
from armc.frontend.sources import Found
from armc.graph.given import Grid

Scope = MutableMapping[str, Any]  # None for the result of a node that was refused


def read(path: Path, shapes: Sequence[Shape]) -> Found:
    recording = Recording()
    model = file.load(path, recording.notes)
    graph = model.graph
    with torch.inference_mode():
        scope = _inputs(graph, shapes, recording)
        _Reader(recording, file.opset_of(model)).run(graph, scope)
        recording.require_no_refusals()
        outputs = [_output(value.name, scope.get(value.name)) for value in graph.output]
    for name, value in scope.items():
        if isinstance(value, Stored) and all(name != slot.key for slot in recording.inputs):
            recording.watch(Slot(name, name, value.grid), value.real)
    if not convolves_channels_first(recording.graph):
        keep_layout(recording.graph)
    found = recording.finish(outputs, file.runtime(model, path, list(map(str, recording.watched))))
    if any((entry.key, entry.value) == ("author", "Ultralytics") for entry in model.metadata_props):
        found.image = ImageOptions((0.0,), (1.0,))
    return found


def _inputs(graph: onnx.GraphProto, shapes: Sequence[Shape], recording: Recording) -> dict[str, Any]:
    constants = {tensor.name for tensor in graph.initializer}  # older files list them as inputs too
    values = [value for value in graph.input if value.name not in constants]
    grids = [_grid_of_input(value, graph) for value in values]
    scope: dict[str, Any] = {}
    fixed = fixed_shapes(list(map(_declared, values, grids, strict=True)), shapes, recording.notes)
    for value, grid, shape in zip(values, grids, fixed, strict=True):
        x = recording.input(Slot(value.name, value.name, grid), shape)
        scope[value.name] = x if grid is None else Stored(x, grid, dtype_for(value.type.tensor_type.elem_type))
    return scope


def _declared(value: onnx.ValueInfoProto, grid: Grid | None) -> Declared:
    kind = value.type.tensor_type
    try:
        dtype = torch.float32 if grid else dtype_for(kind.elem_type)
    except CannotLowerError, ValueError:
        raise InputError(f"Input {value.name} is no tensor of numbers. Export the model with one that is.") from None
    sizes = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in kind.shape.dim]
    return Declared(value.name, sizes if kind.HasField("shape") else None, dtype)


def _grid_of_input(value: onnx.ValueInfoProto, graph: onnx.GraphProto) -> Grid | None:
    """If it holds integers that the model reads with a scale."""
    kind = value.type.tensor_type.elem_type
    if kind not in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8, onnx.TensorProto.INT16):
        return None
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant" and n.attribute}
    for node in graph.node:
        if takes_stored(_name(node)) and node.input[:1] == [value.name] and set(node.input[1:3]) <= constants.keys():
            scale, zero_point, *_ = *(tensor_from(constants[name]) for name in node.input[1:3]), torch.zeros(())
            if scale.numel() == 1:
                return grid_for(scale.item(), int(zero_point), dtype_for(kind))
    return None


def _output(name: str, value: Any) -> tuple[Slot, Tensor]:
    if isinstance(value, Refusal):
        raise UnsupportedError("armc", [value])
    if isinstance(value, Stored):
        return Slot(name, name, value.grid), value.real
    value = tensor_from(value) if isinstance(value, onnx.TensorProto) else value
    if not isinstance(value, Tensor):
        raise InputError(f"The model gives no tensor for its output {name}. Export it with tensors as its outputs.")
    return Slot(name, name), value


def _name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _attribute(proto: onnx.AttributeProto) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        if isinstance(value, bytes):
            return value.decode()
        return tensor_from(value) if isinstance(value, onnx.TensorProto) else value

    return plain(onnx.helper.get_attribute_value(proto))


def _needed(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes that the outputs depend on."""

    def names_read(node: onnx.NodeProto) -> Iterator[str]:
        yield from node.input
        for inner in (attribute.g for attribute in node.attribute):
            yield from (value.name for value in inner.output)
            yield from (name for each in inner.node for name in names_read(each))

    needed, nodes = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if not needed.isdisjoint(filter(None, node.output)):
            needed.update(names_read(node))
            nodes.append(node)
    return reversed(nodes)


class _Reader:
    def __init__(self, recording: Recording, opset: int) -> None:
        self.recording, self.opset = recording, opset

    def run(self, graph: onnx.GraphProto, scope: Scope) -> None:
        scope.update({tensor.name: tensor for tensor in graph.initializer})
        for node in _needed(graph):
            origin = Origin(node.name or next(filter(None, node.output)), _name(node))
            scope.update(dict.fromkeys(node.output))
            if _name(node) not in OPERATORS:
                self.recording.refusals.append(Refusal(origin, UNKNOWN))
                continue
            with self.recording.operator(origin):
                results = self._results(node, scope)
                scope.update(zip(node.output, results, strict=False))
                missing = [name for name in node.output[len(results) :] if name]
                scope.update({name: Refusal(origin, f"its result {name} is not supported") for name in missing})

    def _value(self, name: str, scope: Scope) -> Any:
        if name not in scope:
            raise CannotLowerError(f"it reads {name}, which no earlier node gives; the file is damaged")
        value = scope[name]
        if isinstance(value, Refusal):
            self.recording.refusals.append(value)
        if value is None or isinstance(value, Refusal):
            raise Skipped
        return tensor_from(value) if isinstance(value, onnx.TensorProto) else value

    def _results(self, node: onnx.NodeProto, scope: Scope) -> list[Any]:
        def run(graph: onnx.GraphProto, inputs: Sequence[Any]) -> list[Any]:
            inner = ChainMap(dict(zip((value.name for value in graph.input), inputs, strict=False)), scope)
            self.run(graph, inner)
            return [self._value(value.name, inner) for value in graph.output]

        name, attributes = _name(node), {proto.name: _attribute(proto) for proto in node.attribute}
        if _takes_context(OPERATORS[name]):
            attributes["context"] = Context(self.opset, len(list(filter(None, node.output))), self.recording, run)

        def function(*operands: Any) -> list[Any]:
            try:
                results = OPERATORS[name](*operands, **attributes)
            except TypeError as error:
                unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
                require(not unknown, f"the attribute {unknown and unknown[1]}")
                raise
            return results if isinstance(results, list) else [results]

        operands = [self._value(each, scope) if each else None for each in node.input]
        if any(isinstance(x, Stored) for x in operands) and not takes_stored(name):
            return on_stored(name, function, operands)
        return function(*operands)


@functools.cache
def _takes_context(function: Any) -> bool:
    return inspect.isfunction(function) and "context" in inspect.signature(function).parameters
