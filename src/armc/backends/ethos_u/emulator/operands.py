"""How registers describe a feature map, and what an operation sees of one."""

from collections.abc import Callable
from functools import cache, lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from armc.backends.ethos_u.emulator.commands import Registers, field, signed
from armc.backends.ethos_u.emulator.errors import require
from armc.backends.ethos_u.emulator.memory import BRICK, Area, Block, FeatureMap, Machine, Shape, block

NHWC, BRICKS = range(2)
ALL = slice(None)
_SUFFIXES = "REGION PRECISION STRIDE_Y STRIDE_X STRIDE_C WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1 BASE0 BASE1 BASE2 BASE3"
_DESCRIPTIONS = {
    name: itemgetter(*(f"{name}_{suffix}" for suffix in _SUFFIXES.split())) for name in ("IFM", "IFM2", "OFM")
}


@cache
def element_type(name: str, precision: int) -> np.dtype:
    size = 1 << field(precision, 1 if name == "OFM" else 2, 2)
    require(precision & 1 or size < 8, f"the {name} has an unknown type")
    return np.dtype(f"<{'i' if precision & 1 else 'u'}{size}")


@cache
def limits(dtype: np.dtype) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def feature_map(registers: Registers, name: str, shape: Shape, address_bits: int) -> FeatureMap:
    return _feature_map(name, shape, address_bits, _DESCRIPTIONS[name](registers))


@lru_cache(maxsize=1024)
def _feature_map(name: str, shape: Shape, address_bits: int, description: tuple[int, ...]) -> FeatureMap:
    """There are up to four tiles, which is how a rolling buffer wraps. A tile may end in a partial brick."""
    region, precision, *strides, width0, height0, height1 = description[:8]
    down, across, deeper = (signed(stride, address_bits) for stride in strides)
    (height, width, depth), dtype, layout = shape, element_type(name, precision), field(precision, 6, 2)
    size = dtype.itemsize
    require(layout in (NHWC, BRICKS), f"the {name} has an unknown layout")
    x, left_y, right_y = min(width, width0 + 1), min(height, height0 + 1), min(height, height1 + 1)
    tiles = (0, left_y, 0, x), (0, right_y, x, width), (left_y, height, 0, x), (right_y, height, x, width)
    run = BRICK if layout == BRICKS else depth
    runs, rest = divmod(depth, run)
    pieces: list[tuple[Area, Block]] = []
    for (top, bottom, left, right), base in zip(tiles, description[8:], strict=True):
        if top == bottom or left == right:
            continue
        start, pixels = field(base, 0, address_bits), (bottom - top, right - left)
        if layout == BRICKS:
            require((start | down | deeper) % 16 == 0, f"the {name}'s bricks are not aligned to 16")
            require(pixels[1] == 1 or across == BRICK * size, f"the {name}'s bricks do not follow one another")
        else:
            require((start | down | across) % size == 0, f"the {name} is not aligned to its elements")
        area, steps = (ALL, slice(top, bottom), slice(left, right)), (down, across, deeper)
        if runs:
            pieces.append(((*area, slice(depth - rest)), block(region, start, run * size, (*pixels, runs), steps)))
        if rest:
            partial = block(region, start + runs * deeper, rest * size, (*pixels, 1), steps)
            pieces.append(((*area, slice(depth - rest, depth)), partial))
    return FeatureMap(dtype, shape, tuple(pieces))


class Values(NamedTuple):
    """A result that is yet to be computed. Its array is int64, and belongs to the caller."""

    compute: Callable[[Machine], np.ndarray]
    peak: int  # a bound on the magnitudes

    def then(self, function: Callable[[np.ndarray], np.ndarray], peak: int) -> Values:
        compute = self.compute
        return Values(lambda machine: function(compute(machine)), peak)

    def combined(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray], other: Values, peak: int) -> Values:
        first, second = self.compute, other.compute
        return Values(lambda machine: function(first(machine), second(machine)), peak)


class Operand(NamedTuple):
    """An input, as it is stored."""

    load: Callable[[Machine], np.ndarray]
    dtype: np.dtype
    zero_point: int

    @property
    def range(self) -> tuple[int, int]:
        low, high = limits(self.dtype)
        return low - self.zero_point, high - self.zero_point

    @property
    def peak(self) -> int:
        return max(map(abs, self.range))

    def values(self) -> Values:
        load, zero_point = self.load, self.zero_point
        if zero_point:
            return Values(lambda machine: np.subtract(load(machine), zero_point, dtype=np.int64), self.peak)
        return Values(lambda machine: load(machine).astype(np.int64), self.peak)


def scalar(word: int, dtype: np.dtype, zero_point: int) -> Operand:
    value = np.full((1, 1, 1, 1), word).astype(dtype)
    return Operand(lambda _: value, dtype, zero_point)
