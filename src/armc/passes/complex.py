"""Complex tensors as two real ones.

Each rule reads the parts of its operands and ends in `complex(real, imaginary)`, which the next rule sees through.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from armc.errors import CannotLowerError
from armc.graph.symbol import Symbol, arguments, aten, dtype_of, is_complex, shape_of, tensor_of
from armc.registry import decomposes, rewrites

Parts = tuple[Any, Any]  # tensors or numbers
_TINY = 1e-18  # its square is still a float, and it is lost in any other number


def _packets(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


# These act on the real parts of their operands, and apart from that on the imaginary parts.
_LINEAR = _packets(
    "add alias cat chunk clone contiguous cumsum detach expand flatten flip gather index index_select mean movedim mT"
    " narrow neg permute repeat reshape roll rsub select select_scatter slice slice_scatter split split_with_sizes"
    " squeeze stack sub sum t transpose unbind unflatten unfold unsqueeze view _unsafe_view where resolve_conj"
    " resolve_neg"
)
_PRODUCTS = _packets("mul matmul mm bmm")
_CASTS = _packets("to type_as _to_copy")
_PADS = _packets("pad constant_pad_nd")


def parts_of(z: Any) -> Parts:
    """The imaginary part of something real is the number 0."""
    if not isinstance(z, Tensor):
        return z.real, z.imag
    if not z.is_complex():
        return z, 0
    if not isinstance(z, Symbol):
        return z.real.float(), z.resolve_conj().imag.float()
    if z.node.target is not aten.complex.default:
        raise CannotLowerError("its operand is complex; inputs must be real, so take view_as_complex of a real one")
    return torch.broadcast_tensors(*arguments(z.node))


def is_zero(part: Any) -> bool:
    return not isinstance(part, Tensor) and part == 0


def product(a: Parts, b: Parts, times: Callable[[Any, Any], Tensor] = torch.mul) -> Parts:
    def term(x: Any, y: Any) -> Any:
        return 0 if is_zero(x) or is_zero(y) else times(x, y)

    return term(a[0], b[0]) - term(a[1], b[1]), term(a[0], b[1]) + term(a[1], b[0])


def _power(z: Parts) -> Tensor:
    return z[0] * z[0] + z[1] * z[1]


def _direction(z: Parts) -> Parts:
    inverse = (_power(z) + _TINY**2).rsqrt()
    return z[0] * inverse, z[1] * inverse


def _reciprocal(z: Parts) -> Parts:
    return (1 / z[0], 0) if is_zero(z[1]) else product((z[0], -z[1]), (1 / _power(z), 0))


def _polar(length: Tensor, angle: Tensor) -> Parts:
    return length * angle.cos(), length * angle.sin()


def _raised(z: Parts, exponent: Any) -> Parts:
    if isinstance(exponent, Tensor | complex):
        raise CannotLowerError("a complex number can be raised only to a plain real number")
    if exponent == 2:
        return product(z, z)
    return _polar(_power(z) ** (exponent / 2), torch.atan2(z[1], z[0]) * exponent)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    aten.real: lambda z: z[0],
    aten.imag: lambda z: z[1],
    aten.view_as_real: lambda z: torch.stack(z, -1),
    aten.abs: lambda z: _power(z).sqrt(),
    aten.angle: lambda z: torch.atan2(z[1], z[0]),
    **dict.fromkeys(_packets("conj _conj conj_physical _conj_physical"), lambda z: (z[0], -z[1])),
    aten.sgn: _direction,
    aten.reciprocal: _reciprocal,
    aten.exp: lambda z: _polar(z[0].exp(), z[1]),
    aten.log: lambda z: (_power(z).log() / 2, torch.atan2(z[1], z[0])),
    aten.sqrt: lambda z: _raised(z, 0.5),
    aten.square: lambda z: _raised(z, 2),
    aten.pow: _raised,
}


def _on_each_part(node: Any, args: Any, kwargs: Any) -> Parts:
    is_arithmetic = node.target.overloadpacket in (aten.add, aten.sub, aten.rsub)

    def part(index: int, arg: Any) -> Any:
        is_operand = (arg.is_complex() or arg.is_floating_point()) if isinstance(arg, Tensor) else is_arithmetic
        if not is_operand:
            return arg
        found = parts_of(arg)[index]
        return torch.zeros(arg.shape) if isinstance(arg, Tensor) and is_zero(found) else found

    operands, rest = (args[:2], args[2:]) if is_arithmetic else (args, ())
    real, imaginary = (map_aggregate(operands, lambda arg, i=i: part(i, arg)) for i in (0, 1))  # type: ignore[misc]
    return node.target(*real, *rest, **kwargs), node.target(*imaginary, *rest, **kwargs)


def _split(node: Any) -> Any:
    """The result if it is real, else its parts."""
    op, args, kwargs = node.target.overloadpacket, arguments(node), map_arg(node.kwargs, tensor_of)
    if op is aten.view_as_complex:
        return args[0].select(-1, 0), args[0].select(-1, 1)
    if op is aten.polar:
        return _polar(*args)
    if op in _FUNCTIONS:
        return _FUNCTIONS[op](parts_of(args[0]), *args[1:])
    if op in _PRODUCTS:
        return product(parts_of(args[0]), parts_of(args[1]), op if op is not aten.mul else lambda x, y: x * y)
    if op is aten.div:
        return product(parts_of(args[0]), _reciprocal(parts_of(args[1])), lambda x, y: x * y)
    if op in _CASTS:
        return parts_of(args[0]) if dtype_of(node).is_complex else parts_of(args[0])[0]
    if op in _PADS and not args[-1]:
        return _on_each_part(node, args, kwargs)
    is_plain = "dtype" not in kwargs and not isinstance(kwargs.get("alpha"), complex)
    return (
        _on_each_part(node, args, kwargs) if op in _LINEAR and is_plain and node.target is not aten.view.dtype else None
    )


def joined(real: Any, imaginary: Any, shape: tuple[int, ...]) -> Tensor:
    parts = (part if isinstance(part, Tensor) else torch.tensor(part) for part in (real, imaginary))
    return aten.complex.default(*(part.float().expand(shape) for part in parts))


@rewrites("aten", complex)
def split_complex(node: Node) -> Any:
    """an operator on complex numbers -> operators on their real and imaginary parts"""
    if not hasattr(node.target, "overloadpacket") or (result := _split(node)) is None:
        return None
    if not is_complex(node):
        return result
    if isinstance(node.meta["val"], Tensor):
        return joined(result[0], result[1], shape_of(node))
    return [joined(real, imaginary, real.shape) for real, imaginary in zip(*result, strict=True)]


@decomposes(aten.atan2, aten.arctan2)
def decompose_atan2(y: Tensor, x: Tensor) -> Tensor:
    """atan2(y, x) -> the angle of the unit vector (x, |y|), with the sign of y"""
    cosine, sine = _direction((x.float(), y.float()))
    # The tangent of half the angle from the y axis lies within 1 of zero, where atan is nearly straight.
    angle = math.pi / 2 - 2 * (cosine / (1 + sine.abs())).atan()
    is_origin = (cosine.abs() + sine.abs()) < 0.5
    return torch.where(is_origin, 0.0, torch.where(y < 0, -angle, angle))


@decomposes(aten.hypot)
def decompose_hypot(x: Tensor, y: Tensor) -> Tensor:
    """hypot(x, y) -> sqrt(x * x + y * y)"""
    return _power((x, y)).sqrt()


@rewrites("aten", aten.mul.Tensor)
def cancel_roots(node: Any) -> Tensor | None:
    """sqrt(x) * sqrt(x) -> x"""
    root = node.args[0]
    if root is not node.args[1] or root.target is not aten.reciprocal.default:
        return None
    return tensor_of(root.args[0].args[0]) if root.args[0].target is aten.rsqrt.default else None
