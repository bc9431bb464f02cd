"""Functions of a sum with a wide range: the sum in 32 bits, and a table on its exponent and mantissa."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from armc.graph.formulas import lookup
from armc.graph.primitives import VIEWS
from armc.graph.symbol import sole_user
from armc.graph.wide import WideSum, wide_lookup
from armc.lowering.context import Context, lowers
from armc.lowering.functions import fitted_knots, limit_slopes
from armc.lowering.view import View, channels_last
from armc.lowering.weighted import grouped, pointwise
from armc.tosa.convolution import Convolution
from armc.tosa.executor import interpolated
from armc.tosa.ir import INT32, Encoding, Value

# The table's input is the sum as a float with a 6-bit exponent. Knots lie on every power of two and seven times
# between, so the table's straight lines are straight in the sum too.
_MANTISSA_BITS = 10
_OCTAVE = 1 << _MANTISSA_BITS
_INDEX_OF_ONE = -30 * _OCTAVE
_FINE_BITS = 4  # that a quiet sum gets below its channel's unit, so that it is as precise as its terms
_MOST_OCTAVES = 31 - _FINE_BITS  # between the units of two channels
_LARGEST = 32768**2 + 32767**2  # its upper half still rounds to 16 bits
_INT16 = Encoding(torch.int16)

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Sums:
    """An element stands for `view * units[channel] * 2**exponents`."""

    view: View
    units: Tensor
    exponents: Value | None = None


@lowers(wide_lookup)
def wide(g: Context, *arguments: Any) -> View:
    total, exact = WideSum(*arguments[:-1]), functools.partial(lookup, formula=arguments[-1])
    # Channels go innermost, where a constant for each of them broadcasts and a filter reads them.
    first = total.parts[0]
    if total.geometry:
        first = first.ordered(g, channels_last(4))
    elif total.weight is not None or len(total.gains) > 1:
        first = first.innermost(g, total.axis % len(first.shape))
    parts = [g.reshape(x.ordered(g, first.order).value, first.value.shape) for x in total.parts]
    if total.degree == 2:
        terms = _squares(g, parts)
    else:
        terms = g.clamp(parts[0], parts[0].encoding.zero_point, parts[0].encoding.limits[1])
    units = torch.tensor(total.gains, dtype=torch.float64) * terms.encoding.step
    if total.weight is None:
        sums = Sums(replace(first, value=g.widen(terms)), units)
    else:
        sums = _filtered(g, replace(first, value=terms), total, units)

    def doubt(values: Tensor) -> Tensor:
        """How far the integer sum can be from the exact one."""
        unit = sums.units.max() * (1 if sums.exponents is None else 2**_FINE_BITS)
        error = values / _OCTAVE + values.where(values < unit, 0)
        if total.weight is not None or len(parts) > 2:
            error += (len(parts) + 1) * unit
        if len({x.encoding for x in parts}) > 1:
            error += len(parts) * ((values * unit).sqrt() + unit)
        return error

    # A sum that rounds to 0 is about a quarter of a unit. Where the function of 0 is far off that, the samples decide.
    zero_is_silence = _was_seen(g, exact(torch.zeros(())).item())
    values = _meanings(sums.units.min().item(), zero_is_silence)
    return g.result(_table(g, _index(g, sums, zero_is_silence), values, exact, doubt), sums.view)


def _was_seen(g: Context, result: float) -> bool:
    """Whether it lies within or near what the calibration samples gave."""
    node = g.node
    while "range" not in node.meta and (user := sole_user(node)) and user.target in VIEWS:
        node = user
    low, high = node.meta.get("range", (-torch.inf, torch.inf))
    margin = (high - low) / 10
    return low - margin <= result <= high + margin


def _squares(g: Context, parts: list[Value]) -> Value:
    """Their sum in int32, from 0 to `_LARGEST` whatever the parts hold."""
    if len({x.encoding for x in parts}) > 1:
        common = Encoding(torch.int16, max(g.as_int16(x).encoding.step for x in parts))
        parts = [g.requantize(x, common) for x in parts]
    shift = 0
    if parts[0].dtype is torch.int16 and len(parts) == 2:  # only two squares of -32768 would overflow
        parts = [parts[0], g.clamp(parts[1], -32767, 32767)]
    elif parts[0].dtype is torch.int16:
        shift = len(parts).bit_length() - 1
    encoding = Encoding(torch.int32, parts[0].encoding.step ** 2 * 2**shift)
    squares = [_shifted(g, g.elementwise("MUL", g.widen(x), g.widen(x), encoding=encoding), shift) for x in parts]
    return functools.reduce(functools.partial(g.elementwise, "ADD"), squares)


def _shifted(g: Context, x: Value, count: int) -> Value:
    """Right, with rounding. The elementwise unit does this, and on a U85 in one chain with its neighbours."""
    return g.elementwise("ARITHMETIC_RIGHT_SHIFT", x, count, round=True) if count else x


def _filtered(g: Context, terms: View, total: WideSum, units: Tensor) -> Sums:
    """No input can make a sum overflow, since each is at most a weighted mean of its terms."""
    weight = total.weight.exactly(g, range(len(total.weight.shape))).data
    weight = weight.permute(0, 2, 3, 1) if total.geometry else weight[:, None, None]
    own_units = (units * total.weight.encoding.step).expand(len(weight))
    biases = (torch.tensor(total.offsets, dtype=torch.float64) / own_units).round()
    reach = weight.flatten(1).sum(1).clamp(min=127) * (_LARGEST if total.degree == 2 else 2**16) + biases
    finest = own_units * (reach / _LARGEST * 1.001).clamp(min=1)  # with room for the rounding of the factors
    base = max(finest.min(), finest.max() / 2**_MOST_OCTAVES)
    units = base * 2 ** (finest / base).log2().ceil().clamp(min=0)

    def convolved(x: Value, bias: Tensor, worth: int) -> View:
        layer = Convolution(weight, bias.long(), own_units / units * worth, INT32)
        if not total.geometry:
            return pointwise(g, replace(terms, value=x), len(terms.shape) - 1, layer)
        stride, pad, dilation, groups = total.geometry
        layer = replace(layer, stride=tuple(stride), pad=(pad[0], pad[0], pad[1], pad[1]), dilation=tuple(dilation))
        return g.result(grouped(g, g.reshape(x, terms.stored_shape), layer, groups), terms)

    if total.degree == 1:
        return Sums(convolved(terms.value, biases, 1), units)
    # A convolution reads 16 bits, so it runs on each half. The lower one is signed, and the upper one rounded.
    op = functools.partial(g.elementwise, encoding=INT32)
    value = g.relabel(terms.value, INT32)
    lower = g.rescale(op("SUB", value, op("LOGICAL_LEFT_SHIFT", _shifted(g, value, 16), 16)), 1, _INT16)
    loud = convolved(g.rescale(_shifted(g, value, 16), 1, _INT16), biases // 2**16, 2**16)
    if (own_units / units).min() < 2**-16:  # the upper half's rounding could then leave a finer sum negative
        return Sums(replace(loud, value=op("ADD", loud.value, convolved(lower, biases % 2**16, 1).value)), units)
    spare = _shifted(g, op("CLZ", loud.value), 3)  # from 0 to the 4 fine bits
    exponents = op("SUB", _FINE_BITS, spare)
    quiet = op("ARITHMETIC_RIGHT_SHIFT", convolved(lower, biases % 2**16, 2**_FINE_BITS).value, exponents, round=True)
    both = op("ADD", op("LOGICAL_LEFT_SHIFT", loud.value, spare), quiet)
    return Sums(replace(loud, value=both), units / 2**_FINE_BITS, exponents)


def _index(g: Context, sums: Sums, zero_is_silence: bool) -> Value:
    """In the least of the units. 0 comes two octaves below its channel's 1, or as silence at the very bottom."""
    op = functools.partial(g.elementwise, encoding=INT32)
    x, octaves = sums.view.value, (sums.units / sums.units.min()).log2().round().int()
    if octaves.any() and x.shape[-1] != len(octaves):
        x = g.reshape(x, (1, 1, -1, len(octaves)))
    zeros = op("CLZ", x)
    mantissa = _shifted(g, op("LOGICAL_LEFT_SHIFT", x, op("SUB", zeros, 1)), 30 - _MANTISSA_BITS)
    if octaves.any() and zero_is_silence:  # only 0 has 32 leading zeros, which this doubles
        zeros = op("LOGICAL_LEFT_SHIFT", zeros, _shifted(g, zeros, 6))
    if octaves.any():
        zeros = op("SUB", zeros, g.constant(octaves.reshape(*[1] * (len(x.shape) - 1), -1)))
    if sums.exponents is not None:
        zeros = op("SUB", zeros, g.reshape(sums.exponents, x.shape))
    return g.rescale(op("SUB", mantissa, op("MUL", zeros, _OCTAVE)), 1, _INT16)


def _meanings(unit: float, zero_is_silence: bool) -> Tensor:
    """The sum that each index stands for."""
    above_one = torch.arange(-32768, 32769, dtype=torch.float64) - _INDEX_OF_ONE
    values = unit * 2 ** (above_one // _OCTAVE) * (1 + above_one % _OCTAVE / _OCTAVE)
    return values.where(above_one >= 0, 0) if zero_is_silence else values


def _table(g: Context, index: Value, values: Tensor, exact: Function, doubt: Function) -> Value:
    out = g.out if g.out.dtype is torch.int16 else Encoding(torch.int16, g.out.step / 128)
    wanted = out.encode(exact(values)).int()
    knots = limit_slopes(fitted_knots(wanted))
    actual = (interpolated(knots) + 64) // 128
    is_reachable = (values > 0).index_fill(0, torch.tensor(0), True)
    bounds = (out.encode(exact((values + sign * doubt(values)).clamp(min=0))).int() for sign in (-1, 1))
    error = max((bound[:-1] - actual)[is_reachable[:-1]].abs().max().item() for bound in bounds)
    g.slack[g.node] = error * out.step / g.out.step
    return g.requantize(g.table(index, knots, out), g.out)
