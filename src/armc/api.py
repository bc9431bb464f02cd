"""The Python API, which the command line calls too. Bad options are refused before torch is imported."""

import gc
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from armc.artifacts.build import Build, output_paths
from armc.artifacts.header import c_header
from armc.artifacts.output import check_destinations, write_together
from armc.artifacts.tensors import encode, model_shape
from armc.backends.ethos_u.targets import Target, resolve_target
from armc.errors import InputError, UnsupportedError
from armc.frontend.images import ImageOptions
from armc.frontend.units import parse_count, parse_size
from armc.pipeline.profile import Profile, load_profile, saved_profile
from armc.pipeline.settings import Settings

if TYPE_CHECKING:
    import torch

    from armc.frontend.models import Model
    from armc.report.verification import Verification

    ModelSource = torch.nn.Module | torch.export.ExportedProgram | str | Path

File = str | Path
Io = Literal["native", "float"]
Optimize = Literal["balanced", "speed", "size"]
Channels = float | Sequence[float] | str
Progress = Callable[[str], None]


def compile(
    model: ModelSource,
    example_inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    input_shapes: Sequence[str | Sequence[int]] = (),
    weights: File | None = None,
    trust: bool = False,
    code: File | None = None,
    target: str | None = None,
    board: File | None = None,
    vela_config: File | None = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    calibration: Any = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    resize: int | str | None = None,
    profile: File | None = None,
    io: Io = "native",
    optimize: Optimize = "balanced",
    min_sqnr: float | None = None,
    max_sram: int | str | None = None,
    max_flash: int | str | None = None,
    max_cycles: int | str | None = None,
    cpu_fallback: bool = False,
    qat_steps: int = 0,
    output: File | None = None,
    header: File | None = None,
    test_vectors: bool = False,
    save_profile: File | None = None,
    dump: File | None = None,
    progress: Progress = lambda step: None,
) -> Build:
    """Compile a module, an exported program, or anything that `armc compile` takes as MODEL.

    The keywords are that command's options. Only the files that they name are written: all of them, or none.
    """
    chosen = resolve_target(
        target,
        board=None if board is None else str(board),
        system_config=system_config,
        memory_mode=memory_mode,
        vela_config=_path(vela_config),
    )
    settings = Settings(
        chosen,
        _profile(profile, chosen),
        io=_choice("io", io, Io),
        optimize=_choice("optimize", optimize, Optimize),
        min_sqnr=min_sqnr,
        max_sram=None if max_sram is None else parse_size(str(max_sram)),
        max_flash=None if max_flash is None else parse_size(str(max_flash)),
        max_cycles=None if max_cycles is None else parse_count(str(max_cycles)),
        cpu_fallback=cpu_fallback,
        qat_steps=qat_steps,
        dump=_path(dump),
        progress=progress,
    )
    _refuse_conflicts(settings, calibration, header, test_vectors)
    image = _image_options(mean, std, resize)
    sources = [Path(each) for each in (model, weights, code, board, vela_config, calibration) if isinstance(each, File)]
    sources += settings.profile.files
    destinations = [] if output is None else output_paths(Path(output), chosen.family is not None)
    check_destinations([*destinations, *(Path(each) for each in (header, save_profile) if each)], sources)

    progress("Loading the model")
    with _importing():
        from armc.frontend.data import samples_from
        from armc.pipeline.stages import compile_model
    loaded = _open(model, example_inputs, example_kwargs, input_shapes, weights, trust, code)
    samples = None
    if calibration is not None:
        like = [(tuple(tensor.shape), tensor.dtype) for tensor in loaded.example]
        samples = samples_from(calibration, like, loaded.input_names, replace(loaded.image or ImageOptions(), **image))
    try:
        build = compile_model(loaded, samples, settings)
    except UnsupportedError:
        if not cpu_fallback or chosen.family is None:
            raise
        from armc.pipeline.fallback import compile_in_parts

        build = compile_in_parts(loaded, samples, settings)

    files = {} if output is None else build.files(output)
    if header:
        vectors = _test_vectors(build, samples[0] if samples else loaded.example) if test_vectors else None
        files[Path(header)] = c_header(build, Path(header).stem, vectors).encode()
    if save_profile:
        folder = Path(save_profile).resolve().parent
        files[Path(save_profile)] = saved_profile(settings.profile, build.manifest, folder).encode()
    write_together(files, [*sources, *loaded.files])
    return build


