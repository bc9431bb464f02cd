"""Applies ATen passes node by node until none applies, so that their order cannot matter."""

import operator
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from armc.errors import ArmcError, CannotLowerError, InputError
from armc.graph.symbol import arguments, dtype_of, is_complex, is_constant, node_of, origin_of, shape_of, tensor_of
from armc.registry import Pass, Tally
from armc.torch_compat import (
    is_erased,
)

MAX_NODES = 100_000
_MAX_REWRITES_PER_NODE = 100


def run_passes(graph: Graph, passes: Sequence[Pass], tally: Tally) -> None:
    """Passes that name their operators are tried before those that take any.

    A pass that names the type `complex` is tried first of all, on every operator that reads or gives complex numbers.
    """

    @cache
    def candidates(target: Any, has_complex: bool) -> list[Pass]:
        names = (target, getattr(target, "overloadpacket", None))
        return [
            *(p for p in passes if has_complex and complex in p.operators),
            *(p for p in passes if any(name in p.operators for name in names)),
            *(p for p in passes if not p.operators),
        ]

    rewrites, largest, changed = 0, 50, True
    with torch.inference_mode():  # composite operators such as linear reach a Symbol whole only in this mode
        while changed:
            changed = False
            for node in graph.nodes:
                if node.op != "call_function" or node.target is operator.getitem:
                    continue
                has_complex = any(map(is_complex, (node, *node.all_input_nodes)))
                if applied := next((p for p in candidates(node.target, has_complex) if _apply(p, node)), None):
                    tally.record(applied, origin_of(node))
                    rewrites, largest, changed = rewrites + 1, max(largest, len(graph.nodes)), True
                    if rewrites > _MAX_REWRITES_PER_NODE * largest:
                        raise ArmcError(f"the passes undo one another without end; the last was {applied.name}")
                    if len(graph.nodes) > MAX_NODES:
                        raise InputError(f"the model has over {MAX_NODES:,} operators when unrolled; compile a part")


def _apply(rule: Pass, node: Node) -> bool:
    """New nodes go after the old one, so that the sweep comes to them next."""
    following = node.next
    with node.graph.inserting_before(following):
        try:
            result = _result(rule, node)
        except CannotLowerError as error:
            node.meta["refusal"], result = str(error), None
        pairs = [] if result is None else _replacements(node, result, rule)
    created, new = [], node.next
    while new is not following:
        new.meta.setdefault("origin", origin_of(node))
        created.append(new)
        new = new.next
    for old, new in pairs:
        old.replace_all_uses_with(new)
    erase_unused([*(old for old, _ in pairs), *created])
    return bool(pairs)


def _result(rule: Pass, node: Node) -> Any:
    if not rule.traced:
        return rule.function(node, **rule.options)
    if node.all_input_nodes and all(map(is_constant, node.all_input_nodes)):
        return None
    return rule.function(*arguments(node), **map_arg(node.kwargs, tensor_of))


def _replacements(node: Node, result: Any, rule: Pass) -> list[tuple[Node, Node]]:
    if not isinstance(result, Tensor):
        return [pair for item in node.users for pair in _replacements(item, result[item.args[1]], rule)]
    if tuple(result.shape) != shape_of(node):
        raise ArmcError(f"{rule.name} turned {node.target} of shape {shape_of(node)} into {tuple(result.shape)}")
    return [(node, node_of(node.graph, result if result.dtype is dtype_of(node) else result.to(dtype_of(node))))]


def erase_unused(nodes: Iterable[Node]) -> None:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not node.users and not is_erased(node) and node.op in ("call_function", "get_attr"):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
