"""A TensorFlow Lite file as a network."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from armc.errors import CannotLowerError, InputError, Origin, Refusal
from armc.frontend.files import blame_input
from armc.frontend.foreign.layout import keep_layout
from armc.frontend.foreign.operands import check_steps, either, numbers
from armc.frontend.foreign.recording import UNKNOWN, Recording, Skipped, Slot
from armc.frontend.foreign.rounding import rounded, to_integers, to_real
from armc.frontend.foreign.shapes import Declared, fixed_shapes
from armc.frontend.programs import Shape
from armc.frontend.sources import Found
from armc.frontend.tflite import arithmetic, file, movement, recurrent, windows  # noqa: F401  (they fill the table)
from armc.frontend.tflite.table import OPERATORS, Operator, activated, dtype_for
from armc.graph.symbol import inputs_of, is_constant

Values = dict[int, Tensor | None]  # by a tensor's index; None for the result of an operator that was refused


def read(path: Path, shapes: Sequence[Shape]) -> Found:
    recording = Recording()
    model = file.load(path, recording.notes)
    main, reader = model.subgraphs[0], _Reader(model, recording)
    with blame_input(f"Cannot read {path}", "Convert the model again."), torch.inference_mode():
        variables = file.expose_variables(model)
        values = reader.inputs(shapes)
        values |= {variable.old: reader.state(variable) for variable in variables}
        reader.run(main, values)
        recording.require_no_refusals()
        ends = [*main.outputs, *(variable.new for variable in variables)]
        outputs = [(reader.slot(index), reader.value(main, values, index)) for index in ends]
        for operator in main.operators:
            for index in operator.outputs:
                recording.watch(reader.slot(index), reader.value(main, values, index))
    if any(variable.initial is None for variable in variables):
        recording.notes.append("The file's LSTM keeps its state between calls. Reset it before each new sequence.")
    keep_layout(recording.graph)
    for node in inputs_of(recording.graph):
        node.meta["rounds_twice"] = bool(recording.watched)  # as the integer kernels' convolutions do
    return recording.finish(outputs, file.runtime(model, variables, path, bool(recording.watched)))


class _Reader:
    def __init__(self, model: Any, recording: Recording) -> None:
        self.model, self.main, self.recording = model, model.subgraphs[0], recording
        self.control: dict[str, Operator] = {
            "IF": self._if,
            "WHILE": self._while,
            "STABLEHLO_COMPOSITE": self._composite,
        }

    def slot(self, index: int) -> Slot:
        tensor = self.main.tensors[index]
        return Slot(index, file.text(tensor.name), file.grid_in(tensor))

    def inputs(self, shapes: Sequence[Shape]) -> Values:
        tensors = [self.main.tensors[index] for index in self.main.inputs]
        fixed, values = fixed_shapes(list(map(_declared, tensors)), shapes, self.recording.notes), Values()
        for index, tensor, shape in zip(self.main.inputs, tensors, fixed, strict=True):
            tensor.shape = list(shape.sizes)
            values[index] = self.recording.input(self.slot(index), shape)
        return values

    def state(self, variable: file.Variable) -> Tensor:
        tensor, grid = self.main.tensors[variable.old], self.slot(variable.old).grid
        if grid != self.slot(variable.new).grid:
            raise InputError(f"The variable {variable.name} is written and read with two scales. Convert it again.")
        initial = torch.zeros(tensor.shape, dtype=_real_dtype(tensor))
        if variable.initial:
            if (stored := file.data_of(self.model, variable.initial)) is None:
                raise InputError(f"The variable {variable.name} has no constant first value. Convert it with one.")
            initial = stored.to(initial.dtype) if grid is None else to_real(stored, grid)
        return self.recording.held(Slot(variable.old, variable.name, grid), initial)

    def value(self, graph: Any, values: Values, index: int) -> Tensor:
        if index in values:
            if (known := values[index]) is None:
                raise Skipped
            return known
        tensor = graph.tensors[index]
        if (data := file.data_of(self.model, tensor)) is None:
            raise CannotLowerError(f"it reads {file.text(tensor.name)}, which has no value; the file is damaged")
        if scales := file.scales_of(tensor):
            return self.recording.dequantized(data, *scales)
        return data.to(_real_dtype(tensor))

    def run(self, graph: Any, values: Values) -> None:
        for position, operator in enumerate(graph.operators):
            name, outputs = file.operator_name(self.model, operator), operator.outputs or []
            # A converter joins the names of all the layers that it fused.
            layer = file.text(graph.tensors[outputs[0]].name).partition(";")[0] if outputs else ""
            origin = Origin(layer or f"operator {position}", name)
            values |= dict.fromkeys(outputs)
            if name not in OPERATORS and name not in self.control:
                self.recording.refusals.append(Refusal(origin, UNKNOWN))
                continue
            with self.recording.operator(origin):
                operands = [None if index < 0 else self.value(graph, values, index) for index in operator.inputs]
                options = operator.builtinOptions or operator.builtinOptions2
                results = (OPERATORS.get(name) or self.control[name])(options, *operands)
                if name == "CAST" and (grid := file.grid_in(graph.tensors[operator.inputs[0]])):
                    results = to_integers(results, grid)
                results = results if isinstance(results, list) else [activated(options, results)]
                held = [index for index in operator.inputs if index >= 0 and graph.tensors[index].isVariable]
                for index, y in zip([*outputs, *held], results, strict=True):
                    values[index] = self._stored(y, graph.tensors[index], name)

    def _stored(self, y: Tensor, tensor: Any, name: str) -> Tensor:
        if (grid := file.grid_in(tensor)) is None:
            return y if y.dtype is _real_dtype(tensor) else y.to(_real_dtype(tensor))
        y = to_real(y, grid) if name == "CAST" else y
        if is_constant(y):
            integers = to_integers(y, grid).to(dtype_for(tensor.type))
            return self.recording.dequantized(integers, torch.tensor(grid.scale), torch.tensor(grid.zero_point))
        return rounded(y, grid)

    def _called(self, index: int, operands: Sequence[Tensor]) -> list[Tensor]:
        graph = self.model.subgraphs[index]
        values: Values = dict(zip(graph.inputs, operands, strict=True))
        self.run(graph, values)
        return [self.value(graph, values, each) for each in graph.outputs]

    def _if(self, options: Any, condition: Tensor, *operands: Tensor) -> list[Tensor]:
        sides = (options.thenSubgraphIndex, options.elseSubgraphIndex)
        if is_constant(condition):
            return self._called(sides[0] if condition.item() else sides[1], operands)
        return either(condition, *(functools.partial(self._called, side, operands) for side in sides))

    def _while(self, options: Any, *operands: Tensor) -> list[Tensor]:
        carried = list(operands)
        for step in itertools.count(1):
            if not numbers(self._called(options.condSubgraphIndex, carried)[0], "condition")[0]:
                break
            check_steps(step)
            carried = self._called(options.bodySubgraphIndex, carried)
        return carried

    def _composite(self, options: Any, *operands: Tensor) -> list[Tensor]:
        return self._called(options.decompositionSubgraphIndex, operands)


def _real_dtype(tensor: Any) -> torch.dtype:
    dtype = dtype_for(tensor.type)
    return torch.float32 if dtype.is_floating_point or file.grid_in(tensor) else dtype


def _declared(tensor: Any) -> Declared:
    sizes = ["?" if size < 0 else size for size in tensor.shapeSignature or tensor.shape]
    return Declared(file.text(tensor.name), sizes, _real_dtype(tensor))
