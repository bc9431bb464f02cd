"""What an operator asks of its operands, and arithmetic that differs from PyTorch's in its types."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.errors import CannotLowerError
from armc.frontend.files import MAX_INPUT_ELEMENTS, MAX_STEPS
from armc.frontend.foreign.recording import Skipped
from armc.graph.symbol import Symbol, is_constant


def require(holds: object, feature: str) -> None:
    if not holds:
        raise CannotLowerError(f"{feature} is not supported; export the model without it")


def check_steps(count: int) -> None:
    if count > MAX_STEPS:
        raise CannotLowerError(f"it takes over {MAX_STEPS} steps; export one step, and loop in the firmware")


def numbers(x: Any, what: str) -> list[Any]:
    """A flat list, from a constant tensor, a list, a number or nothing."""
    if isinstance(x, Symbol):
        raise CannotLowerError(f"it takes its {what} from the data; export the model with a constant there")
    return [] if x is None else np.ravel(x.tolist() if isinstance(x, Tensor) else x).tolist()


def new_shape(sizes: Any) -> list[int]:
    shape = numbers(sizes, "shape")
    require(math.prod(shape) <= MAX_INPUT_ELEMENTS, f"a tensor of over {MAX_INPUT_ELEMENTS:,} elements")
    return shape


def counted(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, end, step = (numbers(x, "bounds")[0] for x in (start, limit, delta))
    (count,) = new_shape(max(math.ceil((end - first) / step), 0))
    return (first + step * torch.arange(count)).to(start.dtype)


def divided(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


def power(x: Tensor, exponent: Tensor) -> Tensor:
    if is_constant(exponent) and exponent.numel() == 1 and exponent.dim() <= x.dim():
        return (x ** exponent.item()).to(x.dtype)
    return (x**exponent).to(x.dtype)


def product(x: Tensor, dims: list[int], keep: bool) -> Tensor:
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim, keep)
    return x


def either(condition: Tensor, then: Callable[[], list[Tensor]], otherwise: Callable[[], list[Tensor]]) -> list[Tensor]:
    """The results of a branch on the data, of which both sides are computed."""
    try:
        pairs = list(zip(then(), otherwise(), strict=True))
    except Skipped:
        reason = "it depends on an input, so both of its sides must run; export the model with that input fixed"
        raise CannotLowerError(reason) from None
    require(all(a.shape == b.shape for a, b in pairs), "a choice between shapes that depends on the data")
    return [torch.where(condition.reshape(()), a, b) for a, b in pairs]
