"""Activations and other functions of one tensor, as formulas."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.graph.symbol import arguments, aten, is_constant, scalar_of
from armc.registry import decomposes, rewrites


@decomposes(aten.relu)
def decompose_relu(x: Tensor) -> Tensor:
    """relu(x) -> clamp(x, min=0)"""
    return x.clamp(min=0)


@decomposes(aten.hardtanh)
def decompose_hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    """hardtanh, relu6 -> clamp"""
    return x.clamp(low, high)


@decomposes(aten.clamp)
def decompose_clamp(x: Tensor, low: Tensor | float | None, high: Tensor | float | None) -> Tensor | None:
    """clamp with tensor bounds, or of integers -> minimum(maximum(x, min), max)"""
    if x.is_floating_point() and not isinstance(low, Tensor) and not isinstance(high, Tensor):
        return None
    # The maximum comes first, so that where min > max the result is max, as in torch.
    for bound, extreme in ((low, torch.maximum), (high, torch.minimum)):
        if bound is not None:
            x = extreme(x, bound if isinstance(bound, Tensor) else torch.tensor(bound))
    return x


@decomposes(aten.clamp_min)
def decompose_clamp_min(x: Tensor, low: Tensor) -> Tensor:
    """clamp_min(x, a) -> clamp(x, min=a)"""
    return x.clamp(min=low)


@decomposes(aten.clamp_max)
def decompose_clamp_max(x: Tensor, high: Tensor) -> Tensor:
    """clamp_max(x, a) -> clamp(x, max=a)"""
    return x.clamp(max=high)


@decomposes(aten.leaky_relu)
def decompose_leaky_relu(x: Tensor, slope: float) -> Tensor:
    """leaky_relu(x) -> clamp(x, min=0) + clamp(x, max=0) * full_like(x, slope)"""
    return x.clamp(min=0) + x.clamp(max=0) * torch.full_like(x, slope)


@decomposes(aten.prelu)
def decompose_prelu(x: Tensor, slopes: Tensor) -> Tensor:
    """prelu(x) -> maximum(x, slope * x) where no slope exceeds 1"""
    slopes = slopes.reshape(-1, *[1] * (x.dim() - 2)) if x.dim() > 1 else slopes.reshape(())
    if is_constant(slopes) and bool((slopes <= 1).all()):
        return torch.maximum(x, x * slopes)
    return x.clamp(min=0) + x.clamp(max=0) * slopes


@decomposes(aten.silu)
def decompose_silu(x: Tensor) -> Tensor:
    """silu(x) -> x * sigmoid(x)"""
    return x * torch.sigmoid(x)


@decomposes(aten.gelu)
def decompose_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """gelu(x) -> x * (1 + erf(x / sqrt 2)) / 2"""
    if approximate == "tanh":
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return x * (torch.erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


@decomposes(aten.hardsigmoid)
def decompose_hardsigmoid(x: Tensor) -> Tensor:
    """hardsigmoid(x) -> clamp(x / 6 + 1 / 2, 0, 1)"""
    return (x / 6 + 0.5).clamp(0, 1)


@decomposes(aten.hardswish)
def decompose_hardswish(x: Tensor) -> Tensor:
    """hardswish(x) -> x * hardsigmoid(x)"""
    return x * aten.hardsigmoid(x)


@decomposes(aten.elu)
def decompose_elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    """elu, selu -> clamp(x, min=0) + alpha * (exp(clamp(x, max=0)) - 1)"""
    return (x.clamp(min=0) + ((x.clamp(max=0) * input_scale).exp() - 1) * alpha) * scale


@decomposes(aten.celu)
def decompose_celu(x: Tensor, alpha: float) -> Tensor:
    """celu -> elu"""
    return aten.elu(x, alpha, 1, 1 / alpha)


@decomposes(aten.softplus)
def decompose_softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    """softplus(x) -> clamp(x, min=0) + log(1 + exp(-|x|))"""
    scaled = x * beta
    smooth = (scaled.clamp(min=0) + (1 + (-scaled.abs()).exp()).log()) / beta
    return smooth if threshold >= 16 else torch.where(scaled > threshold, x, smooth)  # equal in float32 from 16 on


@decomposes(aten.mish)
def decompose_mish(x: Tensor) -> Tensor:
    """mish(x) -> x * tanh(softplus(x))"""
    return x * torch.tanh(aten.softplus(x))


@decomposes(aten.log_sigmoid)
def decompose_log_sigmoid(x: Tensor) -> Tensor:
    """log_sigmoid(x) -> -softplus(-x)"""
    return -aten.softplus(-x)


@decomposes(aten.glu)
def decompose_glu(x: Tensor, dim: int) -> Tensor:
    """glu(x) -> first half * sigmoid(second half)"""
    values, gates = x.chunk(2, dim)
    return values * torch.sigmoid(gates)


@decomposes(aten.sqrt)
def decompose_sqrt(x: Tensor) -> Tensor:
    """sqrt(x) -> 1 / rsqrt(x)"""
    return x.rsqrt().reciprocal()


@decomposes(aten.pow)
def decompose_pow(x: Tensor | float, exponent: Any) -> Tensor:
    """pow -> products for whole exponents, else exp(y * log x)"""
    if not isinstance(x, Tensor):
        x = torch.tensor(x)
    power = scalar_of(exponent) if isinstance(exponent, Tensor) else exponent
    shape = torch.broadcast_shapes(x.shape, getattr(exponent, "shape", ()))
    if power is None and not torch.result_type(x, exponent).is_floating_point:
        return _integer_power(*(v.to(torch.result_type(x, exponent)) for v in (x, exponent)))
    if power is None:
        magnitude = (exponent * x.float().abs().clamp(min=1e-37).log()).exp()
        never_negative = is_constant(x) and bool((x >= 0).all())
        return magnitude if never_negative else magnitude * torch.where(x < 0, torch.cos(exponent * math.pi), 1)
    if power != int(power):
        return (x.log() * power).exp().expand(shape)
    if power < 0:
        return x.pow(-power).reciprocal().expand(shape)
    if power < 2:
        return x.expand(shape) if power else torch.ones(shape)
    return ((x * x).pow(int(power) // 2) * (x if power % 2 else 1)).expand(shape)


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    """By repeated squaring. A negative power of anything but 1 and -1 truncates to 0."""
    result = ((exponent >= 0) | (x.abs() == 1)).to(x.dtype)
    for bit in range(min(8 * x.dtype.itemsize, 31)):
        result, x = result * torch.where((exponent >> bit) & 1 == 1, x, 1), x * x
    return result


def _atan(x: Tensor) -> Tensor:
    x = x.clamp(-1e9, 1e9)
    for _ in range(3):  # atan x = 2 atan(x / (1 + sqrt(1 + x²))) leaves |x| < 0.2, where the series is exact
        x = x / (1 + (1 + x * x).sqrt())
    square = x * x
    return 8 * x * (1 + square * (-1 / 3 + square * (1 / 5 + square * (-1 / 7 + square / 9))))


def _erfinv(x: Tensor) -> Tensor:
    logarithm = (1 - x * x).log()
    middle = 2 / (math.pi * 0.147) + logarithm / 2  # Winitzki's approximation, then Newton's method
    y = x.sign() * ((middle * middle - logarithm / 0.147).sqrt() - middle).clamp(min=0).sqrt()
    for _ in range(2):
        y = y - (y.erf() - x) * (y * y).exp() * (math.sqrt(math.pi) / 2)
    return y


def _round(x: Tensor) -> Tensor:
    up = (x + 0.5).floor()
    return torch.where(up - x == 0.5, (up / 2).floor() * 2, up)  # ties go to the even neighbour


FORMULAS: dict[object, Callable[[Tensor], Tensor]] = {
    aten.acos.default: lambda x: math.pi / 2 - x.asin(),
    aten.acosh.default: lambda x: (x + (x * x - 1).sqrt()).log(),
    aten.asin.default: lambda x: 2 * (x / (1 + (1 - x * x).sqrt())).atan(),
    aten.asinh.default: lambda x: x.sign() * (x.abs() + (x * x + 1).sqrt()).log(),
    aten.atan.default: _atan,
    aten.atanh.default: lambda x: ((1 + x).log() - (1 - x).log()) / 2,
    aten.cosh.default: lambda x: (x.exp() + (-x).exp()) / 2,
    aten.erfc.default: lambda x: 1 - x.erf(),
    aten.erfinv.default: _erfinv,
    aten.exp2.default: lambda x: (x * math.log(2)).exp(),
    aten.expm1.default: lambda x: x.exp() - 1,
    aten.frac.default: lambda x: x - x.trunc(),
    aten.log10.default: lambda x: x.log() / math.log(10),
    aten.log1p.default: lambda x: (1 + x).log(),
    aten.log2.default: lambda x: x.log() / math.log(2),
    aten.round.default: lambda x: _round(x) if x.is_floating_point() else x,
    aten.sign.default: lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    aten.sinh.default: lambda x: (x.exp() - (-x).exp()) / 2,
    aten.tan.default: lambda x: x.sin() / x.cos(),
    aten.trunc.default: lambda x: x.clamp(min=0).floor() + x.clamp(max=0).ceil() if x.is_floating_point() else x,
}


@rewrites("aten", *FORMULAS)
def decompose_functions(node: Node) -> Tensor:
    """inverse, hyperbolic and rounding functions -> formulas in those that TOSA has"""
    return FORMULAS[node.target](*arguments(node))
