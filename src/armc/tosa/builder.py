"""Makes TOSA operators: infers each result's type, and leaves out operators that would do nothing."""

import bisect
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.errors import Origin
from armc.tosa.executor import kernel_for
from armc.tosa.ir import BOOL, INT32, INT48, Encoding, Shape, Value

Pair = tuple[int, int]
Padding = tuple[int, int, int, int]  # top, bottom, left, right


def scalar(number: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor([number], dtype=dtype)


def replaced(shape: Sequence[int], axis: int, size: int) -> Shape:
    return tuple(size if index == axis % len(shape) else old for index, old in enumerate(shape))


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return {torch.int8: torch.int32, torch.int16: INT48}.get(dtype, dtype)


def fixed_point(factors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """`factor = multiplier / 2**shift`, with as many of the multiplier's `bits` in use as TOSA's shifts allow."""
    shift = (bits - torch.frexp(factors).exponent).clamp(2, 62)
    multiplier = torch.ldexp(factors, shift.double()).round().clamp(max=2**bits - 1)
    return multiplier.to(torch.int32 if bits > 15 else torch.int16), shift.to(torch.int8)


def factors_of(rescale: Value) -> Tensor:
    return torch.ldexp(rescale.attrs["multiplier"].double(), -rescale.attrs["shift"].double())


class Builder:
    def __init__(self, origin: Origin | None = None) -> None:
        self.origin = origin or Origin()

    def emit(self, op: str, inputs: Sequence[Value], dims: Sequence[int], encoding: Encoding, /, **attrs: Any) -> Value:
        """One operator; on constants it is evaluated at once."""
        value = Value(op, tuple(inputs), tuple(dims), encoding, attrs, self.origin)
        # A constant stays narrow up to its reader: it takes less flash, and Vela fuses only operands of one width.
        widens = op == "RESCALE" and encoding.dtype is torch.int32
        if inputs and not widens and all(operand.is_constant for operand in inputs):
            return self.constant(kernel_for(value)(*(operand.data for operand in inputs)), encoding)
        return value

    def repeat(self, value: Value, *inputs: Value, shape: Sequence[int] | None = None) -> Value:
        """The same operator on other inputs."""
        return self.emit(value.op, inputs, shape or value.shape, value.encoding, **value.attrs)

    def input(self, shape: Sequence[int], encoding: Encoding) -> Value:
        return self.emit("INPUT", (), shape, encoding)

    def constant(self, data: Tensor, encoding: Encoding | None = None) -> Value:
        return self.emit("CONST", (), data.shape, encoding or Encoding(data.dtype), values=data)

    def full_like(self, x: Value, stored: float, shape: Sequence[int] | None = None) -> Value:
        """A constant in the encoding of `x`; by default one element that broadcasts against it."""
        return self.constant(torch.full(tuple(shape or [1] * len(x.shape)), stored, dtype=x.dtype), x.encoding)

    # Elementwise

    def elementwise(self, op: str, *operands: Value | int, encoding: Encoding | None = None, **attrs: Any) -> Value:
        model = next(x for x in reversed(operands) if isinstance(x, Value))
        inputs = [x if isinstance(x, Value) else self.full_like(model, x) for x in operands]
        if op in ("EQUAL", "GREATER", "GREATER_EQUAL"):
            encoding = BOOL
        if op == "MUL":
            attrs["shift"] = scalar(0, torch.int8)
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        return self.emit(op, inputs, shape, encoding or model.encoding, **attrs)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.dtype is dtype else self.emit("CAST", [x], x.shape, Encoding(dtype))

    def clamp(self, x: Value, low: float, high: float) -> Value:
        if x.dtype is torch.int32:  # CLAMP has no int32 form
            return self.elementwise("MINIMUM", self.elementwise("MAXIMUM", x, int(low)), int(high))
        if not x.dtype.is_floating_point and (low, high) == x.encoding.limits:
            return x
        return self.emit("CLAMP", [x], x.shape, x.encoding, min_val=low, max_val=high)

    def rescale(self, x: Value, factor: float | Tensor, encoding: Encoding, rounds_twice: bool = False) -> Value:
        """`(x - zero point) * factor + zero point`, saturated. A tensor of factors runs along the last axis."""
        factors = torch.as_tensor(factor, dtype=torch.float64).reshape(-1)
        factors = factors[:1] if bool((factors == factors[0]).all()) else factors
        multiplier, shift = fixed_point(factors, 15 if x.dtype is INT48 else 31)
        return self.emit(
            "RESCALE",
            [x],
            x.shape,
            encoding,
            multiplier=multiplier,
            shift=shift,
            input_zp=scalar(x.encoding.zero_point, x.dtype),
            output_zp=scalar(encoding.zero_point, encoding.dtype),
            scale32=x.dtype is not INT48,
            per_channel=len(factors) > 1,
            rounding_mode="DOUBLE_ROUND" if rounds_twice else "SINGLE_ROUND",
        )

    def requantize(self, x: Value, encoding: Encoding, gain: float = 1.0) -> Value:
        """`x * gain` in another encoding."""
        factor = x.encoding.step * gain / encoding.step
        same_grid = x.dtype is encoding.dtype and x.encoding.zero_point == encoding.zero_point
        if same_grid and (x.dtype is torch.bool or math.isclose(factor, 1, rel_tol=1e-6)):
            return self.relabel(x, encoding)
        # A larger factor could overflow RESCALE's 32 bits, and would saturate nearly everything anyway.
        return self.rescale(x, min(factor, 2.0 ** (16 if x.dtype is torch.int8 else 14)), encoding)

    def relabel(self, x: Value, encoding: Encoding) -> Value:
        """The same elements with another meaning."""
        return x if x.encoding == encoding else self.emit("RESHAPE", [x], x.shape, encoding, shape=x.shape)

    def widen(self, x: Value, factor: float = 1.0) -> Value:
        """`x` in int32, without zero point, in steps that are `factor` times finer."""
        if x.dtype is torch.int32 and factor == 1:
            return x
        scale = x.encoding.scale
        return self.rescale(x, factor, replace(INT32, scale=scale and scale / (factor or 1)))

    def table(self, x: Value, entries: Tensor, encoding: Encoding) -> Value:
        if x.dtype is torch.int8:
            return self.emit("TABLE", [x], x.shape, encoding, table=entries)
        interpolated = self.emit("TABLE", [x], x.shape, INT32, table=entries)
        return self.rescale(interpolated, 2**-7, encoding)

    # Windows, products and reductions

    def fit_windows(self, x: Value, extent: Pair, stride: Pair, pad: Padding) -> tuple[Value, Padding, Pair]:
        """Trim padding, then input, until the stride divides exactly, as TOSA demands. Also gives the output size."""
        pads, sizes = [], []
        for axis in (0, 1):
            length, before, after = x.shape[axis + 1], pad[2 * axis], pad[2 * axis + 1]
            steps, excess = divmod(length + before + after - extent[axis], stride[axis])
            after -= excess
            if min(length + before, length + after, length + min(before, 0) + min(after, 0)) <= 0:
                x = self.pad(x, axis + 1, max(before, 0), max(after, 0))  # the windows cover only padding
                length, before, after = x.shape[axis + 1], min(before, 0), min(after, 0)
            x = self.narrow(x, axis + 1, max(-before, 0), length + min(before, 0) + min(after, 0))
            pads += [max(before, 0), max(after, 0)]
            sizes.append(steps + 1)
        return x, (pads[0], pads[1], pads[2], pads[3]), (sizes[0], sizes[1])

    def max_pool(self, x: Value, kernel: Pair, stride: Pair = (1, 1), pad: Padding = (0, 0, 0, 0)) -> Value:
        x, pad, size = self.fit_windows(x, kernel, stride, pad)
        shape = (x.shape[0], *size, x.shape[3])
        return self.emit("MAX_POOL2D", [x], shape, x.encoding, kernel=kernel, stride=stride, pad=pad)

    def sum_of_rows(self, x: Value) -> Value:
        """Of a 16-bit image along its width, as a mean in as many times coarser steps."""
        width, zero = x.shape[2], scalar(0, x.dtype)
        window = {"kernel": (1, width), "stride": (1, 1), "pad": (0, 0, 0, 0), "acc_type": torch.int32}
        encoding = replace(x.encoding, scale=x.encoding.step * width)
        return self.emit("AVG_POOL2D", [x], replaced(x.shape, 2, 1), encoding, input_zp=zero, output_zp=zero, **window)

    def matmul(self, a: Value, b: Value) -> Value:
        scale = a.encoding.scale and a.encoding.step * b.encoding.step
        zero_points = {"a_zp": scalar(a.encoding.zero_point, a.dtype), "b_zp": scalar(b.encoding.zero_point, b.dtype)}
        shape = (*a.shape[:2], b.shape[2])
        return self.emit("MATMUL", [a, b], shape, Encoding(accumulator(a.dtype), scale), **zero_points)

    def reduce(self, op: str, x: Value, axis: int) -> Value:
        return x if x.shape[axis] == 1 else self.emit(op, [x], replaced(x.shape, axis, 1), x.encoding, axis=axis)

    def argmax(self, x: Value, axis: int) -> Value:
        return self.emit("ARGMAX", [x], x.shape[:axis] + x.shape[axis + 1 :], INT32, axis=axis)

    # Data movement

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        shape = tuple(x.size // -math.prod(shape) if size == -1 else size for size in shape)
        source = x.inputs[0] if x.op == "RESHAPE" else x
        if source.shape == shape and source.encoding == x.encoding:
            return source
        return x if x.shape == shape else self.emit("RESHAPE", [source], shape, x.encoding, shape=shape)

    def transpose(self, x: Value, perms: Sequence[int]) -> Value:
        shape = [x.shape[axis] for axis in perms]
        moved = [axis for axis in perms if x.shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return self.emit("TRANSPOSE", [x], shape, x.encoding, perms=tuple(perms))

    def shuffle(self, x: Value, shape: Sequence[int], perms: Sequence[int]) -> Value:
        """Transpose `x`, seen in another shape, with as few axes as it takes. The result has any shape."""
        kept = [axis for axis in range(len(shape)) if shape[axis] > 1]
        runs: list[list[int]] = []
        for axis in (kept.index(axis) for axis in perms if axis in kept):
            if runs and runs[-1][-1] + 1 == axis:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        lengths = [math.prod(shape[kept[axis]] for axis in run) for run in sorted(runs)]
        order = [sorted(runs).index(run) for run in runs]
        if len(runs) > 6:  # the highest rank of TOSA: bring the outermost axis into place first
            first = order[0] or order[1]
            place = int(not order[0])
            moved = [*range(place), first, *(axis for axis in range(place, len(order)) if axis != first)]
            y = self.shuffle(x, lengths, moved)
            return self.shuffle(y, [lengths[axis] for axis in moved], [moved.index(axis) for axis in order])
        # A U85 transposes for free as it writes a result, but only in that result's own shape.
        x = x.inputs[0] if x.op == "RESHAPE" and x.inputs[0].encoding == x.encoding else x
        ends = list(itertools.accumulate(lengths, operator.mul))
        own = list(itertools.accumulate(x.shape, operator.mul))
        if len(x.shape) <= 4 and set(ends) <= set(own):
            run_of = [bisect.bisect_left(ends, end) if end > 1 else -1 for end in own]
            return self.transpose(x, sorted(range(len(own)), key=lambda axis: [-1, *order].index(run_of[axis])))
        spare = max(4 - len(lengths), 0)
        return self.transpose(self.reshape(x, [1] * spare + lengths), [*range(spare), *(a + spare for a in order)])

    def narrow(self, x: Value, axis: int, start: int, length: int) -> Value:
        if length == x.shape[axis]:
            return x
        size, starts = replaced(x.shape, axis, length), [0] * len(x.shape)
        if x.op == "SLICE":  # Vela reads one slice in place, and copies for a second
            (x,), starts = x.inputs, list(x.attrs["start"])
        starts[axis] += start
        return self.emit("SLICE", [x], size, x.encoding, start=tuple(starts), size=size)

    def concat(self, pieces: Sequence[Value], axis: int) -> Value:
        if len(pieces) == 1:
            return pieces[0]
        if len(pieces) > 64:  # the longest list of TOSA's 8K level
            return self.concat([self.concat(pieces[i : i + 64], axis) for i in range(0, len(pieces), 64)], axis)
        shape = replaced(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
        return self.emit("CONCAT", pieces, shape, pieces[0].encoding, axis=axis)

    def pad(self, x: Value, axis: int, before: int, after: int, stored: float | None = None) -> Value:
        """Pad one axis, by default with the encoding's zero."""
        if not before and not after:
            return x
        padding = tuple(amount * (index == axis) for index in range(len(x.shape)) for amount in (before, after))
        filler = scalar(x.encoding.zero_point if stored is None else stored, x.dtype)
        shape = replaced(x.shape, axis, before + x.shape[axis] + after)
        return self.emit("PAD", [x], shape, x.encoding, padding=padding, pad_const=filler)

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        multiples = tuple(new // old for new, old in zip(shape, x.shape, strict=True))
        return x if x.shape == tuple(shape) else self.emit("TILE", [x], shape, x.encoding, multiples=multiples)

    def subsample(self, x: Value, axis: int, step: int) -> Value:
        """Elements 0, step, 2 step... of an axis."""
        if step == 1:
            return x
        count, inner = math.ceil(x.shape[axis] / step), math.prod(x.shape[axis + 1 :])
        padded = self.pad(x, axis, 0, count * step - x.shape[axis])
        firsts = self.narrow(self.reshape(padded, (-1, step * inner)), 1, 0, inner)
        return self.reshape(firsts, replaced(x.shape, axis, count))
