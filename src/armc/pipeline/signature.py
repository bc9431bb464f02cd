"""How a model is called, and where the batch lies in what it takes and gives."""

import contextlib
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from armc.errors import InputError
from armc.frontend.models import Model
from armc.torch_compat import (
    pytree,
)

Axes = tuple[int | None, ...]


class Signature:
    def __init__(self, model: Model, original: nn.Module | None) -> None:
        program = model.program
        assert isinstance(program, ExportedProgram)
        self.example, self.original = program.example_inputs, original
        self.tensor_examples, self.out_spec = model.example, program.call_spec.out_spec
        outputs = [spec.arg for spec in program.graph_signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
        self.fixed_outputs = {index: arg.value for index, arg in enumerate(outputs) if hasattr(arg, "value")}
        self._probed: dict[Axes, list[torch.Size]] = {}

    def tensors(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """In the graph's order, however the arguments were passed."""
        given, example = self._by_name(args, kwargs), self._by_name(*self.example)
        if given.keys() != example.keys():
            raise InputError(f"The module was prepared for the arguments {list(example)}, and got {list(given)}.")
        tensors = []
        for name in example:
            leaves, spec = pytree.tree_flatten(example[name])
            for expected, leaf in zip(leaves, spec.flatten_up_to(given[name]), strict=True):
                if isinstance(expected, Tensor):
                    tensors.append(leaf)
                elif leaf != expected:
                    raise InputError(f"The module was prepared with {name} fixed at {expected!r}, and got {leaf!r}.")
        return tensors

    def _by_name(self, args: Any, kwargs: dict[str, Any]) -> dict[Any, Any]:
        parameters = inspect.signature(self.original.forward).parameters.values() if self.original else ()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return {names[index] if index < len(names) else index: arg for index, arg in enumerate(args)} | kwargs

    def batching(self, inputs: Sequence[Tensor]) -> tuple[Axes, int, int]:
        """The axis on which each input differs from its example, the example's length there, and the inputs'."""
        changes = [
            [(axis, a, b) for axis, (a, b) in enumerate(itertools.zip_longest(example.shape, x.shape)) if a != b]
            for x, example in zip(inputs, self.tensor_examples, strict=True)
        ]
        axes = tuple(change[0][0] if change else None for change in changes)
        (size, batch), *others = {(a, b) for change in changes for _, a, b in change} or {(1, 1)}
        if others or not (size and batch) or any(change[1:] for change in changes) or not self._is_batch(axes, size):
            given, wanted = ([list(x.shape) for x in each] for each in (inputs, self.tensor_examples))
            raise InputError(
                f"The inputs have shapes {given} and their examples {wanted}. Only the batch size may differ."
            )
        return axes, size, batch

    def _is_batch(self, axes: Axes, size: int) -> bool:
        """Another axis than the first may be a sequence or channels, which cannot be cut into calls."""
        return 0 in axes or not any(axes) or (size == 1 and bool(self._doubled_shapes(axes)))

    def output_axes(self, axes: Axes, shapes: Sequence[torch.Size], size: int) -> list[int | None]:
        """Those that grow when the float model gets twice the batch; failing that, the first of the batch's length."""
        if len(doubled := self._doubled_shapes(axes)) != len(shapes):
            return [shape.index(size) if size in shape else None for shape in shapes]
        return [
            next((axis for axis in range(len(old)) if len(new) == len(old) and new[axis] != old[axis]), None)
            for old, new in zip(shapes, doubled, strict=True)
        ]

    def _doubled_shapes(self, axes: Axes) -> list[torch.Size]:
        if axes not in self._probed:
            self._probed[axes] = self._run_doubled(axes)
        return self._probed[axes]

    def _run_doubled(self, axes: Axes) -> list[torch.Size]:
        doubled = (
            x.clone() if a is None else torch.cat([x, x], a) for x, a in zip(self.tensor_examples, axes, strict=True)
        )
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(doubled), self.example)
        with torch.no_grad(), contextlib.suppress(RuntimeError, ValueError, AssertionError):  # its batch is fixed
            outputs = pytree.tree_leaves(self.original(*args, **kwargs)) if self.original else []
            return [torch.as_tensor(y).shape for y in outputs if y is not None]
        return []

    def structured(self, outputs: Sequence[Tensor]) -> Any:
        leaves: list[Any] = list(outputs)
        for index, value in self.fixed_outputs.items():
            leaves[index : index + (value is not None)] = [value]  # the graph has numbers as tensors, and no None
        return pytree.tree_unflatten(leaves, self.out_spec)
