"""Large transforms are computed in two stages."""

import pytest
import torch
import torch.nn.functional as F

from .signals import U55, answers, compiled, decibels, passes_of, triangles, voices, without

FACTOR = "factor-fourier-transforms"
HANN, MEL = torch.hann_window(512), triangles(16, 129)
BASIS = torch.view_as_real(torch.fft.rfft(torch.eye(512).double() * HANN)).permute(2, 1, 0).reshape(-1, 1, 512).float()


def round_trip(x):
    spectrum = torch.stft(x, 512, 128, window=HANN, return_complex=True)
    return torch.istft(spectrum * torch.linspace(1, 0.2, 257)[:, None], 512, 128, window=HANN)


def band_magnitudes(x):
    spectrum = torch.stft(x, 256, 160, 200, torch.hamming_window(200), center=False, return_complex=True)
    return (MEL @ spectrum.abs().square()).sqrt()


TRANSFORMS = {
    "stft and istft": round_trip,
    "rfft and irfft": lambda x: torch.fft.irfft(torch.fft.rfft(x.view(2, 512)) * torch.linspace(1, 0.2, 257)),
    "into a filter bank": band_magnitudes,
    "written as a convolution": lambda x: torch.hypot(*F.conv1d(x[:, None], BASIS, stride=256).chunk(2, 1)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_two_stages_are_right_and_cheaper_than_one(name, tmp_path):
    calibration = voices(16, quietest=-10)
    dense = compiled(TRANSFORMS[name], calibration, U55, profile=without(tmp_path, FACTOR, "split-weights"))
    build = compiled(TRANSFORMS[name], calibration, U55, profile=without(tmp_path, "split-weights"))
    assert decibels(*answers(build, TRANSFORMS[name], voices(4, quietest=-10))) > 36
    assert build.manifest.estimate.cycles < 0.6 * dense.manifest.estimate.cycles


def test_learned_filters_stay_whole():
    filters = BASIS + 1e-4 * torch.randn(BASIS.shape)
    build = compiled(lambda x: torch.hypot(*F.conv1d(x[:, None], filters, stride=256).chunk(2, 1)), voices(8))
    assert FACTOR not in passes_of(build)
