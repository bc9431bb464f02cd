"""Arithmetic, comparisons, logic and casts."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.graph.primitives import BROADCASTING, COMPARISONS, FUNCTIONS, LOGIC, shrunk
from armc.graph.symbol import arguments, aten, call, call_like, dtype_of, is_constant, scalar_of, shape_of
from armc.registry import decomposes, rewrites

Operand = Tensor | float


def _tensor(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else torch.tensor(x)


@rewrites("aten", *{op.overloadpacket for op in BROADCASTING} - {aten.div}, aten.div.Tensor_mode, *FUNCTIONS)
def align_operands(node: Any) -> Tensor | None:
    """scalars, mixed dtypes and mixed ranks -> tensors of one dtype and rank"""
    op, given, shape = node.target, list(arguments(node)), shape_of(node)
    if op is aten.where.default or (op.overloadpacket is aten.div and not _is_integer_division(node)):
        return None
    target = next(p for p in (*BROADCASTING, *FUNCTIONS) if p.overloadpacket is op.overloadpacket)
    alpha = given.pop() if op in (aten.add.Scalar, aten.sub.Scalar) else node.kwargs.get("alpha", 1)
    dtype = torch.result_type(*given) if target in COMPARISONS else torch.bool if target in LOGIC else dtype_of(node)
    operands = [_tensor(x) for x in given]
    if alpha != 1:
        return target(operands[0], operands[1] * alpha)
    if dtype is torch.bool and target not in (*LOGIC, aten.where.self):
        return _on_bools(target, operands)
    for index, x in enumerate(operands):
        wanted = torch.bool if target is aten.where.self and index == 0 else dtype
        x = x if x.dtype is wanted else x.to(wanted)
        x = x if x.dim() == len(shape) else x.reshape(*[1] * (len(shape) - x.dim()), *x.shape)
        operands[index] = shrunk(x) if is_constant(x) and shrunk(x).shape != x.shape else x
    if is_constant(operands[0]) and target in (
        aten.add.Tensor,
        aten.mul.Tensor,
        aten.maximum.default,
        aten.minimum.default,
    ):
        operands.sort(key=is_constant)
    if op is target and all(new is old for new, old in zip(operands, given, strict=True)):
        return None
    result = target(*operands, **{key: arg for key, arg in node.kwargs.items() if key != "alpha"})
    return result if result.shape == shape else result.expand(shape)


def _is_integer_division(node: Any) -> bool:
    return node.kwargs.get("rounding_mode") == "trunc" and not dtype_of(node).is_floating_point


def _on_bools(op: Any, operands: list[Tensor]) -> Tensor:
    if op in (aten.mul.Tensor, aten.bitwise_and.Tensor, aten.minimum.default):
        return torch.logical_and(*operands)
    if op in (aten.add.Tensor, aten.bitwise_or.Tensor, aten.maximum.default):
        return torch.logical_or(*operands)
    return torch.logical_xor(*operands) if op is aten.bitwise_xor.Tensor else op(*(x.int() for x in operands))


@rewrites("aten", aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.maximum.default, aten.minimum.default)
def simplify_arithmetic(node: Any) -> Tensor | None:
    """x + 0, x * 1, x * 0, (x * a) * b, x - a, maximum(x, a) -> fewer or plainer operators"""
    x, constant = arguments(node)
    if not is_constant(constant) or is_constant(x) or node.kwargs or not isinstance(x, Tensor):
        return None
    if x.shape != shape_of(node) or not x.dtype == constant.dtype == dtype_of(node) or x.dtype is torch.bool:
        return None
    number, inner = scalar_of(constant), x.node  # type: ignore[attr-defined]
    if node.target is aten.sub.Tensor:
        return x + -constant
    if node.target in (aten.maximum.default, aten.minimum.default):
        bounds = (number, None) if node.target is aten.maximum.default else (None, number)
        return x.clamp(*bounds) if number is not None and x.is_floating_point() else None
    if number == (1 if node.target is aten.mul.Tensor else 0):
        return x
    if number == 0:
        return torch.zeros(x.shape)
    if inner.target is node.target and not inner.kwargs and len(inner.users) == 1 and is_constant(inner.args[1]):
        source, first = arguments(inner)
        return call_like(node, source, node.target(first.to(x.dtype), constant))
    return None


@decomposes(aten.neg)
def decompose_neg(x: Tensor) -> Tensor:
    """-x -> x * -1"""
    return x * -1


@decomposes(aten.rsub)
def decompose_rsub(x: Tensor, y: Operand, alpha: float = 1) -> Tensor:
    """rsub(x, y) -> y - alpha * x"""
    return x * -alpha + y


@decomposes(aten.div)
def decompose_div(x: Operand, y: Operand, rounding_mode: str | None = None) -> Tensor | None:
    """x / y -> x * reciprocal(y), rounded as asked"""
    x, y = _tensor(x), _tensor(y)
    if rounding_mode and not torch.result_type(x, y).is_floating_point:
        if rounding_mode == "trunc":
            return None
        if (size := int(scalar_of(y) or 0)) > 0 and size.bit_count() == 1:
            return x.to(torch.result_type(x, y)) >> torch.full_like(y, size.bit_length() - 1)
        quotient = torch.div(x, y, rounding_mode="trunc")
        rest = x - quotient * y
        return quotient - (rest * y.sign() < 0).int()
    quotient = x * y.reciprocal()
    # The product can fall just short of a whole quotient.
    if rounding_mode == "floor":
        return (quotient + quotient.abs() * 2**-22).floor()
    return (quotient * (1 + 2**-22)).trunc() if rounding_mode else quotient


@decomposes(aten.floor_divide, aten.div.Scalar_mode)
def decompose_floor_divide(x: Tensor, y: Operand, rounding_mode: str | None = "floor") -> Tensor:
    """x // y -> div(x, y, rounding_mode="floor")"""
    return aten.div.Tensor_mode(x, _tensor(y), rounding_mode=rounding_mode)


