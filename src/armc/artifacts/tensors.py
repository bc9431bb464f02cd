"""Converts between a model's own tensors and the stored ones that its manifest describes."""

import numpy as np

from armc.artifacts.manifest import TensorSpec
from armc.errors import InputError


def model_shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(spec.shape[axis] for axis in np.argsort(spec.permutation))


def encode(x: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Quantized values saturate. Integers that are stored as they are must fit."""
    x = np.asarray(x)
    if x.shape != model_shape(spec):
        raise InputError(f"{spec.name} has the shape {list(x.shape)}, but the model takes {list(model_shape(spec))}")
    dtype = np.dtype(spec.dtype)
    if spec.scale is not None:
        if np.isnan(x).any():
            raise InputError(f"{spec.name} holds NaN, which {dtype} cannot store")
        with np.errstate(over="ignore"):
            steps = np.rint(x.astype(np.float32) / np.float32(spec.scale)).astype(np.float64)
        x = np.clip(steps + (spec.zero_point or 0), np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(invalid="ignore", over="ignore"):
        stored = np.asarray(x).astype(dtype)
    if dtype.kind != "f" and (misfits := np.asarray(x)[stored != x]).size:
        raise InputError(f"{spec.name} holds {misfits.flat[0]}, which does not fit the {dtype} that it is stored as")
    return stored.transpose(spec.permutation).copy()


def decode(stored: np.ndarray, spec: TensorSpec) -> np.ndarray:
    x = np.asarray(stored).reshape(spec.shape).transpose([int(axis) for axis in np.argsort(spec.permutation)])
    dtype = np.dtype("float32" if spec.model_dtype == "bfloat16" else spec.model_dtype)  # NumPy has no bfloat16
    if spec.scale is not None:
        x = (x.astype(np.float64) - (spec.zero_point or 0)) * spec.scale
    if dtype.kind != "f" and x.dtype.kind == "f":
        x = np.rint(x)
    return np.array(x, dtype, order="C")
