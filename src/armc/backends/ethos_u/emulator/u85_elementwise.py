"""The operations of the Ethos-U85 that bypass its accumulators: elementwise arithmetic, and resizing."""

from collections.abc import Callable

import numpy as np

from armc.backends.ethos_u.emulator.commands import field, signed
from armc.backends.ethos_u.emulator.decoder import Action
from armc.backends.ethos_u.emulator.errors import require
from armc.backends.ethos_u.emulator.operands import Values, scalar
from armc.backends.ethos_u.emulator.scaling import Scale, divide, leading_zeros, shift_right
from armc.backends.ethos_u.emulator.u85_base import ABSENT, Binary, U85Base

SCALAR = 8  # a form of broadcasting
BILINEAR, NEAREST = 0, 2


def _comparison(compare: Binary) -> Binary:
    return lambda a, b: np.where(compare(a, b), -1, 0)


MUL, LEAKY_RELU, SHIFT_RIGHT, SHIFT_LEFT, LOGICAL_SHIFT_RIGHT, DIV = 0, 5, 8, 9, 10, 11
UNARY: dict[int, Callable[[np.ndarray], np.ndarray]] = {6: np.abs, 7: leading_zeros, 36: np.invert}
BINARY: dict[int, Binary] = {
    1: np.add,
    2: np.subtract,
    3: np.minimum,
    4: np.maximum,
    16: _comparison(np.equal),
    17: _comparison(np.not_equal),
    18: _comparison(np.greater_equal),
    19: _comparison(np.greater),
    33: np.bitwise_and,
    34: np.bitwise_or,
    35: np.bitwise_xor,
    42: lambda a, b: a & ~b,
}


def _broadcast_operand(u85: U85Base, name: str) -> Values:
    flags, dtype = u85.registers[f"{name}_BROADCAST"], u85.dtype(name)
    require(flags <= SCALAR and (flags == SCALAR) == (u85.storage(name) == ABSENT), "an operand is half a scalar")
    require(dtype.itemsize == u85.dtype("IFM").itemsize < 8, "the operands differ in width, or have 64 bits")
    if flags == SCALAR:
        return scalar(u85.registers["SCALAR"], dtype, u85.zero_point(name)).values()
    return u85.operand(name, u85.broadcast_shape(flags), pointwise=True).values()


def _operand_scale(u85: U85Base, name: str) -> Scale:
    scale = u85.scale(name)
    require(u85.dtype("IFM").itemsize < 4 or scale.is_unit, "an operand of 32 bits has a scale")
    return scale


def elementwise(u85: U85Base, mode: int) -> Action:
    require(u85.has_global_scale, "an elementwise operation has no global scale")
    require(u85.registers["IFM_UPSCALE"] == 0, "an elementwise operation is upscaled")
    a, bits = _broadcast_operand(u85, "IFM"), 8 * u85.dtype("IFM").itemsize
    scale = u85.scale("OFM", multiplies=mode != MUL or bits < 32)  # a product of 32 bits is only shifted
    if mode == LEAKY_RELU:
        up, down, peak = _operand_scale(u85, "IFM"), _operand_scale(u85, "IFM2"), a.peak
        bent = a.then(lambda x: np.where(x < 0, down(x.copy(), peak), up(x, peak)), peak << 31)
        return u85.store(u85.scaled(bent, scale))
    if mode in UNARY:
        a = u85.scaled(a, _operand_scale(u85, "IFM"))
        return u85.store(u85.scaled(a.then(UNARY[mode], a.peak + 32), scale))
    b = _broadcast_operand(u85, "IFM2")
    if mode == MUL:
        return u85.store(u85.scaled(a.combined(np.multiply, b, a.peak * b.peak), scale))
    if mode == DIV:
        return u85.store(a.combined(divide, b, a.peak))
    a, b = u85.scaled(a, _operand_scale(u85, "IFM")), u85.scaled(b, _operand_scale(u85, "IFM2"))
    if mode in BINARY:
        return u85.store(u85.scaled(a.combined(BINARY[mode], b, 2 * max(a.peak, b.peak)), scale))
    rounding = u85.rounding("OFM")
    shifts: dict[int, Binary] = {
        SHIFT_RIGHT: lambda x, counts: shift_right(x, counts & 63, *rounding),
        SHIFT_LEFT: lambda x, counts: x << (counts & 31),
        LOGICAL_SHIFT_RIGHT: lambda x, counts: (x & (1 << bits) - 1) >> (counts & 31),
    }
    require(mode in shifts, "the elementwise operation is unknown")
    return u85.store(a.combined(shifts[mode], b, 1 << 62))


def resize(u85: U85Base, mode: int) -> Action:
    require(mode in (BILINEAR, NEAREST), "a resize by replication, which Vela never uses, is not modelled")
    registers, (height, width, depth) = u85.registers, u85.ofm_shape
    shape = registers["KERNEL_HEIGHT_M1"] + 1, registers["KERNEL_WIDTH_M1"] + 1, depth
    operand = u85.operand("IFM", shape, pointwise=False)
    require(operand.dtype.itemsize < 4, "a resize has an input of 32 bits")
    u85.count(height * shape[1] * depth)
    values = _resampled(u85, _resampled(u85, operand.values(), "Y", height, mode), "X", width, mode)
    return u85.store(u85.scaled(values.then(lambda x: x << 16, values.peak << 16), u85.scale("OFM")))


def _resampled(u85: U85Base, values: Values, name: str, length: int, mode: int) -> Values:
    """Positions are in 1 / unit of a pixel. Interpolation leaves its result multiplied by the unit."""
    registers, axis = u85.registers, 1 if name == "Y" else 2
    unit, word = registers[f"RESIZE_{name}_SCALE_N_M1"] + 1, registers[f"RESIZE_{name}"]
    step = field(word, 32, 4) * unit + field(word, 0, 11)
    index, fraction = np.divmod(signed(registers[f"RESIZE_{name}_OFFSET"], 12) + step * np.arange(length), unit)
    if mode == NEAREST:
        nearest = np.where(2 * fraction >= unit, index + 1, index)
        return values.then(lambda x: x.take(nearest, axis, mode="clip"), values.peak)
    weight = fraction.reshape(-1, *[1] * (3 - axis))

    def interpolate(x: np.ndarray) -> np.ndarray:
        return x.take(index, axis, mode="clip") * (unit - weight) + x.take(index + 1, axis, mode="clip") * weight

    return values.then(interpolate, values.peak * unit)