@rewrites("aten", aten.remainder, aten.fmod)
def decompose_remainder(node: Node) -> Tensor:
    """remainder, fmod -> x - y * div(x, y)"""
    x, y = map(_tensor, arguments(node))
    return x - y * torch.div(x, y, rounding_mode="trunc" if "fmod" in str(node.target) else "floor")


@decomposes(aten.ne)
def decompose_ne(x: Tensor, y: Operand) -> Tensor:
    """ne(x, y) -> logical_not(eq(x, y))"""
    return torch.logical_not(x == y)


@rewrites("aten", aten.lt, aten.le)
def mirror_comparisons(node: Any) -> Tensor:
    """x < y, x <= y -> y > x, y >= x"""
    x, y = arguments(node)
    return (aten.gt if node.target.overloadpacket is aten.lt else aten.ge).Tensor(_tensor(y), x)


@decomposes(aten.isnan)
def decompose_isnan(x: Tensor) -> Tensor:
    """isnan(x) -> x != x"""
    return x != x


@decomposes(aten.isinf)
def decompose_isinf(x: Tensor) -> Tensor:
    """isinf(x) -> |x| > the largest float"""
    return x.abs() > torch.finfo(torch.float32).max if x.is_floating_point() else torch.zeros(x.shape)


@decomposes(aten.eq)
def compare_with_infinity(x: Tensor, y: Operand) -> Tensor | None:
    """x == inf -> x > the largest float"""
    # Quantized, infinity is the highest step, which finite values can equal but not exceed.
    is_infinite = scalar_of(_tensor(y)) == torch.inf and _tensor(y).dim() <= x.dim()
    return x > torch.finfo(torch.float32).max if is_infinite else None


@decomposes(aten.bitwise_not)
def decompose_bitwise_not(x: Tensor) -> Tensor:
    """~x -> logical_not(x), or -1 - x"""
    return x.logical_not() if x.dtype is torch.bool else torch.sub(torch.tensor(-1), x)


@decomposes(aten.logical_not)
def decompose_logical_not(x: Tensor) -> Tensor | None:
    """logical_not of numbers -> x == 0"""
    return None if x.dtype is torch.bool else x == 0


@rewrites("aten", aten.__lshift__, aten.__rshift__)
def decompose_shifts(node: Node) -> Tensor:
    """x << y, x >> y -> bitwise shifts"""
    return (torch.bitwise_left_shift if "lshift" in str(node.target) else torch.bitwise_right_shift)(*arguments(node))


@decomposes(aten.masked_fill)
def decompose_masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """masked_fill(x, mask, value) -> where(mask, value, x)"""
    return torch.where(mask, _tensor(value).to(x.dtype), x)


@rewrites("aten", aten.to, aten.type_as, aten._to_copy)
def simplify_casts(node: Node) -> Tensor | None:
    """to, type_as -> one plain cast, or none"""
    x, dtype = arguments(node)[0], dtype_of(node)
    if x.dtype is dtype:
        return x
    if dtype is torch.bool:
        return x != 0
    if node.target is aten._to_copy.default:
        return None
    return call(node.graph, aten._to_copy.default, x, dtype=dtype)
