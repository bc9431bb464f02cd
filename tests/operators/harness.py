"""Holds a case to three things: it computes what PyTorch does, the reference model agrees, and so does the stream."""

import contextlib
import math
from pathlib import Path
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
from armc.pipeline.runner import Runner, on_executor

from .reference import ReferenceModel

EIGHT_BITS = Path(__file__).with_name("int8.yaml")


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
        key = target.name, target.memory_mode
        if key not in self.velas:
            self.velas[key] = self.enter_context(Vela(target, workers=1))
        return contextlib.nullcontext(self.velas[key])

    def compile(self, case, variant, **options):
        target, profile, _ = VARIANTS[variant]
        calibration = [tuple(tree_leaves(sample)) for sample in case.samples] if case.inputs else None
        with mock.patch.object(stages, "Vela", self._vela):
            return armc.compile(
                case.program, calibration=calibration, **{"target": target, "profile": profile} | options
            )

    def verify(self, case, variant, **options):
        if phrase := case.refused.get(variant.partition("-")[0]):
            with pytest.raises(UnsupportedError, match=phrase):
                self.compile(case, variant, **options)
            return None
        build = self.compile(case, variant, **options)
        assert len(build.tosa) == 1 and not build.manifest.cpu_ops
        assert not [note for note in build.manifest.notes if "was discarded" in note and "cascad" not in note]
        assert (build.pte is not None) == variant.startswith("u")
        runner, rounded = Runner(build, self._cross_checked), [_as_stored(sample, build) for sample in case.samples]
        calls = [runner(*(x.numpy() for x in tree_leaves(sample))) for sample in case.samples]
        least = VARIANTS[variant].least_sqnr - case.slack * (variant != "fp")
        for index, (*answers, results) in enumerate(
            zip(case.eager(case.samples), case.eager(rounded), zip(*calls, strict=True), strict=True)
        ):
            actual = torch.from_numpy(np.stack(results))
            assert (actual.shape, actual.dtype) == (answers[0].shape, answers[0].dtype), f"output {index}"
            is_exact = not actual.is_floating_point() and (variant == "fp" or not case.slack)
            reached = max(sqnr(answer, actual) for answer in answers)
            assert reached >= (math.inf if is_exact else least), f"output {index} has {reached:.1f} dB"
        return build

    def _cross_checked(self, tosa):
        """The executor, with its first result held against the reference model's."""
        executor, checked = on_executor(tosa), []

        def run(inputs):
            results = executor(inputs)
            if not checked:
                checked.append(True)
                for ours, theirs in zip(results, self.reference.run(tosa, list(inputs)), strict=True):
                    reached = sqnr(torch.tensor(theirs).reshape(ours.shape), torch.tensor(ours))
                    least = {"float32": 80, "float16": 45}.get(ours.dtype.name, math.inf)
                    assert reached >= least, f"the executor is at {reached:.1f} dB of the reference model"
            return results

        return run


def _as_stored(sample, build):
    """The sample as the artifact sees it. Rounding an input can flip a comparison, so either answer is right."""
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
    noise = (expected - actual).square().sum().nan_to_num(math.inf)
    return (10 * ((expected.square().sum() + 1e-6) / noise).log10()).item()
