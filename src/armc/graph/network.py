"""From an exported program to a flat graph without mutation, subgraphs or parameters."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode

from armc.errors import CannotLowerError, InputError, Origin, Refusal, UnsupportedError
from armc.graph.driver import erase_unused
from armc.graph.given import Given, given_by
from armc.graph.symbol import Symbol, aten, call, copy_graph, node_of, out_of_place, outputs_of, placeholder
from armc.torch_compat import (
    HigherOrderOperator,
    OpOverload,
    name_of,
    pytree,
    schema_of,
)

MAX_LOOP_STEPS = 1024
_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_FRAME = re.compile(r'File "(.*)", line (\d+)')
# These may return their input although their schemas do not say so.
_UNDECLARED_VIEWS = (operator.getitem, aten.dropout.default, aten.type_as.default, aten.einsum.default)
_READS_ONLY_SHAPE = (aten.sym_size.int, aten.sym_numel.default, aten.size.default)


class _FirstOfEquals(TorchFunctionMode):
    """PyTorch leaves the order of equal values in topk open. armc takes the first, so its checks expect that."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not aten.topk.default or args[0].dim() == 0:
            return func(*args, **kwargs or {})
        x, count, *rest = args
        dim, largest = [*rest, *(-1, True)[len(rest) :]][:2]
        return [part.narrow(dim, 0, count) for part in x.sort(dim=dim, descending=largest, stable=True)]


@dataclass(frozen=True, eq=False)
class Port:
    """An input or output. Where the model's own tensor is x, the graph's is `(x - offset) / gain`."""

    name: str
    gain: Tensor | None = None  # both broadcast against the tensor
    offset: Tensor | None = None

    def inward(self, x: Tensor) -> Tensor:
        return x if self.gain is None or self.offset is None else ((x.double() - self.offset) / self.gain).float()

    def outward(self, y: Tensor) -> Tensor:
        return y if self.gain is None or self.offset is None else (y.double() * self.gain + self.offset).float()


@dataclass(frozen=True, eq=False)
class State:
    """An output of the graph that is an input of the next call."""

    name: str
    input: int
    output: int
    initial: Tensor | None  # None if each sample brings its own value
    held_by: Literal["model", "caller"]


@dataclass
class Network:
    """The graph takes the inputs and then the model's state, and gives the outputs and then the new state.

    State that the caller holds is one of the inputs and one of the outputs.
    """

    graph: Graph
    inputs: list[Port]
    outputs: list[Port]
    states: list[State]
    reference: Callable[[Sequence[Tensor]], list[Tensor]]  # what the graph must compute, from outside armc's passes
    given: Given | None = None  # if the model is already quantized

    @property
    def state(self) -> dict[str, Tensor]:
        """What the model itself holds, before the first call."""
        return {s.name: s.initial for s in self.states if s.held_by == "model" and s.initial is not None}

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return [(state.input, state.output) for state in self.states]


def held_states(initial: Mapping[str, Tensor], inputs: int, outputs: int) -> list[State]:
    """The model's own state, for a graph that has this many inputs and outputs before it."""
    return [State(name, inputs + at, outputs + at, x, "model") for at, (name, x) in enumerate(initial.items())]


def in_pytorch(function: Callable[..., Sequence[Tensor]]) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """A function of tensors as a network's reference."""

    @torch.no_grad()
    def reference(inputs: Sequence[Tensor]) -> list[Tensor]:
        with _FirstOfEquals():
            return list(function(*(x.clone(memory_format=torch.contiguous_format) for x in inputs)))

    return reference


def network_of(source: ExportedProgram | Network, input_names: Sequence[str]) -> Network:
    """With a graph that is the caller's to change."""
    if isinstance(source, Network):
        return replace(source, graph=copy_graph(source.graph))
    return import_program(source, input_names)


