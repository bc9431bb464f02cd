"""Cuts a network into parts that take turns on the CPU and the NPU."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch._export.verifier import TrainingIRVerifier
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_structure

from armc.artifacts.containers.pte.wiring import next_state
from armc.graph.network import Network
from armc.graph.symbol import aten, inputs_of, is_constant, origin_of, outputs_of

_CHEAP = ("clone", "_to_copy", "dropout", "quantize_per_tensor")
_STRIDE_FREE = dict.fromkeys([aten.view.default, aten._unsafe_view.default], aten.reshape.default)
_STRIDE_FREE[aten.view_as.default] = aten.reshape_as.default


@dataclass
class Part:
    """Inputs and outputs are named as the wiring knows them. State that no other part touches is last in both."""

    on_npu: bool
    nodes: list[Node]
    inputs: dict[str, Node]
    outputs: dict[str, Node]
    state: dict[str, torch.Tensor]

    def module(self) -> tuple[GraphModule, dict[str, torch.Tensor]]:
        """It takes the constants, which are also returned, and then the inputs."""
        # An input that the model has quantized is quantized again, which changes nothing and tells its scale.
        rounded = [x for x in self.inputs.values() if self.on_npu and _is_dequantize(x)]
        nodes = [*(node for x in rounded for node in (x.all_input_nodes[0], x)), *self.nodes]
        operands = [*(x for node in nodes for x in node.all_input_nodes), *self.outputs.values()]
        constants, graph, twins = list(dict.fromkeys(filter(is_constant, operands))), Graph(), {}
        for node in (*constants, *self.inputs.values()):
            twins[node] = graph.placeholder(node.name)
            twins[node].meta["val"] = node.meta["val"]
        again = {x.all_input_nodes[0]: twins[x] for x in rounded}
        for node in nodes:
            sources = twins | {node.all_input_nodes[0]: again[node]} if node in again else twins
            twins[node] = graph.node_copy(node, sources.__getitem__)
            # What the importer reads an origin from. The node's name stands in for the file, to trace refusals back.
            stack = {"": (origin_of(node).module, "")}
            twins[node].meta |= {"nn_module_stack": stack, "stack_trace": f'File "{node.name}", line 0'}
        results = {name: twins[y] for name, y in self.outputs.items()}
        for name in self.state:  # a program's signature tells updates from outputs by their nodes
            y, results[name] = results[name], graph.call_function(aten.clone.default, (results[name],))
            results[name].meta = dict(y.meta)
        graph.output(tuple(results.values()))
        return GraphModule({}, graph), {twins[x].name: x.meta["val"] for x in constants}

    def program(self) -> ExportedProgram:
        """Put together without a trace, which would take seconds and lose the modules' names."""
        module, constants = self.module()
        given: list[tuple[InputKind, str | None]] = [(InputKind.CONSTANT_TENSOR, name) for name in constants]
        given += [(InputKind.BUFFER, x) if x in self.state else (InputKind.USER_INPUT, None) for x in self.inputs]
        inputs = [
            InputSpec(kind, TensorArgument(x.name), name, persistent=True)
            for x, (kind, name) in zip(inputs_of(module.graph), given, strict=True)
        ]
        results = sorted(zip(self.outputs, outputs_of(module.graph), strict=True), key=lambda y: y[0] not in self.state)
        module.graph.output_node().args = (tuple(y for _, y in results),)  # updates go first
        outputs = [
            OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(y.name), name)
            if name in self.state
            else OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(y.name), None)
            for name, y in results
        ]
        module.recompile()
        ins, outs = ((0,) * (len(tensors) - len(self.state)) for tensors in (self.inputs, self.outputs))
        calls = [ModuleCallEntry("", ModuleCallSignature([], [], tree_structure((ins, {})), tree_structure(outs)))]
        described = signature.ExportGraphSignature(inputs, outputs)
        return ExportedProgram(
            module,
            module.graph,
            described,
            self.state,
            {},
            calls,
            constants={**constants},
            verifiers=[TrainingIRVerifier],
        )


def ignore_strides(graph: Graph) -> None:
    """Importing drops memory formats, and a cut changes strides, so no view may count on them."""
    for node in graph.nodes:
        node.target = _STRIDE_FREE.get(node.target, node.target)
        if node.target is aten.clone.default:
            node.kwargs = {"memory_format": torch.contiguous_format}


def partition(network: Network, input_names: Sequence[str], refused: Collection[Node]) -> list[Part]:
    graph, turns = network.graph, _turns(network.graph, refused)
    names = {node: node.name for node in graph.nodes}
    names |= dict(zip(inputs_of(graph), [*input_names, *network.state], strict=True))
    count, sources = len(outputs_of(graph)) - len(network.state), {name: node for node, name in names.items()}
    results = {f"output_{index}": y for index, y in enumerate(outputs_of(graph)[:count])}
    updates = dict(zip(network.state, outputs_of(graph)[count:], strict=True))
    parts = []
    for turn in range(max(turns.values()) + 1):
        nodes = [node for node in graph.nodes if node.op == "call_function" and turns[node] == turn]
        own = [x for x, y in updates.items() if turn % 2 and {turns.get(z) for z in (y, *sources[x].users)} == {turn}]
        outputs = {name: y for name, y in results.items() if turns[y] == turn}
        outputs |= {names[y]: y for y in nodes if any(turns.get(user, turn) != turn for user in y.users)}
        outputs |= {next_state(name): y for name, y in updates.items() if turns[y] == turn and name not in own}
        read, made = [*(x for node in nodes for x in node.all_input_nodes), *outputs.values()], set(nodes)
        inputs = {names[x]: x for x in sorted(set(read) - made) if not is_constant(x) and names[x] not in own}
        inputs |= {name: sources[name] for name in own}
        outputs |= {name: updates[name] for name in own}
        if outputs:
            parts.append(Part(bool(turn % 2), nodes, inputs, outputs, {name: network.state[name] for name in own}))
    return parts


def _turns(graph: Graph, refused: Collection[Node]) -> dict[Node, int]:
    """Even turns are the CPU's, odd ones the NPU's. Each node takes the earliest it can, which gives the fewest."""
    turns: dict[Node, int] = {}
    free = []
    for node in (node for node in graph.nodes if node.op != "output"):
        turns[node] = max((turns[x] for x in node.all_input_nodes), default=0)
        if node.op != "call_function" or _is_attached(node):
            continue
        if node in refused or any(map(_is_complex, (node, *node.all_input_nodes))):
            turns[node] += turns[node] % 2
        elif getattr(node.target, "is_view", False) or _name(node) in _CHEAP or not node.all_input_nodes:
            free.append(node)  # not worth a partition of its own
        else:
            turns[node] |= 1
    for node in reversed(free):
        items = [user for user in node.users if _is_attached(user)]
        if turns[node] % 2 == 0:  # it joins its first reader, if that comes later
            later = [turns[user] for y in items or [node] for user in y.users if user in turns]
            turns |= dict.fromkeys([node, *items], min(later, default=turns[node]))
    return turns


def _name(node: Node) -> str:
    return getattr(node.target, "_opname", "")


def _is_dequantize(node: Node) -> bool:
    return _name(node) == "dequantize_per_tensor" and _name(node.all_input_nodes[0]) == "quantize_per_tensor"


def _is_attached(node: Node) -> bool:
    """Whether it has to stay with its input."""
    return node.target is operator.getitem or _is_dequantize(node)


def _is_complex(node: Node) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in tree_leaves(node.meta["val"]))
