"""Holds what armc makes of a file to that file's own runtime."""

import numpy as np
import torch

import armc
from armc.frontend.models import load_model
from armc.graph.driver import run_passes
from armc.graph.symbol import as_module
from armc.lowering.graph import lower
from armc.pipeline.profile import load_profile
from armc.registry import Tally

PROFILE = load_profile("tosa-fp")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def agrees_in_float(path, **options):
    """After the float passes, and with nothing left that TOSA lacks."""
    model = load_model(str(path), **options)
    network = model.program
    inputs = [*model.example, *(torch.from_numpy(noise(*x.shape)) for x in network.state.values())]
    run_passes(network.graph, PROFILE.passes("aten"), Tally())
    run_passes(network.graph, [*PROFILE.passes("aten"), *PROFILE.passes("fuse")], Tally())
    assert not lower(network.graph).refusals
    torch.testing.assert_close(list(as_module(network.graph)(*inputs)), network.reference(inputs), atol=1e-4, rtol=1e-4)
    return model


def steps_from_runtime(path, calls=3, target="tosa-int"):
    """Compiles a quantized file without data. Gives the build, and its first output's largest error in steps."""
    model, build = load_model(str(path)), armc.compile(path, target=target)
    assert (build.manifest.quantization.route, build.manifest.quantization.data) == ("prequantized", "none")
    samples = [tuple(x.flatten().roll(call * 7).view_as(x) for x in model.example) for call in range(calls)]
    state, expected = list(model.program.state.values()), []
    for sample in samples:
        first, *rest = model.program.reference([*sample, *state])
        expected.append(first.numpy())
        state = rest[len(rest) - len(state) :]
    assert len(np.unique(expected)) > 2, "the case saturates"
    spec = build.manifest.outputs[0]
    return build, round(float(np.abs(armc.run(build, samples)[spec.name] - expected).max() / spec.scale))
