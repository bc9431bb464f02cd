"""Runs an ATen graph in eager PyTorch, on several samples at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from armc.graph.formulas import lookup
from armc.graph.symbol import inputs_of, is_constant, outputs_of

Visitor = Callable[[Node, Tensor], Tensor | None]


def evaluate(
    graph: Graph, inputs: Sequence[Tensor], visit: Visitor | None = None, constants: dict[Node, Tensor] | None = None
) -> list[Tensor]:
    """Every tensor has the samples along a new first axis. `visit` sees each result, and may replace it."""
    live: dict[Node, Any] = dict(zip(inputs_of(graph), inputs, strict=True))
    last_user = {operand: node for node in graph.nodes for operand in node.all_input_nodes}
    for node in graph.nodes:
        if is_constant(node):
            live[node] = (constants or {}).get(node, node.meta["val"])
        elif node.op != "output":
            result = live[node] if node.op == "placeholder" else apply(node, live)
            replacement = visit(node, result) if visit else None
            live[node] = result if replacement is None else replacement
            for operand in node.all_input_nodes:
                if last_user[operand] is node:
                    del live[operand]
    count = len(inputs[0]) if inputs else 1
    return [live[y].expand(count, *live[y].shape) if is_constant(y) else live[y] for y in outputs_of(graph)]


def apply(node: Any, live: dict[Node, Any]) -> Any:
    """One operator, on the values of its operands."""
    variables = [operand for operand in node.all_input_nodes if not is_constant(operand)]

    def one_sample(*tensors: Tensor) -> Any:
        bound = dict(zip(variables, tensors, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), lambda operand: bound.get(operand, live[operand]))
        return node.target(*args, **kwargs)

    if not variables:
        return one_sample()[None]
    if node.target is lookup:
        return one_sample(live[variables[0]])
    return torch.vmap(one_sample)(*(live[operand] for operand in variables))
