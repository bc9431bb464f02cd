"""From a model to its frontier of accuracy against cost."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from armc.api.compiling import Optimize, profile_for, refuse_conflicts
from armc.api.delivery import Io
from armc.api.pages import require_page
from armc.artifacts.containers import choose_container
from armc.artifacts.output import check_destinations, write_together
from armc.backends.ethos_u.targets import resolve_target
from armc.errors import InputError
from armc.pipeline.profile import saved_profile
from armc.pipeline.settings import Settings

if TYPE_CHECKING:
    from armc.report.frontier import Frontier

_MOST_POINTS = 32


def explore(
    model: ModelSource,
    example_inputs: Any = None,
    *,
    calibration: Any = None,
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
    mean: Channels | None = None,
    std: Channels | None = None,
    resize: int | str | None = None,
    sample_rate: int | None = None,
    profile: File | None = None,
    container: str | None = None,
    io: Io | None = None,
    state: str | Sequence[str] = (),
    optimize: Optimize = "balanced",
    min_sqnr: float | None = None,
    labels: Any = None,
    qat_steps: int = 0,
    points: int = 6,
    output: File | None = None,
    html: File | None = None,
    progress: Progress = lambda step: None,
) -> Frontier:
    """Build a model at several sizes. The folder `output` gets a profile for each, with which `compile` repeats it."""
    chosen = resolve_target(
        target,
        board=None if board is None else str(board),
        system_config=system_config,
        memory_mode=memory_mode,
        vela_config=optional_path(vela_config),
    )
    if chosen.family is None or calibration is None:
        raise InputError("exploring needs an Ethos-U target, and real samples to measure the loss on: --calib DATA")
    if not 2 <= points <= _MOST_POINTS:
        raise InputError(f"--points takes a number from 2 to {_MOST_POINTS}")
    settings = Settings(
        chosen,
        profile_for(profile, chosen),
        container=choose_container(container, None, chosen.container).name,
        io=choice("io", io or "native", Io),
        optimize=choice("optimize", optimize, Optimize),
        min_sqnr=min_sqnr,
        labels=labels,
        state=several(state),
        qat_steps=qat_steps,
        progress=progress,
    )
    refuse_conflicts(settings, calibration, None)
    if html:
        require_page(settings)
    image = image_options(mean, std, resize)
    given = (model, weights, code, board, vela_config, calibration, labels, *settings.profile.files)
    sources = [Path(each) for each in given if isinstance(each, File)]
    paths = [Path(output, f"point-{place}.yaml") for place in range(points)] if output else []
    check_destinations([*paths, *([Path(html)] if html else [])], sources)

    progress("Loading the model")
    with importing():
        from armc.pipeline.budgeting.frontier import frontier
        from armc.pipeline.stages import run_stages
        from armc.report.frontier import Frontier, Point
    loaded = open_model(model, example_inputs, example_kwargs, input_shapes, weights, trust, code)
    samples, settings = open_samples(loaded, calibration, image, sample_rate, settings, is_io_chosen=io is not None)
    manifests = [build.manifest for build in run_stages(loaded, samples, settings, partial(frontier, points=points))]

    found, files = [], {}
    for place, manifest in enumerate(manifests):
        assert manifest.compression is not None
        figures, recipe = manifest.compression.fitted.model_dump(), manifest.compression.recipe
        found.append(Point(**figures, profile=str(paths[place]) if paths else None, recipe=recipe))
        if paths:
            files[paths[place]] = saved_profile(settings.profile, manifest, paths[place].resolve().parent).encode()
    if html:
        from armc.report.html import page

        builds = {f"Point {place}: {found[place].means}": manifest for place, manifest in enumerate(manifests)}
        text = page(builds, {str(place): point for place, point in enumerate(found)})
        files[Path(html)] = text.encode(errors="replace")
    write_together(files, [*sources, *loaded.files])
    quantization = manifests[0].quantization
    return Frontier(target=chosen.name, held_out=quantization.held_out if quantization else 0, points=found)
