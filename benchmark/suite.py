"""What a benchmark entry is, and the files that both compilers are given for it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

SAMPLES = 32  # to calibrate on, and as many random ones to evaluate on
PICTURE = (1, 3, 224, 224)
Labelled = list[tuple[Path, int]]


@dataclass(frozen=True)
class Entry:
    build: Callable[[], nn.Module]
    shapes: tuple[tuple[int, ...], ...]
    is_imagenet: bool = False


def seeded(build, *shapes) -> Entry:
    """Random weights, and batch-norm statistics that fit normal inputs."""

    def settled():
        model = build()
        norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        for norm in norms:
            norm.momentum = 1.0
        if norms:
            model.train()(*(torch.randn(16, *shape[1:]) for shape in shapes))
        return model

    return Entry(settled, shapes)


def from_timm(name: str) -> Entry:
    def build():
        import timm

        return timm.create_model(name, pretrained=True)

    return Entry(build, (PICTURE,), is_imagenet=True)


def labelled_pictures(folder: Path) -> Labelled:
    """A class index is the name of the picture's folder, its place among 1,000 folders, or the picture's own name."""
    files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    folders = sorted({file.parent for file in files})
    if len(files) < 2 * SAMPLES:
        raise ValueError(f"{folder} holds {len(files)} pictures, and at least {2 * SAMPLES} are needed")
    if len(folders) > 1 and all(each.name.isdecimal() for each in folders):
        labels = [int(file.parent.name) for file in files]
    elif len(folders) == 1000:
        labels = [folders.index(file.parent) for file in files]
    else:
        labels = [int(file.stem) if file.stem.isdecimal() else -1 for file in files]
    if not all(0 <= label < 1000 for label in labels):
        raise ValueError(f"{folder} needs ImageNet's 1,000 class folders, or folders or pictures named 0 to 999")
    return list(zip(files, labels, strict=True))


def split(pictures: Labelled, most: int) -> tuple[Labelled, Labelled]:
    """Pictures to calibrate on, and others to evaluate on; both spread over the classes."""
    step = len(pictures) // SAMPLES
    calibration = pictures[step // 10 :: step][:SAMPLES]
    others = [picture for picture in pictures if picture not in calibration]
    return calibration, [others[i] for i in np.linspace(0, len(others) - 1, min(most, len(others)), dtype=int)]


def _read_picture(path: Path) -> torch.Tensor:
    """The centre 224 of 256 pixels, unless the picture has that size already."""
    picture = Image.open(path).convert("RGB")
    if picture.size != PICTURE[2:]:
        picture = ImageOps.crop(ImageOps.fit(picture, (256, 256), Image.Resampling.BICUBIC), 16)
    pixels = np.asarray(picture) / np.float32(255)
    pixels = (pixels - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    return torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous()


def save_samples(path: Path, samples) -> None:
    """One array per tensor, in order, with the samples along a new first axis."""
    np.savez(path, *(torch.stack(column).numpy() for column in zip(*samples, strict=True)))


def load_arrays(path: Path) -> list[np.ndarray]:
    with np.load(path) as arrays:
        return [arrays[key] for key in arrays.files]


def outputs_of(model, samples) -> list[list[torch.Tensor]]:
    return [torch.utils._pytree.tree_leaves(model(*sample)) for sample in samples]


@torch.no_grad()
def prepare(entry: Entry, folder: Path, pictures: tuple[Labelled, Labelled] | None) -> None:
    """Writes model.pt2, calib.npz, eval.npz, the float model's answers in float.npz, and labels.npy for pictures."""
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    model = entry.build().eval()
    if entry.is_imagenet and pictures:
        calibration, evaluation = ([(_read_picture(path),) for path, _ in part] for part in pictures)
        np.save(folder / "labels.npy", [label for _, label in pictures[1]])
    else:
        calibration, evaluation = ([tuple(map(torch.randn, entry.shapes)) for _ in range(SAMPLES)] for _ in range(2))
    with warnings.catch_warnings(action="ignore"):
        example = tuple(tensor.clone() for tensor in calibration[0])
        torch.export.save(torch.export.export(model, example), folder / "model.pt2")
    save_samples(folder / "calib.npz", calibration)
    save_samples(folder / "eval.npz", evaluation)
    save_samples(folder / "float.npz", outputs_of(model, evaluation))
