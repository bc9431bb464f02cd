"""From a model to a build."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from armc.api.arguments import (
    Channels,
    File,
    ModelSource,
    Progress,
    choice,
    image_options,
    importing,
    open_model,
    open_samples,
    optional_path,
    several,
)
from armc.api.delivery import Delivery, Io
from armc.api.pages import page_of_build, require_page
from armc.artifacts.build import Build
from armc.artifacts.output import check_destinations, write_together
from armc.backends.ethos_u.targets import Target, resolve_target
from armc.errors import InputError, UnsupportedError
from armc.frontend.units import parse_count, parse_size
from armc.pipeline.profile import Profile, load_profile, saved_profile
from armc.pipeline.settings import Settings

Optimize = Literal["balanced", "speed", "size"]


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
    sample_rate: int | None = None,
    profile: File | None = None,
    container: str | None = None,
    io: Io | None = None,
    state: str | Sequence[str] = (),
    stream: str | tuple[int, int] | None = None,
    optimize: Optimize = "balanced",
    min_sqnr: float | None = None,
    labels: Any = None,
    max_top1_drop: float | None = None,
    max_sram: int | str | None = None,
    max_flash: int | str | None = None,
    max_cycles: int | str | None = None,
    cpu_fallback: bool = False,
    qat_steps: int = 0,
    output: File | None = None,
    header: File | None = None,
    test_vectors: bool = False,
    package: str | Sequence[str] = (),
    save_profile: File | None = None,
    html: File | None = None,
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
        vela_config=optional_path(vela_config),
    )
    delivery = Delivery.choose(
        chosen, container, optional_path(output), optional_path(header), several(package), test_vectors
    )
    settings = Settings(
        chosen,
        profile_for(profile, chosen),
        container=delivery.container.name,
        io=choice("io", io or "native", Io),
        optimize=choice("optimize", optimize, Optimize),
        min_sqnr=min_sqnr,
        max_top1_drop=max_top1_drop,
        labels=labels,
        max_sram=None if max_sram is None else parse_size(str(max_sram)),
        max_flash=None if max_flash is None else parse_size(str(max_flash)),
        max_cycles=None if max_cycles is None else parse_count(str(max_cycles)),
        cpu_fallback=cpu_fallback and delivery.container.cpu_kernels,
        state=several(state),
        stream=stream if isinstance(stream, str | None) else ":".join(map(str, stream)),
        qat_steps=qat_steps,
        dump=optional_path(dump),
        progress=progress,
    )
    refuse_conflicts(settings, calibration, header)
    delivery.refuse_cpu_work(settings)
    if html:
        require_page(settings)
    image = image_options(mean, std, resize)
    sources = [
        Path(each) for each in (model, weights, code, board, vela_config, calibration, labels) if isinstance(each, File)
    ]
    sources += settings.profile.files
    check_destinations([*delivery.destinations(), *map(Path, filter(None, (save_profile, html)))], sources)

    progress("Loading the model")
    with importing():
        from armc.pipeline.stages import compile_model
    loaded = open_model(model, example_inputs, example_kwargs, input_shapes, weights, trust, code)
    samples, settings = open_samples(loaded, calibration, image, sample_rate, settings, is_io_chosen=io is not None)
    try:
        build = compile_model(loaded, samples, settings)
    except UnsupportedError as error:
        if cpu_fallback and not settings.cpu_fallback:
            error.args = (f"{error}\n{delivery.no_cpu_kernels('--cpu-fallback')}",)
        raise

    build, files = delivery.files(build, samples[0] if samples else loaded.example)
    if save_profile:
        folder = Path(save_profile).resolve().parent
        files[Path(save_profile)] = saved_profile(settings.profile, build.manifest, folder).encode()
    if html:
        files[Path(html)] = page_of_build(build.manifest, settings)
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
    settings = Settings(chosen, profile_for(profile, chosen), progress=progress)
    progress("Loading the model")
    with importing():
        from armc.pipeline.stages import check_model
    check_model(open_model(model, example_inputs, example_kwargs, input_shapes, weights, trust, code), settings)


def refuse_conflicts(settings: Settings, calibration: Any, header: File | None) -> None:
    if settings.min_sqnr is not None and not math.isfinite(settings.min_sqnr):
        raise InputError("--min-sqnr takes a number of dB, such as 30")
    if settings.max_top1_drop is not None and not 0 <= settings.max_top1_drop <= 100:
        raise InputError("--max-top1-drop takes points of top-1, such as 0.5")
    if calibration is None and (settings.labels is not None or settings.max_top1_drop is not None):
        raise InputError("--labels and --max-top1-drop are about the samples of --calib; add --calib DATA")
    if settings.qat_steps < 0 or (settings.qat_steps and calibration is None):
        raise InputError("--qat-steps takes a positive number, and needs data to train on: add --calib DATA")
    if settings.io == "pixels" and not settings.target.integer:
        raise InputError(f"--io pixels stores integers, and {settings.target.name} is for float; leave it out")
    budgets = (settings.max_sram, settings.max_flash, settings.max_cycles)
    if settings.target.family is None and (header or any(budget is not None for budget in budgets)):
        raise InputError(
            f"--header and the --max options need an Ethos-U target, and {settings.target.name} is not one"
        )


def profile_for(profile: File | None, target: Target) -> Profile:
    return load_profile(profile or target.default_profile, target.default_profile)