def import_program(program: ExportedProgram, input_names: Sequence[str]) -> Network:
    _refuse_unusable(program)
    if not _mutations_are_local(program):
        program = program.run_decompositions({})
    stored, graph = program.state_dict | program.constants, Graph()
    updated = [spec.target for spec in program.graph_signature.output_specs if spec.kind in _UPDATES]
    state = {str(name): stored[str(name)].detach() for name in updated}
    likes = [
        like for spec, like in _input_values(program) if spec.kind is InputKind.USER_INPUT and isinstance(like, Tensor)
    ]
    with torch.inference_mode():
        inputs = [placeholder(graph, *pair) for pair in (*zip(input_names, likes, strict=True), *state.items())]
        results = _inline(graph, program.graph_module, _bind(program, list(state), inputs))
        graph.output([node_of(graph, y) for y in _outputs(program, results)])
    erase_unused(graph.nodes)

    def exported(*given: Tensor) -> list[Tensor]:
        return _outputs(program, program.graph_module(*_bind(program, list(state), given)))

    outputs = [Port(f"output_{index}") for index in range(len(outputs_of(graph)) - len(state))]
    states = held_states(state, len(input_names), len(outputs))
    return Network(graph, list(map(Port, input_names)), outputs, states, in_pytorch(exported), given_by(program))


