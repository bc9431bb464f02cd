"""Any exported program to one with static shapes, in eval mode, in float32 and on the CPU."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from armc.errors import InputError
from armc.frontend.files import MAX_INPUT_ELEMENTS, blame_input, check_node_count
from armc.frontend.modules import cpu_float32, export
from armc.frontend.units import parse_shape
from armc.torch_compat import (
    OpOverload,
    pytree,
    schema_of,
)

aten = torch.ops.aten
_OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)
_TRAIN_MODE = "The model was exported in train mode"
_EXPORT_AGAIN = "Call model.eval() before torch.export.export."


@dataclass(frozen=True)
class Shape:
    """One `--input-shape`."""

    sizes: tuple[int, ...]
    dtype: torch.dtype | None = None

    @classmethod
    def parse(cls, text: str) -> Shape:
        sizes, _, name = text.partition(":")
        dtype = vars(torch).get(name.strip().lower().removeprefix("torch."))
        if name and not isinstance(dtype, torch.dtype):
            raise InputError(f"{name!r} in --input-shape {text} is not a dtype. Use one such as float32 or int64.")
        return cls(parse_shape(sizes), dtype)

    def make_example(self, seed: int) -> torch.Tensor:
        """Normal noise for floats; for the rest ones, which are valid as indices and as masks."""
        if math.prod(self.sizes) > MAX_INPUT_ELEMENTS:
            raise InputError(f"The input {list(self.sizes)} has over {MAX_INPUT_ELEMENTS:,} elements, the limit.")
        if self.dtype is None or self.dtype.is_floating_point:
            return torch.randn(self.sizes, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
        return torch.ones(self.sizes, dtype=self.dtype)


def user_inputs(program: ExportedProgram) -> dict[str, Any]:
    """Each input's name, and its fake tensor or constant value."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return {node.name: node.meta.get("val") for node, spec in pairs if spec.kind == InputKind.USER_INPUT}


def normalize(
    program: ExportedProgram, shapes: Sequence[Shape], given: Any, notes: list[str]
) -> tuple[ExportedProgram, tuple[torch.Tensor, ...], bool]:
    """The program, its flat example, and whether that example is real data. Retraces only if it must."""
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes]
    check_node_count(sum(node.op == "call_function" for node in nodes))
    leaves, is_real = _example(program, shapes, given, notes)
    call = pytree.tree_unflatten(leaves, program.call_spec.in_spec)

    values = [v for node in nodes for v in pytree.tree_leaves(node.meta.get("val")) if isinstance(v, torch.Tensor)]
    training = any(_training_arguments(node) for node in nodes)
    foreign = any(value.dtype in _OTHER_FLOATS or value.device.type != "cpu" for value in values)
    dynamic = any(_is_symbolic(size) for v in user_inputs(program).values() for size in getattr(v, "shape", [v]))
    _refuse_randomness(nodes)
    if training:
        notes.append(f"{_TRAIN_MODE}; batch norm and dropout were switched to eval mode, but not `if self.training`.")
    if any(value.dtype in _OTHER_FLOATS for value in values):
        notes.append("The model was converted to float32.")
    if training or foreign or dynamic:
        with blame_input("The exported program does not run on these inputs", "Give a valid --input-shape."):
            program = export(_inference_module(program), call)
    program = copy.copy(program)
    program._example_inputs, program._guards_code = call, []
    return program, tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)), is_real


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _example(program: ExportedProgram, shapes: Sequence[Shape], given: Any, notes: list[str]) -> tuple[list[Any], bool]:
    inputs = user_inputs(program)
    fakes = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    stored = [leaf for leaf in pytree.tree_leaves(given or program.example_inputs) if isinstance(leaf, torch.Tensor)]
    if shapes and len(shapes) != len(fakes):
        raise InputError(f"The model takes {len(fakes)} inputs ({', '.join(fakes)}). Give one --input-shape for each.")
    if given:
        if len(stored) != len(fakes):
            raise InputError(f"The program takes {len(fakes)} tensors, but example_inputs holds {len(stored)}.")
        shapes = [Shape(tuple(tensor.shape)) for tensor in stored]

    is_real = len(stored) == len(fakes)
    symbols: dict[Any, int] = {}
    for index, (name, fake) in enumerate(fakes.items()):
        sizes = _check_shape(program, name, fake, shapes[index]) if shapes else _fix_shape(program, fake, symbols)
        if not shapes and any(map(_is_symbolic, fake.shape)):
            notes.append(f"Input {name} has a dynamic shape, fixed at {list(sizes)}; --input-shape sets another.")
        inputs[name] = Shape(sizes, fake.dtype).make_example(index)
        if is_real and not stored[index].is_meta:
            real = cpu_float32(stored[index])
            real = real[: sizes[0]] if sizes and real.dim() else real
            if (real.shape, real.dtype) == (sizes, inputs[name].dtype) and real.isfinite().all():
                inputs[name] = real.clone(memory_format=torch.contiguous_format)
                continue
        is_real = False
    return [value.node.hint if isinstance(value, torch.SymInt) else value for value in inputs.values()], is_real


