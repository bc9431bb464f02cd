"""A function of a sum that spans more than 16 bits hold, as one operator, so that the sum is never stored."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.graph.formulas import Formula, lookup


class WideSum(NamedTuple):
    """The arguments of `wide_lookup` before its formula. A channel's sum is `gain * filter(terms) + offset`."""

    parts: Sequence[Any]  # of one shape
    degree: int  # 2: the terms are the parts' squares, added up. 1: there is one part, and it is never negative
    weight: Any = None  # not negative, and with 1 as the largest of each output channel
    geometry: Sequence[Any] = ()  # the stride, padding, dilation and groups of a conv2d; none for a linear layer
    axis: int = -1  # of the channels
    gains: Sequence[float] = (1.0,)  # without a weight, their ratios are powers of two
    offsets: Sequence[float] = (0.0,)  # without a weight, zero

    def value(self) -> Tensor:
        first, *others = self.parts
        total = sum((x * x for x in others), first * first) if self.degree == 2 else first.clamp(min=0)
        if self.weight is not None and self.geometry:
            total = F.conv2d(total, self.weight, None, *self.geometry)
        elif self.weight is not None:
            total = F.linear(total, self.weight)
        gains, offsets = (torch.tensor(row, device=total.device) for row in (self.gains, self.offsets))
        return (total.movedim(self.axis, -1) * gains + offsets).movedim(-1, self.axis)


def wide_lookup(*arguments: Any) -> Tensor:
    formula: Formula = arguments[-1]
    return lookup(WideSum(*arguments[:-1]).value(), formula)
