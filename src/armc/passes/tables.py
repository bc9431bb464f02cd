"""Chains of elementwise operators on one tensor, as one lookup."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.passes.graph import Symbol, aten, call, is_constant, is_float, scalar_of, shape_of
from armc.passes.primitives import FUNCTIONS, POINTWISE
from armc.registry import rewrites

# A formula is plain data, so that a graph with lookups can be copied, printed and saved. A step is an operator's
# name and its arguments; ("step", n) is the result of step n, with 0 for the input.
Formula = tuple[tuple[str, tuple[Any, ...]], ...]


def lookup(x: Tensor, formula: Formula) -> Tensor:
    if x.is_meta:
        return x
    results = [x]
    for name, args in formula:
        operands = [
            arg if not isinstance(arg, tuple | list) else results[arg[1]] if arg[0] == "step" else torch.tensor(arg[1])
            for arg in args
        ]
        if name == "_to_copy":
            result = operands[0].to(x.dtype if args[1] else torch.int64)
        else:
            result = getattr(aten, name)(*operands)
        if name in ("floor", "ceil") and result.requires_grad:  # a staircase passes errors on like its slope
            result = result.detach() + (operands[0] - operands[0].detach())
        results.append(result)
    return results[-1]


def is_homogeneous(formula: Formula) -> bool:
    """Whether a positive factor on the input comes out as the same factor, as with leaky ReLU."""
    probe = torch.linspace(-64, 64, 1025)
    return torch.allclose(lookup(probe * 3, formula), lookup(probe, formula) * 3, rtol=1e-5, atol=0)


def is_continuous(formula: Formula) -> bool:
    """Whether the largest step between neighbouring points shrinks as the points close in."""
    coarse, fine = (lookup(torch.linspace(-64, 64, points), formula).diff().abs().max() for points in (4097, 16385))
    return bool(fine < coarse / 2)


def times(formula: Formula, factor: float) -> Formula:
    return (*formula, ("mul", (("step", len(formula)), ("number", factor))))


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


def _formula(root: Node, steps: list[Any]) -> Formula:
    formula: list[tuple[str, tuple[Any, ...]]] = []
    numbers = {root: 0}
    for step in steps:
        if step.target is lookup:
            start, source = len(formula), numbers[step.args[0]]
            for name, args in step.args[1]:
                moved = (
                    ("step", start + a[1] if a[1] else source) if isinstance(a, tuple) and a[0] == "step" else a
                    for a in args
                )
                formula.append((name, tuple(moved)))
        else:
            operands = [
                a if not isinstance(a, Node) else ("step", numbers[a]) if a in numbers else ("number", scalar_of(a))
                for a in step.args
            ]
            casts = [is_float(step)] if step.target is aten._to_copy.default else []
            formula.append((step.target._opname, (*operands, *casts)))
        numbers[step] = len(formula)
    return tuple(formula)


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
    return call(node.graph, lookup, Symbol(root), _formula(root, steps))


def _ends_in_float(node: Node, root: Node, known: dict[Node, bool]) -> bool:
    return is_float(node) or all(_is_function_of(u, root, known) and _ends_in_float(u, root, known) for u in node.users)


def formula_of(node: Any) -> Formula | None:
    """What a node computes, if it is lowered to a table."""
    if node.target is lookup:
        return node.args[1]
    return _formula(node.args[0], [node]) if node.target in FUNCTIONS and is_float(node) else None
