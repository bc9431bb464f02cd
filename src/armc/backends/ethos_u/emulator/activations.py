"""The last stage of an operation: zero point, clipping and lookup tables."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from armc.backends.ethos_u.emulator.memory import Block, Machine

INT16 = np.iinfo(np.int16)
CURVE_LIMITS = {"sigmoid": 1 << 17, "tanh": 1 << 16}  # their inputs are in steps of 1 / (3 * 4096)

Lookup = Callable[[Machine, np.ndarray], np.ndarray]


class Activation(NamedTuple):
    zero_point: int
    limits: tuple[int, int] | None  # after the zero point
    lookup: Lookup | None = None

    def __call__(self, machine: Machine, values: np.ndarray) -> np.ndarray:
        """May work in place."""
        if self.zero_point:
            values += self.zero_point
        if self.limits:
            values.clip(*self.limits, out=values)
        return self.lookup(machine, values) if self.lookup else values


def plain_table(where: Block, entry: np.dtype, lowest: int) -> Lookup:
    """256 entries, from the lowest value of the index's type on."""
    return lambda machine, values: np.frombuffer(machine.constant(where), entry).take(values - lowest & 255)


def interpolating_table(where: Block, narrowing: bool) -> Lookup:
    """512 pairs of base and slope. The result has 7 fraction bits, unless it is narrowed to 16 bits."""
    return lambda machine, values: _interpolated(machine.constant(where), narrowing).take(values - INT16.min & 0xFFFF)


def _lines(pairs: bytes, fraction_bits: int) -> np.ndarray:
    """The value at every step between the knots."""
    bases, slopes = np.frombuffer(pairs, "<i2").astype(np.int32).reshape(-1, 2, 1).swapaxes(0, 1)
    return ((bases << fraction_bits) + slopes * np.arange(1 << fraction_bits, dtype=np.int32)).ravel()


@lru_cache(maxsize=128)
def _interpolated(pairs: bytes, narrowing: bool) -> np.ndarray:
    exact = _lines(pairs, 7)
    return (exact + 64 >> 7).clip(INT16.min, INT16.max) if narrowing else exact


def curve(name: str, where: Block | None, limits: tuple[int, int]) -> Lookup:
    """The 16-bit tanh or sigmoid, which is TFLite's. The U85 loads its knots, and the U55 has them built in."""
    reach = CURVE_LIMITS[name]

    def look_up(machine: Machine, values: np.ndarray) -> np.ndarray:
        pairs = machine.constant(where) if where else _built_in_knots()
        return _curve(name, pairs).take(values + reach, mode="clip").clip(*limits)

    return look_up


@lru_cache(maxsize=8)
def _curve(name: str, pairs: bytes) -> np.ndarray:
    """The knots are those of a sigmoid less one half, which is also half of a tanh. Ties round away from the middle."""
    centred = _lines(pairs, 9 if name == "sigmoid" else 8)
    centred[: len(centred) // 2] -= 1
    if name == "sigmoid":
        return (centred + (1 << 24) + 512 >> 10).clip(1, INT16.max)
    return (centred + 128 >> 8).clip(-INT16.max, INT16.max)


@cache
def _built_in_knots() -> bytes:
    """sigmoid(i / 24) in 16 bits, each knot raised by half of the error that interpolation makes after it."""
    start, middle, end = 65536 / (1 + np.exp(-(np.arange(255) + np.array([[0], [0.5], [1]])) / 24))
    upper = np.append(np.round(start + (middle - (start + end) / 2) / 2), [65535, 65535]) - 32768
    knots = np.concatenate([-upper[:0:-1], upper])
    return np.stack([knots[:-1], np.diff(knots)], axis=1).astype("<i2").tobytes()
