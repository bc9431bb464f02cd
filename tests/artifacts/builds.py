"""Manifests and Vela results for the tests of the artifacts."""

import functools

import numpy as np
from graphs import convolution

from armc.artifacts.build import package
from armc.artifacts.manifest import Manifest, OutputError, Partition, StateSpec, TensorSpec
from armc.backends.ethos_u.targets import resolve_target
from armc.backends.ethos_u.vela import Vela

NHWC = [0, 2, 3, 1]


def spec(name, shape, dtype="int8", scale=None, zero_point=None, permutation=None, model_dtype=None):
    return TensorSpec(
        name=name,
        shape=shape,
        dtype=dtype,
        scale=scale,
        zero_point=zero_point,
        permutation=permutation or list(range(len(shape))),
        model_dtype=model_dtype or (dtype if scale is None else "float32"),
    )


def state(stored, initial):
    return StateSpec(**stored.model_dump(), initial=initial)


def as_float(stored):
    return spec(stored.name, [stored.shape[axis] for axis in np.argsort(stored.permutation)], stored.model_dtype)


def manifest(inputs, outputs, io="native", state=(), unused=()):
    outer = as_float if io == "float" else lambda stored: stored
    used = [stored for stored in inputs if stored.name not in unused]
    return Manifest(
        armc="0",
        target="ethos-u55-128",
        profile="u55",
        io=io,
        inputs=[outer(stored) for stored in inputs],
        outputs=[outer(stored) for stored in outputs],
        state=list(state),
        partitions=[Partition(tosa="model.tosa", vela={}, inputs=[*used, *state], outputs=[*outputs, *state])],
        passes=[],
        errors=[OutputError(name=stored.name, sqnr=40) for stored in outputs],
    )


def image(name, size=8):
    return spec(name, [1, size, size, 16], scale=0.0186, zero_point=-14, permutation=NHWC)


@functools.cache
def compiled(tosa):
    with Vela(resolve_target("ethos-u55"), workers=1) as vela:
        return vela.submit(tosa, {}).result()


def convolution_build(layers=1, size=8, io="native"):
    tosa = convolution(size=size, layers=layers)
    return package(manifest([image("x", size)], [image("y", size)], io), tosa, compiled(tosa))