def _fix_shape(program: ExportedProgram, fake: torch.Tensor, symbols: dict[Any, int]) -> tuple[int, ...]:
    """A dynamic batch becomes 1, or its least allowed value; other dynamic sizes stay as in the example."""
    sizes: list[Any] = list(fake.shape)
    for axis, size in enumerate(sizes):
        if _is_symbolic(size):
            expression = size.node.expr
            if axis == 0 and expression.is_symbol:
                least = int(program.range_constraints[expression].lower)
                symbols.setdefault(expression, least if least > 2 else 1)  # export reports 2 for "any size"
            for symbol in expression.free_symbols:
                symbols.setdefault(symbol, int(size.node.shape_env.backed_var_to_val[symbol]))
            sizes[axis] = expression.subs(symbols)
    return tuple(map(int, sizes))


def _check_shape(program: ExportedProgram, name: str, fake: torch.Tensor, shape: Shape) -> tuple[int, ...]:
    def allows(size: Any, wanted: int) -> bool:
        if not _is_symbolic(size):
            return bool(size == wanted)
        bounds = program.range_constraints.get(size.node.expr)
        return bounds is None or bool(bounds.lower <= max(wanted, 2) and wanted <= bounds.upper)

    same_dtype = shape.dtype in (None, fake.dtype) or (fake.is_floating_point() and shape.dtype == torch.float32)
    if len(shape.sizes) != fake.dim() or not all(map(allows, fake.shape, shape.sizes, strict=True)) or not same_dtype:
        ranges = {
            symbol: f"{r.lower}..{r.upper}".replace("int_oo", "") for symbol, r in program.range_constraints.items()
        }
        sizes: Any = fake.shape
        exported = ", ".join(ranges.get(s.node.expr, str(s)) if _is_symbolic(s) else str(s) for s in sizes)
        raise InputError(
            f"Input {name} was exported as [{exported}] {fake.dtype}, which does not allow {list(shape.sizes)}. "
            "Leave out --input-shape, or export the model again with that shape."
        )
    return shape.sizes


def _arguments(node: fx.Node) -> dict[str, Any]:
    if not isinstance(node.target, OpOverload):
        return {}
    return dict(zip((argument.name for argument in schema_of(node.target).arguments), node.args, strict=False)) | dict(
        node.kwargs
    )


def _training_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments that put this node in train mode, each with its value in eval mode."""
    arguments = _arguments(node)
    if "running_mean" in arguments and arguments["running_mean"] is None:
        return {}  # without running statistics, eval mode uses the batch's too
    switches = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}
    return {name: value for name, value in switches.items() if arguments.get(name)}


def _refuse_randomness(nodes: list[fx.Node]) -> None:
    """Train-mode operators that have no switch: stochastic depth, and batch norm once functionalized."""
    for node in nodes:
        operator = getattr(node.target, "overloadpacket", None)
        if operator in (aten.bernoulli, aten.bernoulli_, aten._native_batch_norm_legit_functional):
            raise InputError(f"{_TRAIN_MODE}: it uses {operator}. {_EXPORT_AGAIN}")


def _inference_module(program: ExportedProgram) -> fx.GraphModule:
    def convert(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return torch.float32 if isinstance(value, torch.dtype) and value in _OTHER_FLOATS else value

    def convert_tensors(tensors: dict[str, Any]) -> dict[str, Any]:
        converted = pytree.tree_map_only(torch.Tensor, lambda tensor: cpu_float32(tensor).clone(), dict(tensors))
        parameters = program.graph_signature.parameters
        return {k: torch.nn.Parameter(v, requires_grad=False) if k in parameters else v for k, v in converted.items()}

    private = copy.copy(program)
    private._graph_module = copy.deepcopy(program.graph_module)
    private._state_dict, private._constants = convert_tensors(program.state_dict), convert_tensors(program.constants)
    root = private.module(check_guards=False)
    root._forward_pre_hooks.clear()
    for module in (module for module in root.modules() if isinstance(module, fx.GraphModule)):
        for node in list(module.graph.nodes):
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), convert)
            for name, value in _training_arguments(node).items():
                if name in node.kwargs:
                    node.update_kwarg(name, value)
                else:
                    node.update_arg(list(_arguments(node)).index(name), value)
            counts_batches = node.target is aten.add_.Tensor and "num_batches_tracked" in str(node.args[0].target)
            if counts_batches and not node.users:
                module.graph.erase_node(node)
        module.recompile()
    return root
