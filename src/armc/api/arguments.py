"""The arguments that several functions of the API take."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from armc.errors import InputError
from armc.frontend.images import ImageOptions
from armc.pipeline.settings import Settings

if TYPE_CHECKING:
    import torch

    from armc.frontend.data import Sample
    from armc.frontend.models import Model

type ModelSource = torch.nn.Module | torch.export.ExportedProgram | str | Path
File = str | Path
Channels = float | Sequence[float] | str
Progress = Callable[[str], None]


@contextmanager
def importing() -> Iterator[None]:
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


def open_model(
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
    return load_model(
        os.fspath(model), input_shapes=shapes, weights=optional_path(weights), trust=trust, code=optional_path(code)
    )


def open_samples(
    loaded: Model,
    calibration: Any,
    image: Mapping[str, Any],
    sample_rate: int | None,
    settings: Settings,
    is_io_chosen: bool,
) -> tuple[Sequence[Sample] | None, Settings]:
    """With the settings that follow from them."""
    from armc.frontend.data import notes_on, sample_rate_of, samples_from
    from armc.pipeline.pictures import with_pictures

    samples, pictures = None, replace(loaded.image or ImageOptions(), **image)
    if calibration is not None:
        like = [(tuple(tensor.shape), tensor.dtype) for tensor in loaded.example]
        samples = samples_from(calibration, like, loaded.input_names, pictures, sample_rate)
    settings = replace(settings, sample_rate=sample_rate_of(samples) or sample_rate)
    settings = replace(settings, notes=(*settings.notes, *notes_on(samples)))
    return samples, with_pictures(settings, loaded, samples, pictures, is_io_chosen=is_io_chosen)


def image_options(mean: Channels | None, std: Channels | None, resize: int | str | None) -> dict[str, Any]:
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


def choice(name: str, value: Any, choices: Any) -> Any:
    if value not in get_args(choices):
        raise InputError(f"{name} is one of {', '.join(get_args(choices))}, not '{value}'")
    return value


def optional_path(file: File | None) -> Path | None:
    return None if file is None else Path(file)


def several(values: str | Sequence[str]) -> tuple[str, ...]:
    """A repeatable option."""
    return (values,) if isinstance(values, str) else tuple(values)
