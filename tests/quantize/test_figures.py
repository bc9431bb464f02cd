"""The reported error is true, and there is none where the samples cannot support one."""

import pytest
import torch
from torch import nn

import armc

from .harness import Net, compare, compiled, decibels, mlp, rows, with_outputs

PLAIN = "disable: [widen-tensors, scale-features]"


@pytest.mark.parametrize(("outputs", "mean"), [(1, 40.0), (10, -12.0)])
def test_an_offset_is_no_signal(outputs, mean):
    x = torch.randn(512, 1, 16)
    build, ours, floats = compare(with_outputs(mlp(16, outputs), x, mean, 1.0), x, 256, profile=PLAIN)
    assert build.manifest.errors[0].sqnr == pytest.approx(decibels(ours, floats), abs=2)


def test_a_column_that_is_lost_fails_the_build_by_name():
    x = torch.randn(128, 1, 8)
    model = with_outputs(mlp(8, 3), x, [900.0, 800.0, 0.06], [100.0, 120.0, 0.01])
    with pytest.raises(armc.BudgetError, match=r"in output_0\[:, 2:3\], the best build reaches -?\d+\.\d dB"):
        compiled(model, x, PLAIN)
    found = armc.verify(compiled(model, x, PLAIN, min_sqnr=-99), model, rows(x), min_sqnr=10)
    assert [group.name for group in found.outputs[0].groups] == ["[:, 0:2]", "[:, 2:3]"] and found.missed


@pytest.mark.parametrize("last", [nn.Sigmoid(), nn.Softmax(-1), nn.ReLU()])
def test_a_class_that_stays_silent_is_no_part_of_its_own(last):
    x = torch.randn(128, 1, 8)
    model = nn.Sequential(
        with_outputs(mlp(8, 4), x, [1.0, 1.0, 1.0, -2.4 if isinstance(last, nn.ReLU) else -14.0], 1.0), last
    )
    assert compiled(model, x, PLAIN).manifest.errors[0].sqnr > 25


def test_indices_are_judged_by_agreement():
    model = Net(
        lambda self, x: (self.body(x).argmax(-1), self.body(x).topk(12).indices, self.body(x) > 0), body=mlp(16, 200)
    )
    build = compiled(model, torch.randn(64, 1, 16))
    assert all(error.sqnr is None and 80 < error.matches <= 100 for error in build.manifest.errors)


def test_a_decision_that_is_never_made_fails_the_build():
    model = Net(lambda _, x: (x - 1000).abs() < 0.1)
    with pytest.raises(armc.BudgetError, match="misses most of float's answers"):
        compiled(model, 1000 + torch.randn(64, 1, 16) + 20 * torch.eye(16)[0], PLAIN)


POOR_SAMPLES = {
    "all the same": lambda x: torch.zeros_like(x),
    "only 2 different": lambda x: x[:2],
    "only 3 different": lambda x: x[:3].repeat(16, 1, 1),
    "NaN": lambda x: x - 2,
}


@pytest.mark.parametrize("kind", POOR_SAMPLES)
def test_poor_samples_earn_a_note_and_no_figure(kind):
    model = Net(lambda self, x: self.body((x + 0.1).log()), body=mlp(16, 4))
    manifest = compiled(model, POOR_SAMPLES[kind](torch.rand(64, 1, 16))).manifest
    assert manifest.errors[0].sqnr is None and kind in " ".join(manifest.notes)


def test_samples_without_a_close_call_earn_a_note():
    x = torch.randn(64, 1, 8) * 0.1 + torch.tensor([1.0, -1.0]).repeat(32).view(-1, 1, 1)
    model = nn.Sequential(with_outputs(mlp(8, 1), x, 0.0, 15.0), nn.Sigmoid())
    assert "close call" in compiled(model, x).manifest.notes[0]
    assert not compiled(model, x * torch.rand(64, 1, 1)).manifest.notes


def test_made_up_samples_earn_no_figure():
    manifest = armc.compile(mlp(16, 4), (torch.randn(1, 16),), target="tosa-int").manifest
    assert (manifest.errors[0].sqnr, manifest.quantization.held_out) == (None, 0)


def test_two_held_out_numbers_earn_no_figure():
    manifest = compiled(mlp(16, 1), torch.randn(10, 1, 16)).manifest
    assert manifest.errors[0].sqnr is None and "Too few samples" in manifest.notes[0]


def test_features_that_never_vary_are_named():
    x = torch.randn(32, 1, 6) * torch.tensor([1, 1, 1, 0, 0, 0])
    assert "Input input[:, 3:6] is the same" in compiled(mlp(6, 4), x).manifest.notes[0]


def test_a_repeated_sample_is_not_held_out_from_itself():
    quantization = compiled(mlp(16, 4), torch.randn(16, 1, 16).repeat(4, 1, 1)).manifest.quantization
    assert (quantization.samples, quantization.held_out) == (12, 4)


def test_an_input_that_never_varies_is_named():
    model = Net(lambda self, x, gyro: self.body(torch.cat([x, gyro], -1)), body=mlp(19, 4))
    notes = compiled(model, (torch.randn(32, 1, 16), torch.zeros(32, 1, 3))).manifest.notes
    assert notes == ["Input inputs_1 is the same in all samples, so other values of it may be clipped."]
