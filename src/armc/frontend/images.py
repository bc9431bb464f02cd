"""Pictures to model inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from armc.errors import InputError
from armc.frontend.files import blame_input

IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class ImageOptions:
    """How 8-bit pixels become a model's input: `(pixel / 255 - mean) / std`."""

    mean: tuple[float, ...] | None = None  # one value, or one per channel
    std: tuple[float, ...] | None = None
    # "crop" scales a picture to cover the input, a number scales its shorter side to that; both keep the centre.
    resize: int | Literal["crop", "stretch"] | None = None


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Where an input that can take pictures has its channels, counted from the end."""
    axes = [axis for axis in (-3, -1) if len(shape) in (3, 4) and shape[axis] in _MODES]
    return min(axes, key=lambda axis: shape[axis] == 4, default=None)


def picture_size(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Height and width, or zeros if the input cannot take pictures."""
    axis = channel_axis(shape)
    if axis is None:
        return 0, 0
    return shape[-2:] if axis == -3 else shape[-3:-1]


def normalize(pixels: np.ndarray, axis: int, options: ImageOptions, source: str) -> np.ndarray:
    if options.mean is None and options.std is None:
        raise InputError(
            f"{source} holds 8-bit pixels, but the model takes floats. Add --mean and --std as used in training, "
            "on a scale of 0 to 1: --mean 0 --std 1 if the model takes that range."
        )
    mean, std = (values.astype(np.float32) for values in per_channel(options, pixels.shape[axis]))
    return np.moveaxis((np.moveaxis(pixels, axis, -1) / np.float32(255) - mean) / std, -1, axis)


def denormalize(x: np.ndarray, axis: int, options: ImageOptions) -> np.ndarray:
    """The pixels that give the model's values, channels last and not rounded."""
    mean, std = per_channel(options, x.shape[axis])
    return (np.moveaxis(x, axis, -1) * std + mean) * 255


def per_channel(options: ImageOptions, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the std."""
    mean = np.array(0 if options.mean is None else options.mean, np.float64).ravel()
    std = np.array(1 if options.std is None else options.std, np.float64).ravel()
    if {len(mean), len(std)} - {1, channels} or not (std > 0).all() or not np.isfinite([*mean, *std]).all():
        raise InputError(f"--mean and --std take one value or {channels}, and --std must be above 0.")
    if mean.max() > 1:
        raise InputError("--mean and --std are on a scale of 0 to 1. Divide both by 255.")
    return np.broadcast_to(mean, channels), np.broadcast_to(std, channels)


def read_image(path: Path, shape: tuple[int, ...], options: ImageOptions) -> np.ndarray:
    """The picture's uint8 pixels, in the size and layout of one batch entry of `shape`."""
    from PIL import Image, ImageOps

    axis = channel_axis(shape)
    if axis is None:
        raise InputError(f"{path} is a picture, but the model takes {list(shape)}. Give the samples as an .npz.")
    height, width = picture_size(shape)
    with blame_input(f"Cannot read the picture {path}"), Image.open(path) as stored:
        if stored.mode.startswith(("I", "F")):
            raise InputError(f"{path} has more than 8 bits per channel. Scale it yourself and give an .npz.")
        picture = ImageOps.exif_transpose(stored).convert(_MODES[shape[axis]])
    if options.resize == "stretch":
        picture = picture.resize((width, height), Image.Resampling.BILINEAR)
    elif options.resize in (None, "crop"):
        picture = ImageOps.fit(picture, (width, height), Image.Resampling.BILINEAR)
    elif isinstance(options.resize, int) and min(height, width) <= options.resize <= 2**14:
        picture = ImageOps.cover(picture, (options.resize, options.resize), Image.Resampling.BILINEAR)
        left, top = round((picture.width - width) / 2), round((picture.height - height) / 2)
        if min(left, top) < 0:
            raise InputError(f"--resize {options.resize} leaves {path} smaller than the input. Use --resize crop.")
        picture = picture.crop((left, top, left + width, top + height))
    else:
        raise InputError(f"--resize takes crop, stretch or a shorter side of at least {min(height, width)} pixels.")
    return np.moveaxis(np.asarray(picture).reshape(height, width, -1), -1, axis)
