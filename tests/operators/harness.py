"""Holds a case to three things: it computes what PyTorch does, Vela takes it, and the reference model agrees."""

import contextlib
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import armc
from armc.artifacts.tensors import decode, encode
from armc.backends.ethos_u.vela import Vela
from armc.errors import UnsupportedError
from armc.pipeline import stages
from armc.pipeline.runner import Runner
from armc.tosa.executor import Executor
from armc.tosa.flatbuffer import deserialize

from .reference import ReferenceModel


class Variant(NamedTuple):
    target: str
    profile: str | None
    least_sqnr: float


VARIANTS = {
    "fp": Variant("tosa-fp", None, 80),
    "int": Variant("tosa-int", None, 26),
    "int16": Variant("tosa-int", "int16", 34),  # its weights have 8 bits
    "u55": Variant("ethos-u55", None, 26),
    "u85": Variant("ethos-u85", None, 26),
    "fp16": Variant("tosa-fp", "fp16", 45),
    "u55-int16": Variant("ethos-u55", "int16", 26),  # its matrix products have 8 bits
    "u85-int16": Variant("ethos-u85", "int16", 34),
}
USUAL = ("fp", "int", "int16", "u55", "u85")


class Harness(contextlib.ExitStack):
    """Keeps Vela and the reference model running from one case to the next."""

    def __init__(self):
        super().__init__()
        self.reference, self.velas = ReferenceModel(), {}
        self.callback(self.reference.close)

    def _vela(self, target):
        if target.name not in self.velas:
            self.velas[target.name] = self.enter_context(Vela(target, workers=1))
        return contextlib.nullcontext(self.velas[target.name])

    def compile(self, case, variant, **options):
        target, profile, _ = VARIANTS[variant]
        calibration = [tuple(tree_leaves(sample)) for sample in case.samples] if case.inputs else None
        with mock.patch.object(stages, "Vela", self._vela):
            return armc.compile(case.program, target=target, calibration=calibration, **{"profile": profile} | options)

    def verify(self, case, variant, **options):
        if phrase := case.refused.get(variant.partition("-")[0]):
            with pytest.raises(UnsupportedError, match=phrase):
                self.compile(case, variant, **options)
            return None
        build = self.compile(case, variant, **options)
        assert len(build.tosa) == 1 and not build.manifest.cpu_ops
        assert (build.pte is not None) == variant.startswith("u")
        samples = [_as_stored(sample, build) for sample in case.samples]
        self.compare_with_reference(build, samples[-1])
        runner = Runner(build)
        calls = [runner(*(x.numpy() for x in tree_leaves(sample))) for sample in samples]
        least = VARIANTS[variant].least_sqnr - case.slack * (variant != "fp")
        for index, (expected, *results) in enumerate(zip(case.eager(samples), *calls, strict=True)):
            actual = torch.from_numpy(np.stack(results))
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"output {index}"
            if expected.is_floating_point() or (case.slack and variant != "fp"):
                assert (reached := sqnr(expected, actual)) >= least, f"output {index} has {reached:.1f} dB"
            else:
                assert torch.equal(actual, expected), f"output {index} differs in {(actual != expected).sum()} places"
        return build

    def compare_with_reference(self, build, sample):
        given = dict(zip((spec.name for spec in build.manifest.inputs), tree_leaves(sample), strict=True))
        tensors, graph = Runner(build).state | {name: x.numpy() for name, x in given.items()}, deserialize(build.tosa[0])
        inputs = [
            torch.from_numpy(encode(tensors[spec.name], spec)).to(value.dtype)
            for spec, value in zip(build.manifest.partitions[0].inputs, graph.inputs, strict=True)
        ]
        theirs = self.reference.run(build.tosa[0], [x.numpy() for x in inputs])
        for ours, array in zip(Executor(graph)(*inputs), theirs, strict=True):
            expected = torch.from_numpy(np.array(array)).reshape(ours.shape)
            if ours.is_floating_point():
                least = 80 if ours.dtype is torch.float32 else 45
                assert sqnr(expected, ours) >= least, "the executor differs from the reference model"
            else:
                assert torch.equal(ours.long(), expected.long()), "the executor differs from the reference model"


def _as_stored(sample, build):
    """The sample as the artifact sees it, so that rounding an input cannot flip a comparison."""
    leaves, structure = tree_flatten(sample)
    stored = {spec.name: spec for spec in build.manifest.partitions[0].inputs}
    specs = [stored.get(spec.name) for spec in build.manifest.inputs]
    rounded = [
        torch.from_numpy(decode(encode(x.numpy(), spec), spec)) if spec else x
        for x, spec in zip(leaves, specs, strict=True)
    ]
    return tree_unflatten(rounded, structure)


def sqnr(expected, actual):
    """Over the elements that are finite in PyTorch."""
    usable = expected.isfinite()
    expected, actual = expected[usable].double(), actual[usable].double()
    return (10 * ((expected.square().sum() + 1e-20) / ((expected - actual).square().sum() + 1e-30)).log10()).item()
