"""Cuts a network into parts that take turns on the CPU and the NPU."""

import operator
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, Node

from armc.artifacts.manifest import next_state
from armc.graph.network import Network, Port, held_states, in_pytorch
from armc.graph.symbol import as_module, aten, inputs_of, is_constant, outputs_of, placeholder
from armc.torch_compat import (
    name_of,
    pytree,
)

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

    def graph(self) -> Graph:
        # An input that the model has quantized is quantized again, which changes nothing and tells its scale.
        rounded = [x for x in self.inputs.values() if self.on_npu and _is_dequantize(x)]
        nodes = [*(node for x in rounded for node in (x.all_input_nodes[0], x)), *self.nodes]
        operands = [*(x for node in nodes for x in node.all_input_nodes), *self.outputs.values()]
        graph = Graph()
        twins = {x: placeholder(graph, x.name, x.meta["val"]).node for x in self.inputs.values()}
        for constant in dict.fromkeys(filter(is_constant, operands)):
            twins[constant] = graph.node_copy(constant)
            twins[constant].meta["val"] = constant.meta["val"].contiguous()
        again = {x.all_input_nodes[0]: twins[x] for x in rounded}
        for node in nodes:
            sources = twins | {node.all_input_nodes[0]: again[node]} if node in again else twins
            twins[node] = graph.node_copy(node, sources.__getitem__)
        graph.output([twins[y] for y in self.outputs.values()])
        return graph

    def network(self, whole: Network) -> Network:
        graph = self.graph()
        inputs = [name for name in self.inputs if name not in self.state]
        outputs = [name for name in self.outputs if name not in self.state]
        states = held_states(self.state, len(inputs), len(outputs))
        for state in (state for state in whole.states if state.held_by == "caller"):
            given, returned = whole.inputs[state.input].name, whole.outputs[state.output].name
            if given in inputs and returned in outputs:
                states.append(replace(state, input=inputs.index(given), output=outputs.index(returned), initial=None))
        reference = in_pytorch(as_module(graph))
        return Network(graph, list(map(Port, inputs)), list(map(Port, outputs)), states, reference, whole.given)


def undivided(network: Network) -> Part:
    """The whole network as one part, which keeps the inputs that nothing reads."""
    graph, state = network.graph, network.state
    inputs = dict(zip([*(port.name for port in network.inputs), *state], inputs_of(graph), strict=True))
    outputs = dict(zip([*(port.name for port in network.outputs), *state], outputs_of(graph), strict=True))
    return Part(True, [node for node in graph.nodes if node.op == "call_function"], inputs, outputs, state)


def ignore_strides(graph: Graph) -> None:
    """Importing drops memory formats, and a cut changes strides, so no view may count on them."""
    for node in graph.nodes:
        node.target = _STRIDE_FREE.get(node.target, node.target)
        if node.target is aten.clone.default:
            node.kwargs = {"memory_format": torch.contiguous_format}


def partition(network: Network, refused: Collection[Node]) -> list[Part]:
    graph, turns = network.graph, _turns(network.graph, refused)
    names = {node: node.name for node in graph.nodes}
    whole = undivided(network)
    names |= {node: name for name, node in whole.inputs.items()}
    sources = {name: node for node, name in names.items()}
    results = {port.name: whole.outputs[port.name] for port in network.outputs}
    updates = {name: whole.outputs[name] for name in network.state}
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
        elif getattr(node.target, "is_view", False) or name_of(node.target) in _CHEAP or not node.all_input_nodes:
            free.append(node)  # not worth a partition of its own
        else:
            turns[node] |= 1
    for node in reversed(free):
        items = [user for user in node.users if _is_attached(user)]
        if turns[node] % 2 == 0:  # it joins its first reader, if that comes later
            later = [turns[user] for y in items or [node] for user in y.users if user in turns]
            turns |= dict.fromkeys([node, *items], min(later, default=turns[node]))
    return turns


def _is_dequantize(node: Node) -> bool:
    return (
        name_of(node.target) == "dequantize_per_tensor"
        and name_of(node.all_input_nodes[0].target) == "quantize_per_tensor"
    )


def _is_attached(node: Node) -> bool:
    """Whether it has to stay with its input."""
    return node.target is operator.getitem or _is_dequantize(node)


def _is_complex(node: Node) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in pytree.tree_leaves(node.meta["val"]))
