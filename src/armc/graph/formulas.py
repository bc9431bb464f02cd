"""Chains of elementwise operators on one tensor, as data that a lookup table is sampled from."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.graph.primitives import FUNCTIONS
from armc.graph.symbol import aten, is_float, scalar_of
from armc.torch_compat import (
    name_of,
)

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
    sizes = torch.cat([torch.linspace(0, 64, 513), torch.logspace(-6, 9, 256)])
    probe = torch.cat([-sizes, sizes])
    return torch.allclose(lookup(probe * 3, formula), lookup(probe, formula) * 3, rtol=1e-5, atol=0)


def is_continuous(formula: Formula) -> bool:
    """Whether the largest step between neighbouring points shrinks as the points close in."""
    coarse, fine = (lookup(torch.linspace(-64, 64, points), formula).diff().abs().max() for points in (4097, 16385))
    return bool(fine < coarse / 2)


def times(formula: Formula, factor: float) -> Formula:
    return (*formula, ("mul", (("step", len(formula)), ("number", factor))))


def formula_of(node: Any) -> Formula | None:
    """What a node computes, if it is lowered to a table."""
    if node.target is lookup:
        return node.args[1]
    return formula_for(node.args[0], [node]) if node.target in FUNCTIONS and is_float(node) else None


def formula_for(root: Node, steps: list[Any]) -> Formula:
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
            formula.append((name_of(step.target), (*operands, *casts)))
        numbers[step] = len(formula)
    return tuple(formula)
