"""Fixed-point scaling and the other integer arithmetic that the NPUs share."""

from enum import Enum, auto
from functools import lru_cache

import numpy as np

from armc.backends.ethos_u.emulator.errors import DataError

INT64_MAX = (1 << 63) - 1


class Rounding(Enum):
    NATURAL = auto()  # ties upward
    DOUBLE = auto()  # TOSA's DOUBLE_ROUND: also half of bit 31, with the value's sign, if the shift is longer
    DOUBLE_UPWARD = auto()
    AWAY_FROM_ZERO = auto()  # for ties
    TOWARD_ZERO = auto()
    FLOOR = auto()


def _nudges(shift: np.ndarray, rounding: Rounding, early: int) -> tuple[np.ndarray, np.ndarray]:
    """What is added before the shift to a product that is not negative, and to one that is."""
    dropped = ~(-1 << shift)
    half = dropped - (dropped >> 1)
    match rounding:
        case Rounding.NATURAL:
            return half, half
        case Rounding.DOUBLE | Rounding.DOUBLE_UPWARD:
            first = np.where(shift > 31 - early, (1 << 30) >> early, 0)
            return half + first, half - first if rounding is Rounding.DOUBLE else half + first
        case Rounding.AWAY_FROM_ZERO:
            return half, dropped >> 1
        case Rounding.TOWARD_ZERO:
            return np.zeros_like(shift), dropped
        case Rounding.FLOOR:
            return np.zeros_like(shift), np.zeros_like(shift)


class Scale:
    """(value + bias) * multiplier / 2**shift, rounded. Each may be an array that broadcasts to the values.

    Double rounding rounds first at bit 31 - early, as if value and shift had both been raised by `early` bits.
    """

    def __init__(
        self,
        multiplier: int | np.ndarray,
        shift: int | np.ndarray,
        rounding: Rounding,
        early: int = 0,
        bias: int | np.ndarray = 0,
    ) -> None:
        self.multiplier, self.shift, self.bias = (np.asarray(x, np.int64) for x in (multiplier, shift, bias))
        self.nudge, negative_nudge = _nudges(self.shift, rounding, early)
        self.when_negative = negative_nudge - self.nudge
        self.signed = bool(self.when_negative.any())
        self.biased = bool(self.bias.any())
        within_a_step = np.maximum(self.nudge, negative_nudge) < self.multiplier
        self.is_unit = not self.biased and bool(((self.multiplier == 1 << self.shift) & within_a_step).all())
        self.multiplies = bool((self.multiplier != 1).any())
        self.largest = max(int(self.multiplier.max()), 1)
        headroom = INT64_MAX - int(max(self.nudge.max(), negative_nudge.max()))
        self.safe_peak = headroom // self.largest - int(np.abs(self.bias).max())
        self.offset = self.nudge if self.safe_peak < 0 else self.bias * self.multiplier + self.nudge

    def peak_after(self, peak: int) -> int:
        return (peak * self.largest >> int(self.shift.min())) + 1

    def __call__(self, values: np.ndarray, peak: int) -> np.ndarray:
        """May work in place on the int64 `values`, whose magnitudes are at most `peak`."""
        if self.is_unit:
            return values
        if peak > self.safe_peak and max(int(values.max()), -int(values.min())) > self.safe_peak:
            return self._beyond_64_bits(values)
        if self.signed:
            if self.biased:
                values += self.bias
            correction = values >> 63
            correction &= self.when_negative
            correction += self.nudge
        if self.multiplies:
            values *= self.multiplier
        values += correction if self.signed else self.offset
        values >>= self.shift
        return values

    def _beyond_64_bits(self, values: np.ndarray) -> np.ndarray:
        products = (values.astype(object) + self.bias.astype(object)) * self.multiplier.astype(object)
        nudges = np.where(products < 0, self.nudge + self.when_negative, self.nudge).astype(object)
        return (products + nudges >> self.shift.astype(object)).clip(-(1 << 62), 1 << 62).astype(np.int64)


uniform_scale = lru_cache(maxsize=4096)(Scale)


def shift_right(values: np.ndarray, counts: np.ndarray, rounding: Rounding, early: int = 0) -> np.ndarray:
    """For values of at most 32 bits."""
    nudge, negative_nudge = _nudges(counts, rounding, early)
    return values + np.where(values < 0, negative_nudge, nudge) >> counts


def wrapped(values: np.ndarray, bits: int) -> np.ndarray:
    """The low bits of int64 values, as two's complement."""
    return values << 64 - bits >> 64 - bits


def leading_zeros(values: np.ndarray) -> np.ndarray:
    return 32 - np.frexp(values & 0xFFFFFFFF)[1].astype(np.int64)


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Rounds toward zero."""
    if not b.all():
        raise DataError("the data leads to a division by zero")
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))
