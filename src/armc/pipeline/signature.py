"""How a model is called, and where the batch lies in what it takes and gives."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from armc.errors import InputError
from armc.frontend.models import Model

Axes = tuple[int | None, ...]


class Signature:
    def __init__(self, model: Model, original: nn.Module | None) -> None:
        program = model.program
        self.example, self.original, self.names = program.example_inputs, original, model.input_names
        self.tensor_examples, self.out_spec = model.example, program.call_spec.out_spec
        outputs = [spec.arg for spec in program.graph_signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
        self.fixed_outputs = {index: arg.value for index, arg in enumerate(outputs) if hasattr(arg, "value")}
        self._doubled_shapes: dict[Axes, list[torch.Size]] = {}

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
        axes, sizes = [], set()
        for name, x, example in zip(self.names, inputs, self.tensor_examples, strict=True):
            changed = [axis for axis, (a, b) in enumerate(zip(example.shape, x.shape, strict=False)) if a != b]
            sizes |= {(example.shape[axis], x.shape[axis]) for axis in changed}
            is_batch = all(axis == 0 or example.shape[axis] == 1 for axis in changed)
            if x.dim() != example.dim() or len(changed) > 1 or len(sizes) > 1 or not is_batch:
                raise InputError(
                    f"Input {name} has shape {list(x.shape)} and its example {list(example.shape)}. "
                    "Only the batch size may differ, and it must be the same for all inputs."
                )
            axes.append(changed[0] if changed else None)
        size, batch = sizes.pop() if sizes else (1, 1)
        return tuple(axes), size, batch

    def output_axes(self, axes: Axes, shapes: Sequence[torch.Size], size: int) -> list[int | None]:
        """Those that grow when the float model gets twice the batch; failing that, the first of the batch's length."""
        if axes not in self._doubled_shapes:
            self._doubled_shapes[axes] = self._run_doubled(axes)
        if len(doubled := self._doubled_shapes[axes]) != len(shapes):
            return [shape.index(size) if size in shape else None for shape in shapes]
        return [
            next((axis for axis in range(len(old)) if len(new) == len(old) and new[axis] != old[axis]), None)
            for old, new in zip(shapes, doubled, strict=True)
        ]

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
