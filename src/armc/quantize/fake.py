"""Rounding to a chosen scale, inside a float module."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting
from torchao.quantization.pt2e import FakeQuantizeBase

from armc.graph.given import OPS
from armc.tosa.ir import Encoding

_DTYPES = {8: torch.int8, 16: torch.int16, 32: torch.int32}


class Rounding(FakeQuantizeBase):
    """Rounds as the NPU does and passes gradients straight through. An export records it as a Q/DQ pair."""

    def __init__(self, scale: Tensor, zero_point: int, dtype: torch.dtype, qscheme: torch.qscheme, **spec: Any) -> None:
        super().__init__()
        self.quant_min, self.quant_max, self.ch_axis = spec["quant_min"], spec["quant_max"], 0  # for convert_pt2e
        self.dtype, self.qscheme = dtype, qscheme
        self._non_persistent_buffers_set |= {"fake_quant_enabled", "observer_enabled"}
        self.scale = nn.Buffer(scale.clone())
        self.zero_point = nn.Buffer(torch.full(scale.shape, zero_point))
        self.log_stretch: nn.Parameter | None = None  # how far training has moved the scale
        self.follows: tuple[Rounding, ...] = (self,)  # a bias follows its layer's input and weights

    def get_extra_state(self) -> Tensor:
        return torch.tensor(8 * self.dtype.itemsize)

    def set_extra_state(self, state: Tensor) -> None:
        self.dtype = _DTYPES[int(state)]

    def calculate_qparams(self, **_: Any) -> tuple[Tensor, Tensor]:
        stretches = (other.log_stretch.exp() for other in self.follows if other.log_stretch is not None)
        return math.prod(stretches, start=self.scale), self.zero_point

    def forward(self, x: Tensor) -> Tensor:
        (scale, zero_point), (low, high) = self.calculate_qparams(), Encoding(self.dtype).limits
        if scale.dim():
            # A weight's stretch is a gain on its channel. It leaves the integers, and so the flash, as they are.
            before, after = (scale.detach(),) * 2 if self.log_stretch is None else (self.scale, scale)
            shape = (-1, *[1] * (x.dim() - 1))
            x = _rounded(x / before.view(shape), -high, high) * after.view(shape)
            grid: Any = (scale, zero_point, 0, -high, high, self.dtype)
            return OPS.dequantize_per_channel(OPS.quantize_per_channel(x, *grid), *grid) if is_exporting() else x
        if is_exporting():
            grid = (scale, zero_point, low, high, self.dtype)
            return OPS.dequantize_per_tensor.tensor(OPS.quantize_per_tensor.tensor(x, *grid), *grid)
        x = x.clamp(-1e15, 1e15)  # a mask's huge values would overflow the gradient of the scale
        steps = (x.detach() * (1 / scale)).clamp(low - zero_point - 0.49, high - zero_point + 0.49)
        # Saturated values get their gradient too, or a layer that once left its range would never return.
        return _rounded(steps, -math.inf, math.inf) * scale + (x - x.detach())


def _rounded(x: Tensor, low: float, high: float) -> Tensor:
    return x.detach().round().clamp(low, high) + (x - x.detach())
