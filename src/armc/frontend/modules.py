"""Eager modules to exported programs."""

import contextlib
import copy
import io
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from armc.errors import InputError, Origin, Refusal, UnsupportedError
from armc.frontend.files import MAX_STEPS, blame_input, check_model_size, check_node_count, plain_name
from armc.frontend.state import Call, check_kept, consecutive_outputs, move_to_buffers, probe
from armc.torch_compat import (
    pytree,
)


def cpu_float32(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        raise InputError("The model has tensors on the meta device, which hold no values. Load its weights first.")
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)


def copy_for_inference(module: nn.Module) -> nn.Module:
    """A float32 copy on the CPU and in eval mode."""
    check_model_size("The model", sum(parameter.nbytes for parameter in module.parameters()))
    check_node_count(sum(next(layer.children(), None) is None for layer in module.modules()))
    # Tensors that are plain attributes are missed by `to`, and `deepcopy` rejects computed ones, as of weight_norm.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    memo: dict[int, Any] = {id(t): cpu_float32(t).clone() for t in attributes if isinstance(t, torch.Tensor)}
    with blame_input("Cannot copy the model", "Pass torch.export.export(model.eval(), inputs) instead."):
        module = copy.deepcopy(module, memo)._apply(cpu_float32)
    with contextlib.suppress(NotImplementedError):  # an exported module has its mode in its graph
        module.eval()
    return module


def export_module(original: nn.Module, call: Call) -> ExportedProgram:
    """Export a private copy of the user's module, with its state in buffers."""
    module = copy_for_inference(original)
    tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
    shapes = ", ".join(f"{list(t.shape)} {str(t.dtype).removeprefix('torch.')}" for t in tensors) or "no input"
    remedy = "Give one --input-shape per input, with :int64 after it for indices."
    with blame_input(f"The model does not run on {shapes}", remedy), _blame_code(), _step_limit(module):
        memory = probe(module, call, _NodeLimit())
        initial = copy_for_inference(original) if memory.changed or memory.is_state else module
        move_to_buffers(module, initial, memory)
        expected = consecutive_outputs(initial, call) if memory.is_state else None
    remedy = "Rewrite that part of forward so that torch.export.export accepts it."
    with blame_input("torch.export cannot capture the model", remedy):
        program = export(module, call)
        if expected is not None:
            check_kept(program, call, expected, initial, memory)
    return program


def _blame_code() -> contextlib.AbstractContextManager[None]:
    """For the errors that no other input would cure."""
    return blame_input(
        "The model's code fails", "Correct it in the model's source.", (AttributeError, NameError, ImportError)
    )


def export(module: nn.Module, call: Call) -> ExportedProgram:
    # A failed export prints its partial graph. Separate copies keep one tensor given twice from becoming one input.
    with contextlib.redirect_stderr(io.StringIO()):
        program = torch.export.export(module, *pytree.tree_map_only(torch.Tensor, torch.clone, call), strict=False)
    for spec in program.graph_signature.input_specs:
        spec.target = spec.target and plain_name(spec.target)
    for tensors in (program.state_dict, program.constants):
        for name in [name for name in tensors if plain_name(name) != name]:
            tensors[plain_name(name)] = tensors.pop(name)
    return program


class _NodeLimit(TorchFunctionMode):
    """Counts operations as they run, because exporting a model that is over the limit would take minutes."""

    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and function.__name__ not in ("__get__", "contiguous"):
            self.count += 1
            check_node_count(self.count)
        return result


@contextlib.contextmanager
def _step_limit(module: nn.Module) -> Iterator[None]:
    def check(path: str, layer: nn.RNNBase, args: tuple[Any, ...]) -> None:
        x = args[0] if args and isinstance(args[0], torch.Tensor) else torch.empty(0)
        if (steps := x.shape[int(layer.batch_first and x.dim() == 3)]) > MAX_STEPS:
            reason = f"{steps} steps exceed the {MAX_STEPS} that are unrolled; pass the state in and out"
            raise UnsupportedError("An NPU", [Refusal(Origin(path, layer.mode.lower()), reason)])

    with contextlib.ExitStack() as hooks:
        for path, layer in module.named_modules():
            if isinstance(layer, nn.RNNBase):
                hooks.enter_context(layer.register_forward_pre_hook(partial(check, path)))
        yield
