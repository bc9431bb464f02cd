"""Elementwise operators, reductions and matrix products."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.frontend.foreign import indexing, rounding
from armc.frontend.foreign.operands import divided, numbers, power, product, require
from armc.frontend.tflite.table import OPERATORS, Operator, reads, without_options
from armc.graph.symbol import Symbol

_NAMED_ALIKE = "ABS ADD ATAN2 CEIL COS EXP FLOOR GREATER GREATER_EQUAL LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT"
_NAMED_ALIKE += " LOGICAL_OR MAXIMUM MINIMUM MUL NEG NOT_EQUAL RELU ROUND RSQRT SIGN SIN SQRT SQUARE SUB TANH"
_PLAIN: dict[str, Operator] = {
    **{name: getattr(torch, name.lower()) for name in _NAMED_ALIKE.split()},
    "ADD_N": lambda *terms: functools.reduce(operator.add, terms),
    "DIV": divided,
    "POW": power,
    "FLOOR_DIV": torch.floor_divide,
    "FLOOR_MOD": torch.remainder,
    "EQUAL": torch.eq,
    "SELECT_V2": torch.where,
    "SELECT": lambda mask, a, b: torch.where(mask.reshape(*mask.shape, *[1] * (a.dim() - mask.dim())), a, b),
    "LOGISTIC": torch.sigmoid,
    "HARD_SWISH": F.hardswish,
    "ELU": F.elu,
    "RELU6": lambda x: x.clamp(0, 6),
    "RELU_N1_TO_1": lambda x: x.clamp(-1, 1),
    "RELU_0_TO_1": lambda x: x.clamp(0, 1),
    "PRELU": rounding.prelu,
    "LOG_SOFTMAX": lambda x: x.log_softmax(-1),
    "L2_NORMALIZATION": lambda x: F.normalize(x, dim=-1, eps=1e-6),
    "TOPK_V2": lambda x, count: list(x.topk(numbers(count, "count")[0])),
    "ARG_MAX": lambda x, axis: x.argmax(numbers(axis, "axis")[0]),
    "ARG_MIN": lambda x, axis: x.argmin(numbers(axis, "axis")[0]),
    # The reader rounds each result to its own grid, and gives it its own type.
    "QUANTIZE": lambda x: x,
    "DEQUANTIZE": lambda x: x,
    "CAST": lambda x: x,
}


def _reduction(reduce: Callable[[Tensor, list[int], bool], Tensor]) -> Operator:
    def read(options: Any, x: Tensor, axes: Tensor) -> Tensor:
        dims = sorted({axis % x.dim() for axis in numbers(axes, "axes")})
        return reduce(x, dims, bool(options and options.keepDims)) if dims else x

    return read


OPERATORS |= {name: without_options(function) for name, function in _PLAIN.items()}
OPERATORS |= {
    "SUM": _reduction(torch.sum),
    "MEAN": _reduction(lambda x, dims, keep: x.float().mean(dims, keep)),
    "REDUCE_MAX": _reduction(torch.amax),
    "REDUCE_MIN": _reduction(torch.amin),
    "REDUCE_PROD": _reduction(product),
    "REDUCE_ANY": _reduction(torch.any),
    "REDUCE_ALL": _reduction(torch.all),
    "LEAKY_RELU": lambda options, x: F.leaky_relu(x, options.alpha),
    "GELU": lambda options, x: F.gelu(x, approximate="tanh" if options and options.approximate else "none"),
    "SOFTMAX": lambda options, x: rounding.softmax(x, -1, options.beta),
}


@reads("SQUARED_DIFFERENCE")
def squared_difference(_: Any, x: Tensor, y: Tensor) -> Tensor:
    difference, first, second = x - y, rounding.largest(x), rounding.largest(y)
    if first is not None and second is not None and isinstance(difference, Symbol):
        difference = rounding.in_16_bits(difference, first + second)
    return difference * difference


@reads("CUMSUM")
def cumsum(options: Any, x: Tensor, axis: Tensor) -> Tensor:
    return indexing.running_sum(x, numbers(axis, "axis")[0], options.exclusive, options.reverse)


@reads("FULLY_CONNECTED")
def fully_connected(options: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require(not (options and options.weightsFormat), "a shuffled order of weights")
    rows = x if options and options.keepNumDims else x.reshape(-1, weight.shape[1])
    return F.linear(rows, weight, bias)


@reads("BATCH_MATMUL")
def batch_matmul(options: Any, a: Tensor, b: Tensor) -> Tensor:
    return (a.mT if options and options.adjX else a) @ (b.mT if options and options.adjY else b)
