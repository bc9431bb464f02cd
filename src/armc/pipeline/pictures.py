"""Which of a model's inputs are pictures, and whether they are stored as the camera's pixels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from armc.artifacts.containers import container_named
from armc.artifacts.manifest import Picture
from armc.errors import InputError
from armc.frontend.data import Sample
from armc.frontend.images import ImageOptions, channel_axis, denormalize, per_channel, picture_size
from armc.frontend.models import Model
from armc.pipeline.settings import Settings
from armc.registry import Pass
from armc.transforms.pixels import Normalization, take_pixels

_CHECKED_SAMPLES = 4
_OVERSHOOT = 0.1  # of the range of pixels; resizing with a cubic filter goes a little beyond it
_LEAST_SIDE = 8  # of an input that might be a picture, where nobody has said so


def with_pictures(
    settings: Settings, model: Model, samples: Sequence[Sample] | None, options: ImageOptions, is_io_chosen: bool
) -> Settings:
    """An input is known to be a picture if it is uint8, or has a mean or a std and samples that can be pictures."""
    shapes = {place: tuple(x.shape) for place, x in enumerate(model.example) if x.is_floating_point()}
    shapes = {place: shape for place, shape in shapes.items() if min(picture_size(shape)) > 1}
    places = []
    if options.mean is not None or options.std is not None:
        places = _picture_places(shapes, list(samples[:_CHECKED_SAMPLES]) if samples else [], options)
    pictures = tuple(_picture(model.input_names[place], shapes[place], options) for place in places)
    as_they_are = replace(options, mean=(0,), std=(1 / 255,))
    for name, x in zip(model.input_names, model.example, strict=True):
        if x.dtype is torch.uint8 and min(picture_size(tuple(x.shape))) >= _LEAST_SIDE:
            pictures += (_picture(name, tuple(x.shape), as_they_are),)
    if settings.io == "pixels" and not pictures:
        raise InputError(
            "--io pixels needs a float input that is a picture, with --mean and --std as used in training "
            "(--mean 0 --std 1 for a range of 0 to 1), and samples that were normalised with them"
        )
    if not container_named(settings.container).camera_firmware:
        return replace(settings, pictures=pictures)
    if pictures and not is_io_chosen:
        return replace(settings, pictures=pictures, io="pixels")
    alike = [model.input_names[place] for place, x in shapes.items() if min(picture_size(x)) >= _LEAST_SIDE]
    notes = [] if settings.io == "pixels" else [_not_pixels(name, bool(pictures)) for name in alike[:1]]
    return replace(settings, pictures=pictures, notes=(*settings.notes, *notes))


def pixel_passes(settings: Settings) -> list[Pass]:
    """No profile lists this pass, because it changes what the firmware has to pass in."""
    if settings.io != "pixels":
        return []
    pictures = [Normalization(each.input, each.channel_axis, each.mean, each.std) for each in settings.pictures]
    return [Pass("take-pixels", "quantize", (), take_pixels, options={"pictures": pictures}, kind="adapter")]


def _picture_places(shapes: dict[int, tuple[int, ...]], samples: list[Sample], options: ImageOptions) -> list[int]:
    """Among several inputs of a picture's shape, the pictures are those that hold whole pixels, or else the first."""
    levels = {}
    for place, shape in shapes.items():
        axis = channel_axis(shape) or -1
        if len(shapes) > 1 and {len(options.mean or [0]), len(options.std or [1])} - {1, shape[axis]}:
            continue
        pixels = np.array([denormalize(sample[place].numpy(), axis, options) for sample in samples])
        if (np.abs(pixels / 255 - 0.5) <= 0.5 + _OVERSHOOT).all():
            levels[place] = pixels
    whole = [
        place for place, pixels in levels.items() if pixels.size and np.allclose(pixels, pixels.round(), atol=0.01)
    ]
    return whole or list(levels)[:1]


def _picture(name: str, shape: tuple[int, ...], options: ImageOptions) -> Picture:
    axis = channel_axis(shape) or -1
    mean, std = per_channel(options, shape[axis])
    return Picture(input=name, channel_axis=axis, mean=mean.tolist(), std=std.tolist(), resize=options.resize or "crop")


def _not_pixels(name: str, is_picture: bool) -> str:
    remedy = "leave out --io" if is_picture else "compile with --mean and --std as used in training"
    start = f"The input {name} is a picture" if is_picture else f"If the input {name} is a picture"
    return f"{start}: camera SDKs write pixel - 128, which this build would misread. For those, {remedy}."
