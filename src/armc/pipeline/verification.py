"""Holds a build against the float model, and against the TOSA reference model."""

import math
import pickle
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from armc.artifacts.build import Build
from armc.artifacts.manifest import TensorSpec
from armc.artifacts.tensors import model_shape
from armc.backends.ethos_u.targets import resolve_target
from armc.errors import ArmcError, InputError
from armc.frontend.data import Sample
from armc.frontend.labels import load_labels
from armc.frontend.models import Model
from armc.graph.driver import run_passes
from armc.graph.network import network_of
from armc.graph.symbol import dtype_of, inputs_of, is_float, outputs_of, shape_of
from armc.measure.calibration import closed_loop
from armc.measure.score import OutputScore, Scorer
from armc.pipeline import checks
from armc.pipeline.profile import load_profile
from armc.pipeline.runner import Runner, Step, on_executor
from armc.pipeline.state import with_callers_state
from armc.registry import Tally
from armc.report.verification import LayerShare, Verification
from armc.tosa.flatbuffer import deserialize

REFERENCE_SAMPLES = 8  # the reference model takes seconds for one ImageNet picture


def verify_build(
    build: Build, model: Model, samples: Sequence[Sample], labels: Any, reference: bool, progress: Callable[[str], None]
) -> Verification:
    manifest, network = build.manifest, network_of(model.program, model.input_names)
    given, results = inputs_of(network.graph), outputs_of(network.graph)
    count = len(results) - len(network.state)
    _require_match("takes", manifest.inputs, given[: len(model.input_names)])
    _require_match("gives", manifest.outputs, results[:count])
    _require_match("keeps", manifest.state, results[count:])
    states = [state for state in with_callers_state(network, samples, ())[0].states if state.initial is not None]
    # The passes bring out the parts of each output.
    profile = load_profile(resolve_target(manifest.target).default_profile)
    run_passes(network.graph, [*profile.passes("aten"), *profile.passes("fuse")], Tally())
    scorers = [Scorer(spec.name, y) for spec, y in zip(manifest.outputs, outputs_of(network.graph), strict=False)]
    classifiers = [index for index, y in enumerate(results[:count]) if is_classifier(y)]
    truths = None if labels is None else labels_for(labels, len(samples), [results[index] for index in classifiers])

    checked = min(len(samples), REFERENCE_SAMPLES) if reference else 0
    if checked:
        list(Runner(build, _beside_reference).many(_arrays(samples[index]) for index in range(checked)))
    initial = list(network.state.values())
    in_float = closed_loop(network.reference, ([*x, *initial] for x in samples), [(s.input, s.output) for s in states])
    built = _answers(Runner(build), samples, [(s.input, s.output) for s in states if s.held_by == "caller"])
    hits = Counter[tuple[int, str]]()
    one_below = 0.0  # float answers that are one less than their label
    for number, (expected, actual) in enumerate(zip(in_float, built, strict=True)):
        progress(f"Running sample {number + 1} of {len(samples)}")
        for scorer, floats, ours in zip(scorers, expected, actual, strict=False):
            scorer.add(floats, torch.tensor(ours))
        for index in classifiers:
            floats, ours = (y.squeeze().argmax(-1) for y in (expected[index].numpy(), actual[index]))
            hits[index, "agreement"] += np.mean(floats == ours)
            if truths is not None and index == classifiers[0]:
                truth = truths[number]
                hits.update({(index, "top1"): np.mean(ours == truth), (index, "float_top1"): np.mean(floats == truth)})
                one_below += np.mean(floats == truth - 1)
    if (
        truths is not None
        and truths.min() > 0
        and one_below > 2 * hits[classifiers[0], "float_top1"] + len(samples) / 5
    ):
        raise InputError("the labels count from 1, judging by the float model's answers; let them count from 0")
    outputs = [scorer.score() for scorer in scorers]
    for (index, figure), total in hits.items():
        setattr(outputs[index], figure, round(100 * float(total) / len(samples), 2))
    layers = [LayerShare(**layer.model_dump()) for layer in manifest.layers if layer.noise_share]
    layers.sort(key=lambda layer: -layer.noise_share)
    return Verification(samples=len(samples), outputs=outputs, layers=layers, reference_samples=checked, missed=[])


def _arrays(sample: Sample) -> list[np.ndarray]:
    return [x.numpy() for x in sample]