def check(
    model: ModelSource,
    example_inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    input_shapes: Sequence[str | Sequence[int]] = (),
    weights: File | None = None,
    trust: bool = False,
    code: File | None = None,
    target: str | None = None,
    board: File | None = None,
    profile: File | None = None,
    progress: Progress = lambda step: None,
) -> None:
    """Raise `UnsupportedError`, with every operator and its reason, unless the target can run the whole model."""
    chosen = resolve_target(target, board=None if board is None else str(board))
    settings = Settings(chosen, _profile(profile, chosen), progress=progress)
    progress("Loading the model")
    with _importing():
        from armc.pipeline.stages import check_model
    check_model(_open(model, example_inputs, example_kwargs, input_shapes, weights, trust, code), settings)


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
    progress: Progress = lambda step: None,
) -> dict[str, np.ndarray]:
    """Each output by name, with one entry per sample along its first axis. Samples are consecutive calls."""
    build = build if isinstance(build, Build) else load(build)
    image = ImageOptions(**_image_options(mean, std, resize))
    _require_inputs(build, inputs)
    with _importing():
        from armc.pipeline.runner import Runner
    samples = _samples_for(build, inputs, image)
    runner, results = Runner(build), []
    for number, sample in enumerate(samples, 1):
        progress(f"Running sample {number} of {len(samples)}")
        results.append(runner(*(tensor.numpy() for tensor in sample)))
    return {spec.name: np.stack(calls) for spec, *calls in zip(build.manifest.outputs, *results, strict=True)}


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
    reference: bool = False,
    min_sqnr: float | None = None,
    max_top1_drop: float | None = None,
    progress: Progress = lambda step: None,
) -> Verification:
    """Measure a build against the float model. A threshold that is missed is listed in the result's `missed`."""
    build, image = build if isinstance(build, Build) else load(build), _image_options(mean, std, resize)
    if not all(math.isfinite(limit) for limit in (min_sqnr, max_top1_drop) if limit is not None):
        raise InputError("--min-sqnr and --max-top1-drop take a number")
    _require_inputs(build, inputs)
    progress("Loading the model")
    with _importing():
        from armc.pipeline.verification import missed_thresholds, verify_build
    specs = build.manifest.inputs
    shapes = [f"{list(model_shape(spec))}:{spec.model_dtype}" for spec in specs] if isinstance(model, File) else []
    if not isinstance(model, File) and example_inputs is None and not example_kwargs:
        example_inputs = [np.ones(model_shape(spec), spec.model_dtype) for spec in specs]
    try:
        loaded = _open(model, example_inputs, example_kwargs, shapes, weights, trust, code)
    except InputError as error:
        try:  # with its own shapes, which gives the plainer message if they are not the build's
            loaded = _open(model, None, None, [], weights, trust, code)
        except InputError:
            raise error from None
    samples = _samples_for(build, inputs, replace(loaded.image or ImageOptions(), **image))
    found = verify_build(build, loaded, samples, labels, reference, progress)
    found.missed = missed_thresholds(found, min_sqnr, max_top1_drop)
    return found


@contextmanager
def _importing() -> Iterator[None]:
    """Importing torch makes many objects and no garbage; collections meanwhile would take a fifth of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()  # and back, which puts them in the oldest generation unvisited
            gc.unfreeze()
        if enabled:
            gc.enable()


def _require_inputs(build: Build, inputs: Any) -> None:
    if inputs is None and (specs := build.manifest.inputs):
        raise InputError(f"the model takes {', '.join(spec.name for spec in specs)}; add --inputs DATA")


def _samples_for(build: Build, inputs: Any, image: ImageOptions) -> Sequence[tuple[torch.Tensor, ...]]:
    import torch

    from armc.frontend.data import samples_from

    like = [(model_shape(spec), getattr(torch, spec.model_dtype)) for spec in build.manifest.inputs]
    return samples_from(inputs, like, [spec.name for spec in build.manifest.inputs], image)


def _open(
    model: ModelSource,
    example_inputs: Any,
    example_kwargs: Mapping[str, Any] | None,
    input_shapes: Sequence[str | Sequence[int]],
    weights: File | None,
    trust: bool,
    code: File | None,
) -> Model:
    from armc.frontend.models import from_module, load_model

    if not isinstance(model, File):
        if input_shapes or weights or code:
            raise InputError("input_shapes, weights and code are for a model file; give a module example_inputs")
        return from_module(model, example_inputs, example_kwargs)
    if example_inputs is not None or example_kwargs:
        raise InputError("example_inputs are for a model in memory; give a model file input_shapes")
    shapes = [shape if isinstance(shape, str) else str(shape) for shape in input_shapes]
    return load_model(os.fspath(model), input_shapes=shapes, weights=_path(weights), trust=trust, code=_path(code))


def _refuse_conflicts(settings: Settings, calibration: Any, header: File | None, test_vectors: bool) -> None:
    if settings.min_sqnr is not None and not math.isfinite(settings.min_sqnr):
        raise InputError("--min-sqnr takes a number of dB, such as 30")
    if settings.qat_steps < 0 or (settings.qat_steps and calibration is None):
        raise InputError("--qat-steps takes a positive number, and needs data to train on: add --calib DATA")
    if test_vectors and not header:
        raise InputError("test vectors go into the header; add --header model.h")
    budgets = (settings.max_sram, settings.max_flash, settings.max_cycles)
    if settings.target.family is None and (header or any(budget is not None for budget in budgets)):
        raise InputError(
            f"--header and the --max options need an Ethos-U target, and {settings.target.name} is not one"
        )


def _test_vectors(build: Build, sample: Sequence[torch.Tensor]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    from armc.pipeline.runner import Runner

    inputs = [tensor.numpy() for tensor in sample]
    outputs = Runner(build)(*inputs)
    return list(map(encode, inputs, build.manifest.inputs, strict=True)), list(
        map(encode, outputs, build.manifest.outputs, strict=True)
    )


def _image_options(mean: Channels | None, std: Channels | None, resize: int | str | None) -> dict[str, Any]:
    """The fields of `ImageOptions` that were given."""
    options: dict[str, Any] = {}
    for name, given in (("mean", mean), ("std", std)):
        if given is not None:
            values = given.strip("[]() ").replace(",", " ").split() if isinstance(given, str) else np.ravel(given)
            try:
                options[name] = tuple(float(value) for value in values)
            except ValueError:
                raise InputError(f"--{name} takes one number or one per channel, such as 0.485,0.456,0.406") from None
    if resize is not None:
        options["resize"] = int(resize) if str(resize).isdecimal() else str(resize).lower()
    return options


def _profile(profile: File | None, target: Target) -> Profile:
    return load_profile(profile or target.default_profile, target.default_profile)


def _choice(name: str, value: Any, choices: Any) -> Any:
    if value not in get_args(choices):
        raise InputError(f"{name} is one of {', '.join(get_args(choices))}, not '{value}'")
    return value


def _path(file: File | None) -> Path | None:
    return None if file is None else Path(file)
