"""Finds what a function is taken of, if that is a power, an energy or a variance: a weighted sum of squares."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.graph.formulas import Formula, formula_of, lookup
from armc.graph.primitives import VIEWS, WEIGHTED, has, is_square
from armc.graph.symbol import aten, is_constant, is_float, scalar_of, shape_of

Step = tuple[Any, tuple[Any, ...]]  # an operator that moves one tensor's elements, and its other arguments
SQUARE_ROOT: Formula = (("sqrt", (("step", 0),)),)

_MOVES = (*VIEWS, aten.slice.Tensor, aten.flip.default)
_MOST_TERMS = 4  # more are added by a filter
_MOST_SUMMED = 65536  # channels of a convolution
_DEPTH = 12
_PROBE = torch.cat([-torch.logspace(2, -6, 33), torch.zeros(1), torch.logspace(-6, 2, 33)]).double()


def then(first: Formula, second: Formula) -> Formula:
    """One formula after another."""

    def moved(arg: Any) -> Any:
        return ("step", arg[1] + len(first)) if isinstance(arg, tuple | list) and arg[0] == "step" else arg

    return (*first, *((name, tuple(map(moved, args))) for name, args in second))


def affine(gain: float, offset: float) -> Formula:
    return (("mul", (("step", 0), ("number", gain))), ("add", (("step", 1), ("number", offset))))


@dataclass(frozen=True)
class Term:
    """`gain` times the square of `formula(source)`, moved by `steps`."""

    source: Node
    formula: Formula = ()
    steps: tuple[Step, ...] = ()
    gain: float = 1.0


@dataclass(frozen=True)
class Squares:
    terms: tuple[Term, ...]
    offset: float = 0.0

    def moved(self, step: Step) -> Squares:
        return replace(self, terms=tuple(replace(term, steps=(*term.steps, step)) for term in self.terms))

    def scaled(self, gain: float, offset: float) -> Squares:
        return Squares(tuple(replace(term, gain=term.gain * gain) for term in self.terms), self.offset * gain + offset)


@dataclass(frozen=True)
class Site:
    """`node` is `formula(total)`, moved by `steps`, and `total` is `terms` or else a filter or sum of them."""

    node: Node
    formula: Formula
    steps: tuple[Step, ...]
    total: Node
    terms: Node
    squares: Squares | None  # without them, `terms` is just never negative


def _elementwise(node: Any) -> Formula | None:
    """What a node computes from its first operand alone."""
    if node.target in (aten.add.Tensor, aten.mul.Tensor) and (number := scalar_of(node.args[1])) is not None:
        return affine(1.0, number) if node.target is aten.add.Tensor else affine(number, 0.0)
    if node.target is aten.clamp.default:
        return (("clamp", (("step", 0), *node.args[1:])),)
    return formula_of(node)


def _as_power(formula: Formula, degree: int) -> tuple[float, float] | None:
    """The gain and offset, if the formula is `gain * x**degree + offset` with neither negative."""
    offset, one = lookup(torch.tensor([0.0, 1.0], dtype=torch.float64), formula).tolist()
    is_power = torch.allclose(lookup(_PROBE, formula), (one - offset) * _PROBE**degree + offset, 1e-6, 0)
    return (one - offset, offset) if is_power and 0 <= offset < one < math.inf else None


def squares_of(node: Any, depth: int = _DEPTH) -> Squares | None:
    if depth == 0 or node.op != "call_function" or not is_float(node):
        return None
    if is_square(node):
        return Squares((Term(node.args[0]),))
    if node.target in _MOVES:
        found = squares_of(node.args[0], depth - 1)
        return found and found.moved((node.target, node.args[1:]))
    if formula := _elementwise(node):
        if line := _as_power(formula, 1):
            found = squares_of(node.args[0], depth - 1)
            return found and found.scaled(*line)
        if parabola := _as_power(formula, 2):
            return Squares((Term(node.args[0]),)).scaled(*parabola)
        # What grows faster than its input, as exp does, has a root with half its range.
        values = lookup(_PROBE, formula)
        is_steep = bool((values >= 0).all() and values[-1] > 2 * values[-2])
        return Squares((Term(node.args[0], then(formula, SQUARE_ROOT)),)) if is_steep else None
    pieces = [squares_of(x, depth - 1) for x in node.args] if _adds_like_tensors(node) else _summands(node, depth)
    known = [piece for piece in pieces if piece]
    terms = tuple(term for piece in known for term in piece.terms)
    is_whole = len(known) == len(pieces) and 0 < len(terms) <= _MOST_TERMS
    return Squares(terms, sum(piece.offset for piece in known)) if is_whole else None


def _adds_like_tensors(node: Any) -> bool:
    return node.target is aten.add.Tensor and shape_of(node.args[0]) == shape_of(node.args[1])


def _summands(node: Any, depth: int) -> list[Squares | None]:
    """Of a sum along one short axis, such as that of a real and an imaginary part."""
    if node.target is not aten.sum.dim_IntList or len(node.args[1]) > 1:
        return []
    x, (axis,) = node.args[:2]
    length = shape_of(x)[axis]
    if length > _MOST_TERMS or (found := squares_of(x, depth - 1)) is None:
        return []
    stack: Any = found.terms[0].source
    is_stacked = is_square(x) and stack.target is aten.cat.default and stack.args[1] == axis
    if is_stacked and len(stack.args[0]) == length and not any(map(is_constant, stack.args[0])):
        return [Squares((Term(piece),)) for piece in stack.args[0]]
    return [found.moved((aten.slice.Tensor, (axis, place, place + 1, 1))) for place in range(length)]


def _is_filter(node: Any) -> bool:
    """Whether it adds up elements with weights that are not negative."""
    if node.target is aten.sum.dim_IntList:
        return math.prod(shape_of(node.args[0])) <= _MOST_SUMMED * math.prod(shape_of(node))
    constants: list[Tensor] = [x.meta["val"] for x in node.args[1:3]] if node.target in WEIGHTED else []
    return bool(constants) and all(x.min() >= 0 for x in constants) and constants[0][0].numel() <= _MOST_SUMMED


def is_never_negative(node: Any, depth: int = _DEPTH) -> bool:
    if is_constant(node):
        return bool(node.meta["val"].min() >= 0)
    if depth == 0 or node.op != "call_function":
        return False
    if formula := _elementwise(node):
        probe = _PROBE[_PROBE >= 0] if is_never_negative(node.args[0], depth - 1) else _PROBE
        return not bool((lookup(probe, formula) < 0).any())
    if node.target is aten.constant_pad_nd.default and node.args[2] < 0:
        return False
    keeps_sign = has(node, "keeps scale") or _is_filter(node) or node.target in (aten.add.Tensor, aten.mul.Tensor)
    operands = filter(is_float, node.all_input_nodes)
    return is_square(node) or (keeps_sign and all(is_never_negative(x, depth - 1) for x in operands))


def site_of(node: Node) -> Site | None:
    """If `node` is a logarithm, root or reciprocal, or a function with one in it, of what is never negative."""
    formula = formula_of(node)
    if not formula or not any(name in ("log", "rsqrt", "reciprocal") for name, _ in formula):
        return None
    total: Any = node
    steps: tuple[Step, ...] = ()
    best = None
    for _ in range(_DEPTH):  # the farthest, so that no function in between rounds what this one magnifies
        total = total.args[0]
        best = _site(node, formula, steps, total) or best
        if total.target in _MOVES:
            steps = ((total.target, total.args[1:]), *steps)
        elif total.op == "call_function" and (inner := _elementwise(total)):
            formula = then(inner, formula)
        else:
            break
    return best


def _site(node: Node, formula: Formula, steps: tuple[Step, ...], total: Any) -> Site | None:
    squares = squares_of(total)
    if squares and not (len(squares.terms) == 1 and squares.terms[0].formula):
        return Site(node, formula, steps, total, total, squares)
    terms = total.args[0] if total.op == "call_function" and _is_filter(total) else total
    squares = squares_of(terms) if terms is not total else None
    if squares and squares.offset and total.target is aten.conv2d.default and any(total.args[4]):
        squares = None  # the padding has no offset
    return Site(node, formula, steps, total, terms, squares) if squares or is_never_negative(terms) else None