def _answers(runner: Runner, samples: Sequence[Sample], pairs: list[tuple[int, int]]) -> Iterator[Sequence[np.ndarray]]:
    if pairs:
        return closed_loop(lambda inputs: runner(*inputs), map(_arrays, samples), pairs)
    return runner.many(map(_arrays, samples))


def missed_thresholds(found: Verification, min_sqnr: float | None, max_top1_drop: float | None) -> list[str]:
    """Without labels, every answer that differs from the float model's counts as lost."""
    missed, has_labels = [], any(output.top1 is not None for output in found.outputs)
    if max_top1_drop is not None and all(output.agreement is None for output in found.outputs):
        raise InputError("--max-top1-drop needs an output with one score per class, and this model has none")
    for output in found.outputs:
        if min_sqnr is not None:
            missed += _missed_sqnr(output, min_sqnr)
        before, after = (output.float_top1, output.top1) if has_labels else (100, output.agreement)
        if (
            max_top1_drop is not None
            and before is not None
            and after is not None
            and round(before - after, 2) > max_top1_drop
        ):
            missed.append(
                f"{output.name} loses {before - after:.1f} points of top-1, and {max_top1_drop:g} are allowed"
            )
    return missed


def _missed_sqnr(output: OutputScore, needed: float) -> list[str]:
    if output.worst_sqnr is not None and output.worst_sqnr < needed:
        return [f"{output.name} reaches {output.worst_sqnr:.1f} dB against float, and {needed:g} dB are needed"]
    if any(part.is_lost and part.matches is not None for part in output.parts):
        return [f"{output.name} misses most of float's answers, or most of one kind"]
    if output.worst_sqnr is None and output.worst_matches is None and output.max_error:
        return [f"the float model's {output.name} never varies, so its SQNR is unknown; give more varied samples"]
    return []


def _require_match(verb: str, specs: Sequence[TensorSpec], nodes: Sequence[Node]) -> None:
    built = ", ".join(f"{spec.model_dtype}{list(model_shape(spec))}" for spec in specs) or "nothing"
    own = ", ".join(f"{str(dtype_of(x)).removeprefix('torch.')}{list(shape_of(x))}" for x in nodes) or "nothing"
    if built != own:
        raise InputError(f"the build {verb} {built}, but the model {verb} {own}; give the model that was compiled")


def is_classifier(node: Node) -> bool:
    """[classes] or [batch, classes], apart from axes of length 1."""
    return is_float(node) and sum(size > 1 for size in shape_of(node)[1:] or shape_of(node)) == 1


def labels_for(source: Any, count: int, classifiers: Sequence[Node]) -> np.ndarray:
    """A row for each sample."""
    if not classifiers:
        raise InputError("--labels needs an output with one score per class, and this model has none")
    *batch, classes = (size for size in shape_of(classifiers[0]) if size > 1)
    labels = load_labels(source, count * math.prod(batch))
    if labels.max() >= classes:
        raise InputError(f"the labels go up to {labels.max()}, but the model's classes are 0 to {classes - 1}")
    return labels.reshape(count, -1)


def _beside_reference(tosa: bytes) -> Step:
    """The reference model runs in a child, because it prints from C++ and can kill its process."""
    ours, graph = on_executor(tosa), deserialize(tosa)

    def run(stored: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays = [
            torch.tensor(q).reshape(x.shape).to(x.dtype).numpy() for q, x in zip(stored, graph.inputs, strict=True)
        ]
        command = [sys.executable, "-P", str(Path(__file__).with_name("reference_worker.py"))]
        child = subprocess.run(command, input=pickle.dumps((tosa, arrays)), capture_output=True)
        if child.returncode:
            cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ArmcError(f"the TOSA reference model failed on this build: {cause or f'status {child.returncode}'}")
        results = ours(stored)
        for index, (y, theirs) in enumerate(zip(results, pickle.loads(child.stdout), strict=True)):
            theirs = theirs.reshape(y.shape)
            if y.dtype.kind == "f":  # TOSA leaves the order of float sums open
                checks.check_close([torch.tensor(theirs)], [torch.tensor(y)], "armc's executor", least=40)
            elif not np.array_equal(y, theirs):
                raise ArmcError(f"the TOSA reference model differs in {(y != theirs).sum()} values of output {index}")
        return results

    return run
