"""Converts between a model's own tensors and the stored ones that its manifest describes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from armc.artifacts.manifest import StateSpec, TensorSpec
from armc.errors import InputError

ALIGNMENT = 16  # of everything that the NPU is given
PIXEL_SCALE = 1 / 255
PIXEL_ZERO_POINT = -128


def align(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def byte_count(dtype: str, shape: Sequence[int]) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def initial_state(spec: StateSpec) -> np.ndarray:
    return np.array(spec.initial, spec.dtype).reshape(spec.shape)


def model_shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(spec.shape[axis] for axis in np.argsort(spec.permutation))


def encoding_of(spec: TensorSpec) -> tuple[np.ndarray, np.ndarray]:
    """The scales and zero points of a quantized tensor, in float64 and of one shape."""
    scale, zero_point = np.broadcast_arrays(np.array(spec.scale, float), np.array(spec.zero_point or 0, float))
    return scale, zero_point


def encode(x: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Quantized values saturate. Integers that are stored as they are must fit."""
    x = np.asarray(x)
    if x.shape != model_shape(spec):
        raise InputError(f"{spec.name} has the shape {list(x.shape)}, but the model takes {list(model_shape(spec))}")
    dtype = np.dtype(spec.dtype)
    if spec.scale is not None:
        if np.isnan(x).any():
            raise InputError(f"{spec.name} holds NaN, which {dtype} cannot store")
        x = np.clip(_steps(x, spec), np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(invalid="ignore", over="ignore"):
        stored = np.asarray(x).astype(dtype)
    if dtype.kind != "f" and (misfits := np.asarray(x)[stored != x]).size:
        raise InputError(f"{spec.name} holds {misfits.flat[0]}, which does not fit the {dtype} that it is stored as")
    return stored.transpose(spec.permutation).copy()


@np.errstate(over="ignore")
def _steps(x: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """In the precision of the C helpers. Only a picture's zero points have a fraction, which counts in the rounding."""
    scale, zero_point = encoding_of(spec)
    if not spec.per_feature:
        return np.rint(x.astype(np.float32) / scale.astype(np.float32)).astype(np.float64) + zero_point
    whole = np.floor(zero_point)
    return np.rint(x.astype(np.float64) / scale + (zero_point - whole)) + whole


def through_port[Spec: TensorSpec](spec: Spec, gain: ArrayLike, offset: ArrayLike) -> Spec:
    """Given the spec of `(x - offset) / gain`, the spec of `x`. Both broadcast against the model's own tensor."""
    scale, zero_point = encoding_of(spec)
    scale = scale * np.asarray(gain)
    scale, zero_point = np.broadcast_arrays(scale, zero_point - np.asarray(offset) / scale)
    # Gains and offsets come in float32, so this much of a fraction is their rounding.
    is_whole = np.allclose(zero_point, zero_point.round(), rtol=2**-21, atol=1e-4)
    if is_whole:
        zero_point = zero_point.round().astype(np.int64)
    limits = np.iinfo(spec.dtype)
    if is_whole and np.ptp(scale) == np.ptp(zero_point) == 0 and limits.min <= zero_point.flat[0] <= limits.max:
        return spec.model_copy(update={"scale": float(scale.flat[0]), "zero_point": int(zero_point.flat[0])})
    scale, zero_point = np.atleast_1d(scale, zero_point)
    return spec.model_copy(update={"scale": scale.tolist(), "zero_point": zero_point.tolist()})


def describe_values(values: float | Sequence[object] | None, style: str) -> str:
    """A scale or zero point in a few characters: its range, if each feature has its own."""
    if values is None:
        return "-"
    low, high = (format(value, style) for value in (np.min(values), np.max(values)))  # type: ignore[arg-type]
    return low if low == high else f"{low} to {high}"


def decode(stored: np.ndarray, spec: TensorSpec) -> np.ndarray:
    x = np.asarray(stored).reshape(spec.shape).transpose([int(axis) for axis in np.argsort(spec.permutation)])
    dtype = np.dtype("float32" if spec.model_dtype == "bfloat16" else spec.model_dtype)  # NumPy has no bfloat16
    if spec.scale is not None:
        x = (x.astype(np.float64) - (spec.zero_point or 0)) * spec.scale
    if dtype.kind != "f" and x.dtype.kind == "f":
        x = np.rint(x)
    return np.array(x, dtype, order="C")
