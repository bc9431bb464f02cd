"""Sound with the range of speech, and a build's answers beside PyTorch's."""

import torch
from torch import nn

import armc

U55, U85 = "ethos-u55", "ethos-u85"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def voices(count, length=1024, quietest=-30):
    """[count, 1, length] of 16-bit PCM: harmonics that fall by 50 dB over the band, with peaks down to `quietest`."""
    frequencies = (0.01 + 0.01 * torch.rand(count, 1, 1)) * torch.arange(1.0, 25)[:, None]
    phases = 2 * torch.pi * (frequencies * torch.arange(length) + torch.rand(count, 24, 1))
    sound = (phases.sin() * 10 ** (-5 * frequencies)).sum(1) + 3e-3 * torch.randn(count, length)
    peaks = 32767 * 10 ** (torch.linspace(0, quietest, count)[torch.arange(count) * 7 % count, None] / 20)
    return (sound / sound.abs().amax(1, True) * peaks).round()[:, None] / 32768


def triangles(bands, bins):
    edges = torch.linspace(1, (bins - 2) ** 0.5, bands + 2)[:, None] ** 2
    rising = (torch.arange(bins) - edges[:-2]) / (edges[1:-1] - edges[:-2])
    return rising.minimum((edges[2:] - torch.arange(bins)) / (edges[2:] - edges[1:-1])).clamp(min=0)


def compiled(function, calibration, target=U55, **options):
    return armc.compile(Function(function), (calibration[0],), target=target, calibration=calibration, **options)


def answers(build, function, samples):
    """Those of the command stream, and PyTorch's."""
    (actual,) = armc.run(build, samples).values()
    return torch.from_numpy(actual), torch.stack([function(x) for x in samples])


def decibels(actual, expected):
    return 10 * (expected.abs().square().sum() / (actual - expected).abs().square().sum()).log10().item()


def passes_of(build):
    return {entry.name for entry in build.manifest.passes}


def without(folder, *names):
    """A 16-bit profile that lacks these passes."""
    (folder / "less.yaml").write_text(f"quantization: {{activations: 16}}\ndisable: {list(names)}")
    return folder / "less.yaml"
