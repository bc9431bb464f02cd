"""--io pixels, on the bytes that a camera gives and against the float model."""

import numpy as np
import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import armc
from armc.artifacts.tensors import decode
from armc.backends.ethos_u.emulator import Emulator

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIDE = 16


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.movedim(-1, -3)


class Both(nn.Module):
    """Two paddings, and a use that no layer can take the mean from."""

    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 5, padding=2)

    def forward(self, x):
        return self.small(x) + self.large(x) + x.relu()


class Focus(nn.Module):
    def forward(self, x):
        return torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]], 1)


def stem(channels=3):
    return nn.Conv2d(channels, 8, 3, 2, 1)


# The model, its input's shape, the mean and std, and whether pixels must cost no cycles at all.
CASES = {
    "unequal means": (stem, (1, 3, SIDE, SIDE), IMAGENET, False),
    "far apart": (stem, (1, 3, SIDE, SIDE + 1), ((0.1, 0.5, 0.9), (0.5, 0.4, 0.5)), False),
    "zero to one": (stem, (1, 3, SIDE, SIDE), (0, 1), True),
    "between two levels": (stem, (1, 3, SIDE, SIDE), (0.5, 0.5), True),
    "grey": (lambda: stem(1), (1, 1, SIDE, SIDE), (0.1307, 0.3081), True),
    "unpadded": (lambda: nn.Conv2d(3, 8, 2, 2), (1, 3, SIDE, SIDE), IMAGENET, True),
    "no batch": (stem, (3, SIDE, SIDE), IMAGENET, False),
    "padded apart": (
        lambda: nn.Sequential(ChannelsLast(), nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 8, 3, 2)),
        (1, SIDE, SIDE, 3),
        IMAGENET,
        False,
    ),
    "reflected": (lambda: nn.Conv2d(3, 8, 3, 1, 1, padding_mode="reflect"), (1, 3, SIDE, SIDE), IMAGENET, False),
    "sliced": (lambda: nn.Sequential(Focus(), stem(12)), (1, 3, SIDE, SIDE), IMAGENET, False),
    "several uses": (Both, (1, 3, SIDE, SIDE), IMAGENET, False),
    "flattened": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, 32)), (1, 3, SIDE, SIDE), IMAGENET, False),
}


def pictures(shape, normalization):
    """Channels-last pixels, and the model's inputs."""
    axis = -1 if shape[-1] == 3 else -3
    pixels = torch.randint(0, 256, (24, *shape)).movedim(axis, -1).contiguous()
    mean, std = map(torch.tensor, normalization)
    return pixels.numpy(), ((pixels / 255 - mean) / std).movedim(-1, axis).contiguous()


def from_the_camera(build, pixels):
    (spec,), (program,) = build.manifest.outputs, build.read().programs
    assert build.manifest.inputs[0].shape == list(pixels.shape[1:])
    (stored,) = Emulator(program)([(pixels - 128).astype(np.int8)])
    return torch.tensor(np.stack([decode(y, spec) for y in stored]))


def decibels(actual, expected):
    return 10 * torch.log10(expected.var(0).mean() / (actual - expected).square().mean())


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_cameras_bytes_give_the_models_answer_up_to_the_border(case):
    torch.manual_seed(0)
    make, shape, (mean, std), is_free = CASES[case]
    model, (pixels, x) = make().eval(), pictures(shape, (mean, std))
    target = "ethos-u85" if case == "far apart" else "ethos-u55"
    options = {"target": target, "calibration": x[:16], "mean": mean, "std": std, "container": "tflite"}
    build = armc.compile(model, x[0], **options)
    actual, expected = from_the_camera(build, pixels[16:]), torch.stack(list(map(model, x[16:])))
    assert build.manifest.io == "pixels"
    assert decibels(actual, expected) > 30
    for axis, index in [(-1, 0), (-1, -1), (-2, 0), (-2, -1)] if expected.dim() > 3 else []:
        assert decibels(actual.select(axis, index), expected.select(axis, index)) > 29
    assert np.array_equal(armc.run(build, x[16:])["output_0"], actual)
    if is_free:
        native = armc.compile(model, x[0], io="native", **options)
        assert build.manifest.estimate.cycles <= native.manifest.estimate.cycles
        assert any("pixel - 128" in note for note in native.manifest.notes)


@pytest.mark.parametrize("normalization", [IMAGENET, (0, 1)])
@torch.no_grad()
def test_a_model_that_is_quantized_already_takes_pixels(normalization):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    torch.manual_seed(0)
    pixels, x = pictures((1, 3, SIDE, SIDE), normalization)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))
    model = prepare_pt2e(torch.export.export(stem().eval(), (x[0],)).module(check_guards=False), quantizer)
    list(map(model, x))
    model = convert_pt2e(model)
    mean, std = normalization
    build = armc.compile(torch.export.export(model, (x[0],)), target="ethos-u55", mean=mean, std=std, container="c")
    assert decibels(from_the_camera(build, pixels), torch.stack(list(map(model, x)))) > 36


class Bytes(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1) / 255)


@torch.no_grad()
def test_a_uint8_input_is_a_picture_and_is_stored_channels_last():
    torch.manual_seed(0)
    model, (pixels, _) = Bytes(3 * SIDE**2, 32).eval(), pictures((1, 3, SIDE, SIDE), (0, 1))
    x = torch.tensor(pixels, dtype=torch.uint8).movedim(-1, -3).contiguous()
    build = armc.compile(model, x[0], calibration=x, board="grove-vision-ai-v2")
    assert decibels(from_the_camera(build, pixels), torch.stack(list(map(model, x)))) > 30


def test_a_picture_is_recorded_and_anything_else_is_not_taken_for_one(tmp_path):
    torch.manual_seed(0)
    model, (pixels, x) = stem().eval(), pictures((1, 3, SIDE, SIDE), IMAGENET)
    options = {"target": "ethos-u55", "mean": IMAGENET[0], "std": IMAGENET[1]}
    build = armc.compile(model, x[0], calibration=x, header=tmp_path / "net.h", **options)
    (picture,) = build.manifest.pictures
    assert (build.manifest.io, tuple(picture.mean), tuple(picture.std)) == ("native", *IMAGENET)
    assert "#define NET_INPUT0_MEAN {0.485f, 0.456f, 0.406f}" in (tmp_path / "net.h").read_text()
    assert np.array_equal(armc.run(build, pixels.astype(np.uint8))["output_0"], armc.run(build, x)["output_0"])
    with pytest.raises(armc.InputError, match="camera firmware gives pixels"):
        build.save(tmp_path / "net.tflite")
    with pytest.raises(armc.InputError, match="--io pixels needs"):
        armc.compile(model, x[0], calibration=10 * x, io="pixels", **options)
