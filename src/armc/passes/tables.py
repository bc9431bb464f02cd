"""Chains of elementwise operators on one tensor, as one lookup."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from armc.graph.formulas import formula_for, lookup
from armc.graph.primitives import POINTWISE
from armc.graph.symbol import Symbol, aten, call, is_constant, is_float, scalar_of, shape_of
from armc.registry import rewrites


def _is_step(node: Any) -> bool:
    return (node.target in POINTWISE or node.target is lookup) and not node.kwargs.get("rounding_mode")


def _variables(node: Node) -> list[Node]:
    return [operand for operand in node.all_input_nodes if scalar_of(operand) is None]


def _is_function_of(node: Node, root: Node, known: dict[Node, bool]) -> bool:
    if node not in known:
        variables = _variables(node)
        known[node] = node is root or (
            _is_step(node)
            and bool(variables)
            and node > root
            and all(_is_function_of(v, root, known) for v in variables)
        )
    return known[node]


def _chain(end: Node) -> tuple[Node, list[Node]] | None:
    """The farthest float tensor that `end` alone is a private function of, and the steps in between."""
    best, frontier, steps = None, {end}, []
    while True:
        latest = max(frontier)
        if not _is_step(latest) or not _variables(latest):
            return best
        if best and any(user not in steps for user in latest.users) and len(frontier) == 1:
            return best
        steps.append(latest)
        frontier = frontier - {latest} | set(_variables(latest))
        (root, *others) = frontier
        # A table is sampled at the input's steps, none of which need be exactly the number that it is compared with.
        is_matched = latest.target is aten.eq.Tensor and any(map(scalar_of, latest.args))
        if not (others or is_matched or is_constant(root)) and is_float(root) and shape_of(root) == shape_of(end):
            best = root, steps[::-1]


def _is_native(step: Node) -> bool:
    """Whether the NPU does an operator without a table, usually as part of the one before."""
    return step.target is aten.clamp.default or (
        step.target is aten.mul.Tensor and (step.args[0] is step.args[1] or (scalar_of(step.args[1]) or 0) > 0)
    )


@rewrites("fuse", *POINTWISE, lookup)
def fuse_tables(node: Node) -> Tensor | None:
    """a chain of elementwise operators on one tensor -> one lookup table"""
    if not is_float(node) or (found := _chain(node)) is None:
        return None
    root, steps = found
    if len(steps) == 1 and (node.target is lookup or _is_native(node)):
        return None
    known: dict[Node, bool] = {}
    if all(_is_function_of(user, root, known) and _ends_in_float(user, root, known) for user in node.users):
        return None  # the chain goes on
    return call(node.graph, lookup, Symbol(root), formula_for(root, steps))


def _ends_in_float(node: Node, root: Node, known: dict[Node, bool]) -> bool:
    return is_float(node) or all(_is_function_of(u, root, known) and _ends_in_float(u, root, known) for u in node.users)
