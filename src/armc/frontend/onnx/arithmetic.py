"""Elementwise operators and matrix products."""

import functools
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.frontend.foreign import rounding
from armc.frontend.foreign.operands import (
    divided,
    numbers,
    power,
    require,
)
from armc.frontend.onnx.table import OPERATORS, dtype_for, reads
from armc.graph.symbol import is_constant

_NAMED_ALIKE = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid"
_NAMED_ALIKE += " Sign Sin Sinh Sqrt Tan Tanh IsNaN Add Sub Mul MatMul Where"

OPERATORS |= {name: getattr(torch, name.lower()) for name in _NAMED_ALIKE.split()}
OPERATORS |= {
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "Not": torch.logical_not,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "BitwiseNot": torch.bitwise_not,
    "HardSwish": F.hardswish,
    "Mish": F.mish,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Sum": lambda *terms: functools.reduce(operator.add, terms),
    "Mean": lambda *terms: functools.reduce(operator.add, terms) / len(terms),
    "Max": lambda *terms: functools.reduce(torch.maximum, terms),
    "Min": lambda *terms: functools.reduce(torch.minimum, terms),
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "Celu": lambda x, *, alpha=1.0: F.celu(x, alpha),
    "Selu": lambda x, *, alpha=1.6732631922, gamma=1.0507010221: F.elu(x, alpha) * gamma,
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "ThresholdedRelu": lambda x, *, alpha=1.0: torch.where(x > alpha, x, 0),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "Swish": lambda x, *, alpha=1.0: x * (x * alpha).sigmoid(),
    "Gelu": lambda x, *, approximate="none": F.gelu(x, approximate=approximate),
    "Div": divided,
    "Pow": power,
    "PRelu": rounding.prelu,
}


@reads("Mod")
def mod(x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(x, y) if fmod else torch.remainder(x, y)


@reads("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if any(isinstance(bound, Tensor) and not is_constant(bound) for bound in (min, max)):
        return x.clamp(min, max)
    low, high = (next(iter(numbers(bound, "bounds")), None) for bound in (min, max))
    # Exporters write the largest float for a side that is open.
    low, high = (None if bound is None or abs(bound) > 1e38 else bound for bound in (low, high))
    return x if low is None and high is None else x.clamp(low, high)


@reads("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return x.isinf()
    return (x == (math.inf if detect_positive else -math.inf)) & bool(detect_negative or detect_positive)


@reads("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The other attributes are for 8-bit floats."""
    return x.to(dtype_for(to))


@reads("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


@reads("Dropout")
def dropout(x: Tensor, ratio: Any = None, training_mode: Any = None, *, seed: int = 0) -> list[Tensor]:
    require(not any(numbers(training_mode, "mode")), "training mode")
    return [x, torch.ones(x.shape, dtype=torch.bool)]


@reads("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    a, weight = a.t() if transA else a, b if transB else b.t()
    if alpha == beta == 1 and (c is None or c.dim() == 1):
        return F.linear(a, weight, c)
    product = F.linear(a, weight) * alpha
    return product if c is None else product + c * beta


@reads("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)
