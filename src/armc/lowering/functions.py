"""Functions of one tensor: TOSA's own operators for floats, tables for integers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.errors import CannotLowerError
from armc.graph.formulas import formula_of, lookup
from armc.graph.primitives import FUNCTIONS
from armc.graph.symbol import is_float
from armc.lowering.context import Context, lowers
from armc.lowering.elementwise import wrapped
from armc.lowering.view import View
from armc.tosa.executor import interpolated
from armc.tosa.ir import Encoding, Value

_ZOOM = 32


@lowers(lookup, *FUNCTIONS)
def function(g: Context, x: View, *_: object) -> View:
    name = str(g.node.target).split(".")[1].upper() if g.node.target in FUNCTIONS else ""
    if not is_float(g.node):
        return g.result(wrapped(g, g.elementwise(name, g.widen(x.value))) if name == "ABS" else x.value, x)
    if g.out.scale is None:
        if g.node.target is lookup:
            raise CannotLowerError("tables are for integer targets; disable the pass fuse-tables")
        return g.result(g.elementwise(name, x.value), x)
    formula = formula_of(g.node)
    assert formula is not None
    if x.value.dtype is g.out.dtype is torch.int8:
        entries = g.out.encode(lookup(x.encoding.decode(torch.arange(-128, 128)), formula))
        return g.result(g.table(x.value, entries, g.out), x)
    return g.result(g.requantize(_interpolate(g, x.value, lambda real: lookup(real, formula)), g.out), x)


def _interpolate(g: Context, x: Value, exact: Callable[[Tensor], Tensor]) -> Value:
    """The 16-bit table joins 513 knots with straight lines."""
    out = g.out if g.out.dtype is torch.int16 else Encoding(torch.int16, g.out.step / 128)
    wide = g.as_int16(x)
    wanted = out.encode(exact(wide.encoding.decode(torch.arange(-32768, 32769)))).int()
    knots = limit_slopes(wanted[::128] if x.dtype is torch.int8 else fitted_knots(wanted))
    result = g.table(wide, knots, out)
    if x.dtype is torch.int8:  # every input is a knot
        g.slack[g.node] = (wanted[::128] - knots).abs().max().item() * out.step / g.out.step
        return result
    error = wanted[:-1] - (interpolated(knots) + 64) // 128
    # Near zero, 1 / x, rsqrt and log bend too fast. A second table, on a magnified input, holds what the first misses.
    near = slice(32768 - 32768 // _ZOOM, 32768 + 32768 // _ZOOM + 1)
    low, high = g.node.all_input_nodes[0].meta.get("range", (-torch.inf, torch.inf))
    reachable = wide.encoding.decode(torch.arange(-32768, 32768)[near])
    misses = error[near][(reachable >= low * (0.5 if low > 0 else 1)) & (reachable <= high)]
    if len(misses) and misses.abs().max() > 64 and _is_pole(exact, wide.encoding.step):
        corrections = limit_slopes(error[near][:: 128 // _ZOOM].clamp(-32767, 32767))
        corrections[[0, -1]] = 0
        magnified = g.rescale(wide, _ZOOM, Encoding(torch.int16, wide.encoding.step / _ZOOM))
        parts = (g.widen(part) for part in (result, g.table(magnified, corrections, out)))
        result = g.requantize(g.elementwise("ADD", *parts), out)
        error = error * 2  # between its knots the correction can have the wrong sign
    g.slack[g.node] = error.abs().max().item() * out.step / g.out.step
    return result


def fitted_knots(wanted: Tensor) -> Tensor:
    """Chords err to one side of a curve, which pooling adds up. So each knot moves by its two chords' mean error."""
    knots = wanted[::128]
    errors = (wanted[:-1] - interpolated(knots) / 128).reshape(-1, 128).mean(1)
    before, after = errors[:-1], errors[1:]
    # Beside a jump or a pole the two disagree, and the knot stays close to exact.
    shift = before.where(before.abs() < after.abs(), after) * (before * after > 0)
    return (knots + F.pad(shift, (1, 1)).round().int()).clamp(-32768, 32767)


def _is_pole(exact: Callable[[Tensor], Tensor], step: float) -> bool:
    """Whether the slope just above zero is far steeper than a few knots further on."""
    near, far = exact(torch.tensor([[16.0, 32.0], [1024.0, 1040.0]]) * step).diff().abs()
    return bool(near > 4 * far > 0)


def limit_slopes(knots: Tensor) -> Tensor:
    """TOSA needs the difference between neighbouring knots to fit 16 bits. Knots at and below a jump give way."""
    values = knots.tolist()
    for index in reversed(range(len(values) - 1)):
        values[index] = min(max(values[index], values[index + 1] - 32767), values[index + 1] + 32767)
    return torch.tensor(values, dtype=torch.int16)
