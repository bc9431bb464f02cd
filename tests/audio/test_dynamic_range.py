"""Functions of powers, energies and variances keep their relative precision from loud to quiet."""

import pytest
import torch
import torch.nn.functional as F
from operators.reference import ReferenceModel

import armc
from armc.errors import BudgetError

from .signals import U55, U85, Function, answers, compiled, decibels, passes_of, triangles, voices, without

HANN, MEL = torch.hann_window(64), triangles(12, 33)


def stft(x):
    return torch.stft(x, 64, 32, window=HANN, center=False, return_complex=True)


def log_mel(x):
    return (MEL @ stft(x).abs().square() + 1e-6).log()


FRONT_ENDS = {
    "log-mel": log_mel,
    "decibels": lambda x: (stft(x).abs() ** 2).clamp(min=1e-6).log10() * 2.3,
    "offset before the filters": lambda x: (MEL @ (stft(x).abs() ** 2 + 1e-6)).log(),
    "filters on magnitudes": lambda x: (MEL @ torch.view_as_real(stft(x)).pow(2).sum(-1).sqrt() + 1e-3).log(),
    "filters on an exponential": lambda x: (
        MEL[:4, :12] @ (log_mel(x) * torch.linspace(1, 0.9, 12)[:, None]).exp()
    ).log(),
    "pooled energy": lambda x: (F.avg_pool1d(x[:, None] ** 2, 64, 32) + 1e-9).log(),
    "energy of a long window": lambda x: (x.square().mean(-1) + 1e-9).log(),
    "three axes": lambda x: (x[:, :1023].view(-1, 3).norm(dim=-1) + 1e-3).log(),
}


@pytest.mark.parametrize(("name", "target"), list(zip(FRONT_ENDS, [U55, U85] * 4, strict=True)))
def test_logarithms_hold_in_quiet_sound(name, target):
    build = compiled(FRONT_ENDS[name], voices(32, quietest=-40), target, profile="int16")
    actual, expected = answers(build, FRONT_ENDS[name], voices(8, quietest=-40))
    assert expected.max() - expected.min() > 5
    assert (actual - expected).abs().mean() < 0.06


def test_sixteen_bits_alone_would_not_do(tmp_path):
    with pytest.raises(BudgetError):
        compiled(log_mel, voices(32), "tosa-int", profile=without(tmp_path, "keep-dynamic-range"), min_sqnr=10)


def test_silence_gives_the_floor_and_full_scale_does_not_overflow():
    def function(x):
        return (MEL @ stft(x).abs().square()).clamp(min=1e-12).log()

    square_wave = (torch.arange(1024) // 4 % 2 * 65535 - 32768) / 32768
    extremes = torch.stack([torch.zeros(1024), square_wave])[:, None]
    build = compiled(function, torch.cat([extremes, voices(29)]), profile="int16")
    actual, expected = answers(build, function, extremes)
    torch.testing.assert_close(actual[0], expected[0], atol=0.01, rtol=0)
    torch.testing.assert_close(actual.amax((1, 2, 3)), expected.amax((1, 2, 3)), atol=0.05, rtol=0)


@pytest.mark.parametrize("name", ["log-mel", "three axes", "energy of a long window"])
def test_no_input_is_undefined_in_tosa(name):
    (tosa,) = compiled(FRONT_ENDS[name], voices(16), "tosa-int").tosa
    noise = torch.randint(-32768, 32768, (1, 1024), dtype=torch.int16)
    reference = ReferenceModel()
    try:
        for x in (noise, noise >> 7, noise >> 14, noise * 0 - 32768, (noise >> 15) ^ 32767):
            assert reference.run(tosa, [x.numpy()])
    finally:
        reference.close()


NORMS = {
    "layer": lambda x: F.layer_norm(x, [64], eps=1e-10),
    "unit length": lambda x: F.normalize(x, dim=-1),
    "gain control": lambda x: x / (x.std(-1, keepdim=True) + 1e-6),
}


def rows(count):
    """Each at its own level within 60 dB, and the first silent."""
    levels = 10 ** (-3 * torch.rand(count, 1, 12, 1))
    return (torch.randn(count, 1, 12, 64) * levels).index_fill(2, torch.tensor(0), 0)


@pytest.mark.parametrize(("name", "target"), list(zip(NORMS, [U55, U85, U55], strict=True)))
def test_norms_hold_over_sixty_decibels(name, target):
    assert decibels(*answers(compiled(NORMS[name], rows(32), target), NORMS[name], rows(8))) > 30


@pytest.mark.parametrize("function", [NORMS["layer"], lambda x: x[..., :2].softmax(-1)], ids=["norm", "softmax"])
def test_an_ordinary_range_costs_nothing(function):
    assert not passes_of(compiled(function, torch.randn(16, 1, 12, 64), "tosa-int")) & {
        "keep-dynamic-range",
        "widen-signals",
    }


@pytest.mark.parametrize("name", ["amplify-quiet-bands", "split-weights"])
def test_each_refinement_lowers_the_error(name, tmp_path):
    def function(x):
        return (stft(x).abs().square() + 1e-9).log()

    calibration, unseen, errors = voices(32), voices(8), []
    for profile in ("int16", without(tmp_path, name)):
        actual, expected = answers(compiled(function, calibration, "tosa-int", profile=profile), function, unseen)
        errors.append((actual - expected).abs().mean())
    assert errors[0] < 0.8 * errors[1]


def test_a_mask_keeps_the_quiet_octave_by_default():
    def denoise(x):
        spectrum = torch.stft(x, 64, 32, window=HANN, return_complex=True)
        return torch.istft(spectrum * ((spectrum.abs() + 1e-2).log() / 4).sigmoid(), 64, 32, window=HANN)

    sounds = answers(compiled(denoise, voices(32), U85), denoise, voices(8, quietest=0) / 8)
    assert decibels(*(torch.fft.rfft(y * torch.hann_window(1024))[..., 256:] for y in sounds)) > 25


def test_pcm_keeps_its_steps_and_other_data_does_not():
    def first_input(samples):
        (spec,) = compiled(lambda x: x.view(1, 16, 64).relu().mean(1), samples, "tosa-int").manifest.inputs
        return spec.dtype, spec.scale, spec.zero_point

    assert first_input(voices(8, quietest=-10)) == ("int16", 1 / 32768, 0)
    assert first_input(voices(8) * 0.9)[1] != 1 / 32768
    assert first_input((voices(8) * 127).round() / 128)[1] != 1 / 32768


def test_fine_tuning_keeps_the_wide_sum():
    actual, expected = answers(compiled(log_mel, voices(32), "tosa-int", qat_steps=3), log_mel, voices(8))
    assert (actual - expected).abs().mean() < 0.15


def test_a_front_end_compiles_without_data():
    build = armc.compile(Function(log_mel), (voices(1)[0],), target=U55)
    assert "keep-dynamic-range" in passes_of(build) and build.manifest.inputs[0].dtype == "int16"
