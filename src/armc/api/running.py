"""What can be done with a build, or with a file from another compiler."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from armc.api.arguments import Channels, File, ModelSource, Progress, image_options, importing, open_model
from armc.artifacts.build import Build
from armc.artifacts.inspect import has_manifest, open_artifact
from armc.artifacts.manifest import Manifest, TensorSpec
from armc.artifacts.tensors import model_shape
from armc.errors import InputError
from armc.frontend.images import ImageOptions

if TYPE_CHECKING:
    from armc.frontend.data import Sample
    from armc.report.verification import Verification


def load(path: File) -> Build:
    """Read a saved build from any one of its files."""
    return Build.load(path)


def run(
    build: Build | File,
    inputs: Any = None,
    *,
    mean: Channels | None = None,
    std: Channels | None = None,
    resize: int | str | None = None,
    sample_rate: int | None = None,
    progress: Progress = lambda step: None,
) -> dict[str, np.ndarray]:
    """Each output by name, with one entry per sample along its first axis. Samples are consecutive calls.

    A build takes and gives the model's own tensors, and a file without a manifest the ones that it stores.
    """
    image = image_options(mean, std, resize)
    if not isinstance(build, Build) and not has_manifest(Path(build)):
        return _run_alone(Path(build), inputs, ImageOptions(**image), sample_rate, progress)
    build = build if isinstance(build, Build) else load(build)
    manifest = build.manifest
    _require_inputs([spec.name for spec in manifest.inputs], inputs)
    with importing():
        from armc.pipeline.runner import Runner
    samples = _samples_for(manifest, inputs, replace(_recorded(manifest) or ImageOptions(), **image), sample_rate)
    return _stacked([spec.name for spec in manifest.outputs], Runner(build).many(_arrays(samples, progress)))


def verify(
    build: Build | File,
    model: ModelSource,
    inputs: Any = None,
    *,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    weights: File | None = None,
    trust: bool = False,
    code: File | None = None,
    labels: Any = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    resize: int | str | None = None,
    sample_rate: int | None = None,
    reference: bool = False,
    min_sqnr: float | None = None,
    max_top1_drop: float | None = None,
    progress: Progress = lambda step: None,
) -> Verification:
    """Measure a build against the float model. A threshold that is missed is listed in the result's `missed`."""
    build, image = build if isinstance(build, Build) else load(build), image_options(mean, std, resize)
    if not all(math.isfinite(limit) for limit in (min_sqnr, max_top1_drop) if limit is not None):
        raise InputError("--min-sqnr and --max-top1-drop take a number")
    specs = _whole_windows(build.manifest)
    _require_inputs([spec.name for spec in specs], inputs)
    progress("Loading the model")
    with importing():
        from armc.pipeline.recheck import check_streams
        from armc.pipeline.streaming import as_streamed
        from armc.pipeline.verification import missed_thresholds, verify_build
    shapes = [f"{list(model_shape(spec))}:{spec.model_dtype}" for spec in specs] if isinstance(model, File) else []
    if not isinstance(model, File) and example_inputs is None and not example_kwargs:
        example_inputs = [np.ones(model_shape(spec), spec.model_dtype) for spec in specs]
    try:
        loaded = open_model(model, example_inputs, example_kwargs, shapes, weights, trust, code)
    except InputError as error:
        try:  # with its own shapes, which gives the plainer message if they are not the build's
            loaded = open_model(model, None, None, [], weights, trust, code)
        except InputError:
            raise error from None
    pictures = replace(_recorded(build.manifest) or loaded.image or ImageOptions(), **image)
    samples = _samples_for(build.manifest.model_copy(update={"inputs": specs}), inputs, pictures, sample_rate)
    if build.manifest.stream:
        loaded, samples = as_streamed(loaded, samples, build.manifest.stream)
    progress("Checking the command stream")
    check_streams(build, samples)
    found = verify_build(build, loaded, samples, labels, reference, progress)
    found.missed = missed_thresholds(found, min_sqnr, max_top1_drop)
    return found


def _run_alone(
    path: Path, inputs: Any, image: ImageOptions, sample_rate: int | None, progress: Progress
) -> dict[str, np.ndarray]:
    artifact = open_artifact(path)
    method = artifact.description.main
    names = _names([tensor.name for tensor in method.inputs], "input")
    _require_inputs(names, inputs)
    with importing():
        import torch

        from armc.frontend.data import samples_from
        from armc.pipeline.runner import load_stored, run_stored
    try:
        executable = load_stored(artifact)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    like = [(tuple(tensor.shape), getattr(torch, tensor.dtype)) for tensor in method.inputs]
    try:
        samples = samples_from(inputs, like, names, image, sample_rate)
    except InputError as error:
        raise InputError(f"{error} {path} has no manifest beside it, so it takes its tensors as stored.") from None
    results = run_stored(executable, _arrays(samples, progress), method.ram)
    return _stacked(_names([tensor.name for tensor in method.outputs], "output"), results)


def _names(own: Sequence[str | None], role: str) -> list[str]:
    """A file's own names, if they tell its tensors apart."""
    names = list(dict.fromkeys(filter(None, own)))
    return names if len(names) == len(own) else [f"{role}_{index}" for index in range(len(own))]


def _arrays(samples: Sequence[Sample], progress: Progress) -> Iterator[list[np.ndarray]]:
    for number, sample in enumerate(samples, 1):
        progress(f"Running sample {number} of {len(samples)}")
        yield [tensor.numpy() for tensor in sample]


def _stacked(names: Sequence[str], results: Iterable[Sequence[np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.stack(calls) for name, *calls in zip(names, *results, strict=True)}


def _require_inputs(names: Sequence[str], inputs: Any) -> None:
    if inputs is None and names:
        raise InputError(f"the model takes {', '.join(names)}; add --inputs DATA")


def _recorded(manifest: Manifest) -> ImageOptions | None:
    """How the compile read its pictures."""
    return next((ImageOptions(tuple(each.mean), tuple(each.std), each.resize) for each in manifest.pictures), None)


def _whole_windows(manifest: Manifest) -> list[TensorSpec]:
    """The inputs as the float model takes them, which a streamed build does a step at a time."""
    if manifest.stream is None:
        return manifest.inputs
    first, *others = manifest.inputs
    shape = list(first.shape)
    shape[first.permutation.index(manifest.stream.axis)] = manifest.stream.window
    return [first.model_copy(update={"shape": shape}), *others]


def _samples_for(manifest: Manifest, inputs: Any, image: ImageOptions, sample_rate: int | None) -> Sequence[Sample]:
    import torch

    from armc.frontend.data import sample_rate_of, samples_from

    like = [(model_shape(spec), getattr(torch, spec.model_dtype)) for spec in manifest.inputs]
    samples = samples_from(inputs, like, [spec.name for spec in manifest.inputs], image, sample_rate)
    found, expected = sample_rate_of(samples), manifest.sample_rate
    if sample_rate is None and found and expected and found != expected:
        raise InputError(f"the sound has {found} Hz, and the build is for {expected}; add --sample-rate {expected}")
    return samples