def _refuse_unusable(program: ExportedProgram) -> None:
    stored, signature = program.state_dict | program.constants, program.graph_signature
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        is_learned = spec.kind is InputKind.PARAMETER or str(spec.target).endswith(("running_mean", "running_var"))
        if is_learned and node.users and not stored[str(spec.target)].isfinite().all():
            raise InputError(
                f"{spec.target} holds NaN or infinity, as after training diverges; use an earlier checkpoint"
            )
    results = [getattr(spec.arg, "value", 0) for spec in signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    if all(result is None for result in results):
        raise InputError("the model has no output; let its forward return a tensor")
    if text := next((result for result in results if isinstance(result, str)), None):
        raise InputError(f"the model has the text {text!r} among its outputs; return only tensors and numbers")


def _input_values(program: ExportedProgram) -> list[tuple[InputSpec, Any]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return [(spec, node.meta.get("val")) for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True)]


def _bind(program: ExportedProgram, state: list[str], inputs: Sequence[Tensor]) -> list[Any]:
    """The arguments of the program's own graph, given the model's inputs and state."""
    given, split = iter(inputs), len(inputs) - len(state)
    stored = program.state_dict | program.constants | dict(zip(state, inputs[split:], strict=True))
    arguments: list[Any] = []
    for spec, like in _input_values(program):
        if spec.kind is not InputKind.USER_INPUT:
            arguments.append(stored[str(spec.target)] if spec.target in state else stored[str(spec.target)].detach())
        else:
            arguments.append(next(given) if isinstance(like, Tensor) else getattr(spec.arg, "value", None))
    return arguments


def _outputs(program: ExportedProgram, results: Sequence[Any]) -> list[Tensor]:
    pairs = list(zip(program.graph_signature.output_specs, results, strict=True))
    ordered = [y for kinds in ((OutputKind.USER_OUTPUT,), _UPDATES) for spec, y in pairs if spec.kind in kinds]
    return [y if isinstance(y, Tensor) else torch.tensor(y) for y in ordered if y is not None]


def _mutations_are_local(program: ExportedProgram) -> bool:
    """Whether every in-place operator writes a tensor that is not stored and not read through another name.

    Then it can simply be replaced, which spares a retrace by torch.
    """
    user_inputs = set(program.graph_signature.user_inputs)
    for module in program.graph_module.modules():
        nodes = list(module.graph.nodes)
        position = {node: index for index, node in enumerate(nodes)}
        aliases: dict[Node, list[Node]] = {}
        for node in nodes:
            op = node.target
            is_alias = isinstance(op, OpOverload) and any(result.alias_info for result in schema_of(op).returns)
            source = node.args[0] if (is_alias or op in _UNDECLARED_VIEWS) and node.args else None
            family = aliases[node] = aliases[source] if isinstance(source, Node) else []
            if isinstance(op, OpOverload) and schema_of(op).is_mutable:
                is_stored = bool(family) and family[0].op != "call_function"
                is_stored = is_stored and not (module is program.graph_module and family[0].name in user_inputs)
                read_later = any(position[user] > position[node] for view in family for user in view.users)
                if is_stored or read_later or out_of_place(op) is None:
                    return False
            family.append(node)
    return True


def _inline(graph: Graph, module: GraphModule, inputs: Sequence[Any]) -> Any:
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node.op == "call_function" and node.users:
            origin, last = _origin(node), next(iter(reversed(graph.nodes)), None)
            try:
                values[node] = _record(graph, node, *map_arg((node.args, node.kwargs), values.__getitem__))
            except CannotLowerError as error:
                raise UnsupportedError("An NPU", [Refusal(origin, str(error))]) from error
            for new in reversed(graph.nodes):
                if new is last:
                    break
                new.meta.setdefault("origin", origin)
    return map_arg(module.graph.output_node().args[0], values.__getitem__)


def _record(graph: Graph, node: Node, args: Any, kwargs: Any) -> Any:
    op: Any = node.target
    match op.__name__:
        case "wrap_with_set_grad_enabled" | "wrap_with_autocast":
            start = next(index for index, arg in enumerate(args) if isinstance(arg, GraphModule))
            return _inline(graph, args[start], args[start + 1 :])
        case "cond":
            return _both_branches(graph, *args)
        case "while_loop":
            return _unroll(graph, *args)
    if not isinstance(op, OpOverload):
        if isinstance(op, HigherOrderOperator):
            raise CannotLowerError("this kind of control flow is not supported; write it as a Python loop")
        return op(*args, **kwargs)
    if op in _READS_ONLY_SHAPE:
        return op(torch.empty(args[0].shape, device="meta"), *args[1:])
    if op is aten.as_strided.default and not _is_dense(node.args[0]):
        raise CannotLowerError("it reads the storage of a view; call .clone() on its input first")
    pure = out_of_place(op) if schema_of(op).is_mutable else op
    assert pure is not None
    is_known = not any(isinstance(arg, Symbol) for arg in pytree.tree_leaves((args, kwargs)))
    if is_known and op is not aten.scalar_tensor.default and torch.Tag.nondeterministic_seeded not in op.tags:
        result = pure(*args, **kwargs)
        result = result.zero_() if "empty" in op.__name__ else result
    else:
        result = call(graph, pure, *args, **kwargs)
    return result.to(args[0].dtype) if pure is not op and result.dtype is not args[0].dtype else result


def _is_dense(node: Any) -> bool:
    return node.meta["val"].is_contiguous() and node.meta["val"].storage_offset() == 0


def _both_branches(graph: Graph, predicate: Any, then: GraphModule, otherwise: GraphModule, operands: Any) -> Any:
    if not isinstance(predicate, Symbol):
        return _inline(graph, then if predicate else otherwise, operands)
    pairs = zip(_inline(graph, then, operands), _inline(graph, otherwise, operands), strict=True)
    return [torch.where(predicate.reshape(()).bool(), a, b) for a, b in pairs]


def _unroll(graph: Graph, condition: GraphModule, body: GraphModule, carried: Any, others: Any) -> Any:
    for _ in range(MAX_LOOP_STEPS + 1):
        (proceed,) = pytree.tree_leaves(_inline(graph, condition, [*carried, *others]))
        if isinstance(proceed, Symbol):
            raise CannotLowerError("the number of steps depends on the data; count to a fixed bound and use where")
        if not proceed:
            return carried
        carried = _inline(graph, body, [*carried, *others])
    raise CannotLowerError(f"the loop takes over {MAX_LOOP_STEPS} steps; compile its body and loop in the firmware")


def _origin(node: Node) -> Origin:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    file, line = next((frame for frame in reversed(frames) if "/torch/" not in frame[0]), (frames or [("", "")])[-1])
    name = name_of(node.target) or getattr(node.target, "__name__", "")
    return Origin(paths[-1] if paths else "", name, f"{Path(file).name}:{line}" if file else "")
