"""The module of a user's own export, and one that is called the same way but holds a graph of armc's."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import CodeGen, Graph, GraphModule, Node

from armc.errors import InputError
from armc.graph.channels import weight_users
from armc.graph.primitives import WEIGHTED
from armc.graph.symbol import (
    as_module,
    aten,
    copy_graph,
    inputs_of,
    is_constant,
    is_float,
    origin_of,
    outputs_of,
    scalar_of,
)
from armc.measure.score import usable
from armc.torch_compat import (
    schema_of,
)


class Export:
    def __init__(self, module: GraphModule) -> None:
        self.module = module
        likes = [node.meta.get("val") for node in inputs_of(module.graph)]
        self.is_dynamic = any(
            isinstance(like, Tensor) and not all(type(n) is int for n in like.shape) for like in likes
        )
        self.example = tuple(map(_example, likes))
        graph = copy.deepcopy(module.graph)
        graph.set_codegen(CodeGen())
        _as_in_eval(graph)
        self.flat = GraphModule(module, graph)  # it takes and gives a plain row of values

    def holding(self, graph: Graph, state: Mapping[str, Tensor], sample: Sequence[Tensor]) -> GraphModule:
        """`graph` takes the inputs and then the state, as in `sample`, and gives the outputs and then the new state."""
        graph, constants = self._for_any_batch(graph, sample), self._constants(graph)
        shell = copy.deepcopy(self.module.graph)
        output, old = shell.output_node(), [node for node in shell.nodes if node.op not in ("placeholder", "output")]
        buffers = {f"state_{index}": initial.clone() for index, initial in enumerate(state.values())}
        with shell.inserting_before(output):
            given = [node for node in inputs_of(shell) if isinstance(node.meta.get("val"), Tensor)]
            held = [shell.get_attr(name) for name in buffers]
            sources = [*given, *(shell.call_function(aten.clone.default, (buffer,)) for buffer in held)]
            for source, node in zip(sources, inputs_of(graph), strict=True):
                source.meta = {key: value for key, value in node.meta.items() if key != "origin"}
            results: Any = shell.graph_copy(graph, dict(zip(inputs_of(graph), sources, strict=True)))
            for buffer, new in zip(held, results[len(results) - len(held) :], strict=True):
                shell.call_function(aten.copy_.default, (buffer, shell.call_function(aten.detach.default, (new,))))
        remaining = iter(results)
        pairs = ((y, None if y is None else next(remaining)) for y in outputs_of(shell))
        output.args = ([new if isinstance(y, Node) else y for y, new in pairs],)
        for node in reversed(old):
            shell.erase_node(node)
        for node in shell.nodes:
            if path := origin_of(node).module:  # so that the report of a later compile names the user's layers
                node.meta["nn_module_stack"] = {path: (path, "torch.nn.Module")}
        return GraphModule(constants | buffers, shell)

    def _constants(self, graph: Graph) -> dict[str, Tensor]:
        """Those of the modules that had parameters are parameters again."""
        owners = {name.rpartition(".")[0] for name, p in self.module.named_parameters() if p.requires_grad}
        constants = {}
        for node in filter(is_constant, graph.nodes):
            data = node.meta["val"].clone()
            is_learned = is_float(node) and any(
                origin_of(user).module in owners and (user.target in WEIGHTED or scalar_of(node) is None)
                for user in node.users
            )
            constants[node.target] = nn.Parameter(data) if is_learned and usable(data).all() else data
        for first, *others in weight_users(graph):
            for layer in others:
                constants[layer.all_input_nodes[1].target] = constants[first.all_input_nodes[1].target]
        return constants

    @torch.no_grad()
    def _for_any_batch(self, graph: Graph, sample: Sequence[Tensor]) -> Graph:
        """With the first axis of every reshape left open, if twice the batch then gives each result twice."""
        opened = copy_graph(graph)
        for node in opened.find_nodes(op="call_function", target=aten.reshape.default):
            shape = list(node.meta["val"].shape)
            node.update_arg(1, [-1, *shape[1:]] if shape and not is_constant(node.args[0]) else shape)
        other = [x.flatten().roll(1).view_as(x) for x in sample]
        with contextlib.suppress(RuntimeError):
            apart = zip(*(as_module(graph)(*each) for each in (sample, other)), strict=True)
            together = as_module(opened)(*map(torch.cat, zip(sample, other, strict=True)))
            if all(map(_are_close, map(torch.cat, apart), together, strict=True)):
                return opened
        if self.is_dynamic:
            raise InputError("This model can be quantized only at fixed shapes. Export it so, or use armc.prepare_qat.")
        return graph


def _are_close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a.double() - b.double()).norm() <= 1e-3 * a.double().norm())


def _example(like: Any) -> Any:
    """A dynamic batch is quantized one sample at a time, as the NPU takes them."""
    if not isinstance(like, Tensor):
        return like
    if not all(type(length) is int for length in like.shape[1:]):
        raise InputError("Only the first axis of an input can be dynamic. Export the model with the others fixed.")
    shape = [length if type(length) is int else 1 for length in like.shape]
    return torch.zeros(shape, dtype=like.dtype)


def _as_in_eval(graph: Graph) -> None:
    """An export for training has batch norm and dropout switched on, and counts its batches."""
    for node in list(graph.nodes):
        names = (
            [argument.name for argument in schema_of(node.target).arguments] if hasattr(node.target, "_schema") else []
        )
        for place, name in enumerate(names[: len(node.args)]):
            if name in ("training", "train"):
                node.update_arg(place, False)
        is_counter = node.target is aten.add_.Tensor and str(node.args[0].target).endswith("num_batches_tracked")
        if not node.users and (is_counter or node.op == "call_module"):  # the latter checks the inputs' shapes
            graph.erase_node(node)
