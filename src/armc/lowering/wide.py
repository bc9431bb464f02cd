"""Functions of a sum with a wide range: the sum in 32 bits, and a table on its exponent and mantissa."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from armc.graph.formulas import lookup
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
_MOST_OCTAVES = 31  # between the units of two channels
_LARGEST = 32768**2 + 32767**2  # its upper half still rounds to 16 bits
_INT16 = Encoding(torch.int16)


@lowers(wide_lookup)
def wide(g: Context, *arguments: Any) -> View:
    total, formula = WideSum(*arguments[:-1]), arguments[-1]
    # Channels go innermost, where a constant for each of them broadcasts and a filter reads them.
    first = total.parts[0]
    if total.geometry:
        first = first.ordered(g, channels_last(4))
    elif total.weight is not None or len(total.gains) > 1:
        first = first.innermost(g, total.axis % len(first.shape))
    parts = [g.reshape(x.ordered(g, first.order).value, first.value.shape) for x in total.parts]
    gains = torch.tensor(total.gains, dtype=torch.float64)
    if total.degree == 1 and total.weight is not None:
        terms = g.clamp(parts[0], parts[0].encoding.zero_point, parts[0].encoding.limits[1])
    else:
        terms = _terms(g, parts, total.degree)
    if total.weight is None:
        sums, units = replace(first, value=terms), gains * terms.encoding.step
    else:
        sums, units = _filtered(g, replace(first, value=terms), total, gains)
    rounding = 0 if total.weight is None and len(parts) < 3 else len(parts) + 1
    requantized = len(parts) * any(x.encoding.step != parts[0].encoding.step for x in parts)

    def doubt(values: Tensor) -> Tensor:
        """How far the integer sum can be from the exact one."""
        unit = units.max()
        return rounding * unit + requantized * ((values * unit).sqrt() + unit) + values / _OCTAVE

    index = _index(g, sums, (units / units.min()).log2().round())
    return g.result(_table(g, index, units.min().item(), lambda values: lookup(values, formula), doubt), sums)


def _terms(g: Context, parts: list[Value], degree: int) -> Value:
    """In int32, from 0 to `_LARGEST` whatever the parts hold."""
    if degree == 1:
        return g.widen(g.clamp(parts[0], parts[0].encoding.zero_point, parts[0].encoding.limits[1]))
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


def _filtered(g: Context, terms: View, total: WideSum, gains: Tensor) -> tuple[View, Tensor]:
    """The sums, and each channel's unit. No input can make them overflow, since each is at most a weighted mean."""
    value = terms.value
    halves = {1: value}
    if value.dtype is torch.int32:  # a convolution reads 16 bits, so it runs on each half
        value = g.relabel(value, INT32)
        upper = _shifted(g, value, 16)
        lower = g.elementwise("SUB", value, g.elementwise("LOGICAL_LEFT_SHIFT", upper, 16))
        halves = {2**16: g.rescale(_shifted(g, value, 16), 1, _INT16), 1: g.rescale(lower, 1, _INT16)}
    weight = total.weight.exactly(g, range(len(total.weight.shape))).data
    weight = weight.permute(0, 2, 3, 1) if total.geometry else weight[:, None, None]
    own_units = (gains * terms.encoding.step * total.weight.encoding.step).expand(len(weight))
    biases = (torch.tensor(total.offsets, dtype=torch.float64) / own_units).round()
    largest = _LARGEST if len(halves) > 1 else 2**16
    reach = weight.flatten(1).sum(1).clamp(min=127) * largest + biases
    finest = own_units * (reach / _LARGEST * 1.001).clamp(min=1)  # with room for the rounding of the factors
    base = max(finest.min(), finest.max() / 2**_MOST_OCTAVES)
    units = base * 2 ** (finest / base).log2().ceil().clamp(min=0)

    def convolved(half: Value, worth: int) -> View:
        bias = biases // worth if worth == max(halves) else biases % 2**16
        layer = Convolution(weight, bias.long(), own_units / units * worth, INT32)
        if not total.geometry:
            return pointwise(g, replace(terms, value=half), len(terms.shape) - 1, layer)
        stride, pad, dilation, groups = total.geometry
        layer = replace(layer, stride=tuple(stride), pad=(pad[0], pad[0], pad[1], pad[1]), dilation=tuple(dilation))
        return g.result(grouped(g, g.reshape(half, terms.stored_shape), layer, groups), terms)

    first, *others = (convolved(half, worth) for worth, half in halves.items())
    for other in others:
        first = replace(first, value=g.elementwise("ADD", first.value, other.value))
    return first, units


def _index(g: Context, sums: View, octaves: Tensor) -> Value:
    """0 gives the lowest index. A channel whose unit is `octaves` above the table's is moved up by as many."""
    op = functools.partial(g.elementwise, encoding=INT32)
    x = sums.value
    if octaves.any() and x.shape[-1] != len(octaves):
        x = g.reshape(x, (1, 1, -1, len(octaves)))
    zeros = op("CLZ", x)
    mantissa = _shifted(g, op("LOGICAL_LEFT_SHIFT", x, op("SUB", zeros, 1)), 30 - _MANTISSA_BITS)
    if octaves.any():
        # Only 0 has 32 leading zeros. Doubled, they keep it below the table in every channel.
        zeros = op("LOGICAL_LEFT_SHIFT", zeros, _shifted(g, zeros, 6))
        zeros = op("SUB", zeros, g.constant(octaves.int().reshape(*[1] * (len(x.shape) - 1), -1)))
    return g.rescale(op("SUB", mantissa, op("MUL", zeros, _OCTAVE)), 1, _INT16)


def _table(
    g: Context, index: Value, unit: float, exact: Callable[[Tensor], Tensor], doubt: Callable[[Tensor], Tensor]
) -> Value:
    out = g.out if g.out.dtype is torch.int16 else Encoding(torch.int16, g.out.step / 128)
    above_one = torch.arange(-32768, 32769, dtype=torch.float64) - _INDEX_OF_ONE
    values = (unit * 2 ** (above_one // _OCTAVE) * (1 + above_one % _OCTAVE / _OCTAVE)).where(above_one >= 0, 0)
    wanted = out.encode(exact(values)).int()
    knots = limit_slopes(fitted_knots(wanted))
    actual = (interpolated(knots) + 64) // 128
    is_reachable = (above_one >= 0) | (above_one == above_one[0])
    bounds = (out.encode(exact((values + sign * doubt(values)).clamp(min=0))).int() for sign in (-1, 1))
    error = max((bound[:-1] - actual)[is_reachable[:-1]].abs().max().item() for bound in bounds)
    g.slack[g.node] = error * out.step / g.out.step
    return g.requantize(g.table(index, knots, out), g.out)
