"""Quantization, as Q/DQ pairs and as operators on integers."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from armc.errors import CannotLowerError
from armc.frontend.foreign.operands import (
    numbers,
    require,
)
from armc.frontend.foreign.rounding import grid_for, rounded, to_integers, to_real
from armc.frontend.onnx.table import OPERATORS, Context, Operator, dtype_for, reads
from armc.graph.given import Grid
from armc.graph.symbol import is_constant

# On integers these pick the same elements as on their real values.
_SELECTING = {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat", "Gather", "Identity"),
    *("Tile", "Expand", "DepthToSpace", "SpaceToDepth", "MaxPool", "ReduceMax", "Clip", "Resize", "Shape", "ArgMax"),
}


@dataclass(frozen=True)
class Stored:
    """An integer tensor of the file, held as the real values that it stands for."""

    real: Tensor
    grid: Grid
    dtype: torch.dtype

    def integers(self) -> Tensor:
        return to_integers(self.real, self.grid).to(self.dtype)


def on_stored(name: str, function: Operator, operands: list[Any]) -> list[Any]:
    """An ordinary operator's results, if some of its operands are `Stored`."""
    first = next(x for x in operands if isinstance(x, Stored))
    alike = [x for x in operands if x is not None and x.dtype is first.dtype]
    has_one_grid = all(x.grid == first.grid if isinstance(x, Stored) else is_constant(x) for x in alike)
    if name not in _SELECTING or not has_one_grid:
        return function(*(x.integers() if isinstance(x, Stored) else x for x in operands))

    def real(x: Any) -> Any:
        if isinstance(x, Stored):
            return x.real
        return to_real(x, first.grid) if x is not None and x.dtype is first.dtype else x

    results = function(*map(real, operands))
    return [Stored(rounded(y, first.grid), first.grid, first.dtype) if y.is_floating_point() else y for y in results]


def _grid(scale: Tensor, zero_point: Tensor | None, dtype: torch.dtype) -> Grid:
    scales, zero_points = numbers(scale, "scale"), numbers(zero_point, "zero point") or [0]
    if len(scales) != 1:
        raise CannotLowerError("only activations with one scale can be kept; quantize them per tensor")
    return grid_for(scales[0], zero_points[0], dtype)


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """So that scales or zero points broadcast against their tensor."""
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return values.reshape(()) if values.numel() == 1 else values.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))


@reads("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor | Stored:
    if zero_point is None:
        zero_point = torch.zeros(scale.shape, dtype=dtype_for(output_dtype) if output_dtype else torch.uint8)
    if not is_constant(x):
        grid = _grid(scale, zero_point, zero_point.dtype)
        return Stored(rounded(x.float(), grid), grid, zero_point.dtype)
    steps = (x / _spread(scale, x, axis, block_size)).round() + _spread(zero_point.float(), x, axis, block_size)
    return steps.clamp(torch.iinfo(zero_point.dtype).min, torch.iinfo(zero_point.dtype).max).to(zero_point.dtype)


@reads("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor | Stored,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    context: Context,
) -> Tensor:
    if isinstance(x, Tensor) and is_constant(x):
        numbers(scale, "scale")
        zero_point = torch.zeros(scale.shape) if zero_point is None else zero_point.double()
        return context.recording.dequantized(x, *(_spread(each, x, axis, block_size) for each in (scale, zero_point)))
    grid = _grid(scale, zero_point, x.dtype)
    if isinstance(x, Tensor):
        return to_real(x, grid)
    if x.grid == grid:
        return x.real
    return rounded(x.real * (grid.scale / x.grid.scale) + (x.grid.zero_point - grid.zero_point) * grid.scale, grid)


def _reals(operands: tuple[Any, ...], context: Context, axis: int = 0) -> list[Tensor]:
    """From triples of integers, scale and zero point."""
    triples = zip(operands[::3], operands[1::3], operands[2::3], strict=True)
    return [dequantize(*triple, axis=axis, context=context) for triple in triples]


def _result(y: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor | Stored) -> Tensor | Stored:
    return quantize(y, scale, torch.zeros((), dtype=like.dtype) if zero_point is None else zero_point)


def _integer_form(name: str, count: int, axis: int = 0) -> Operator:
    """Of an operator with `count` operands, which the result's scale and zero point follow."""

    def read(*operands: Any, context: Context, channels_last: int = 0, **attributes: Any) -> Tensor | Stored:
        require(not channels_last, "channels_last")
        scale, zero_point, *_ = *operands[3 * count :], None
        y = OPERATORS[name](*_reals(operands[: 3 * count], context, axis), **attributes)
        return _result(y, scale, zero_point, operands[0])

    return read


def _bias(bias: Tensor | None, operands: tuple[Any, ...]) -> Tensor | None:
    return None if bias is None else (bias.double() * operands[1].double() * operands[4].double()).float()


@reads("QLinearConv")
def conv(*operands: Any, context: Context, **attributes: Any) -> Tensor | Stored:
    scale, zero_point, bias, *_ = *operands[6:], None
    y = OPERATORS["Conv"](*_reals(operands[:6], context), _bias(bias, operands), **attributes)
    return quantize(y, scale, zero_point)


@reads("com.microsoft.QGemm")
def gemm(*operands: Any, context: Context, alpha: float = 1, transA: int = 0, transB: int = 0) -> Tensor | Stored:
    bias, scale, zero_point, *_ = *operands[6:], None, None, None
    reals = _reals(operands[:6], context, axis=0 if transB else 1)
    y = OPERATORS["Gemm"](*reals, _bias(bias, operands), alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if scale is None else _result(y, scale, zero_point, operands[0])


@reads("com.microsoft.QLinearConcat")
def concat(scale: Tensor, zero_point: Tensor, *operands: Any, axis: int, context: Context) -> Tensor | Stored:
    return quantize(torch.cat(_reals(operands, context), axis), scale, zero_point)


@reads("com.microsoft.QLinearSoftmax")
def softmax(*operands: Any, axis: int = -1, opset: int, context: Context) -> Tensor | Stored:
    y = OPERATORS["Softmax"](*_reals(operands[:3], context), axis=axis, context=replace(context, opset=opset))
    return quantize(y, *operands[3:])


@reads("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> None:
    raise CannotLowerError("its scale is computed at run time; give the float model, or quantize it statically")


OPERATORS["QLinearMatMul"] = _integer_form("MatMul", 2, axis=-1)
OPERATORS |= {f"com.microsoft.QLinear{name}": _integer_form(name, 2) for name in ("Add", "Mul")}
for _name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"):
    OPERATORS[f"com.microsoft.QLinear{_name}"] = _integer_form(_name, 1)


def takes_stored(name: str) -> bool:
    """Whether an operator gets its integer operands' scales along with them."""
    return name.removeprefix("com.microsoft.").startswith(("QLinear", "QGemm", "DequantizeLinear"))
