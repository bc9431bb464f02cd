"""`armc.Quantizer` in torchao's PT2E, on a user's own export."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import armc

from .harness import Net, answers, decibels, in_float

TARGET = "ethos-u55-128"


def convolutions(norm=nn.Identity):
    stem = nn.Conv2d(3, 16, 3), norm(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.SiLU(), nn.Dropout(0.1)
    return nn.Sequential(*stem, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64, 4))


def branches():
    def forward(self, x):
        y = torch.cat([self.left(x).relu(), self.right(x)], 1)
        return (y + self.mix(y)).mean((2, 3))

    return Net(forward, left=nn.Conv2d(3, 8, 3), right=nn.Conv2d(3, 8, 3), mix=nn.Conv2d(16, 16, 1))


def attention():
    def forward(self, x):
        return F.scaled_dot_product_attention(*self.project(self.norm(x)).chunk(3, -1), is_causal=True)

    return Net(forward, norm=nn.LayerNorm(8), project=nn.Linear(8, 24))


def remembering():
    def forward(self, x):
        self.memory.copy_(0.5 * self.memory + self.conv(x).detach())
        return self.memory.tanh()

    model = Net(forward, conv=nn.Conv2d(3, 4, 3))
    model.memory = nn.Buffer(torch.zeros(1, 4, 6, 6))
    return model


def exported(model, x, **options):
    return torch.export.export(copy.deepcopy(model), (x.clone(),), **options).module()


@pytest.mark.parametrize("make", [convolutions, branches, remembering])
def test_with_calibration_the_build_has_the_integers_of_a_compile(make):
    model, x = make().eval(), torch.randn(48, 1, 3, 8, 8)
    direct = armc.compile(model, (x[0],), target=TARGET, calibration=x[:32])
    converted = convert_pt2e(prepare_pt2e(exported(model, x[0]), armc.Quantizer(TARGET, x[:32])))
    build = armc.compile(converted, (x[0],), target=TARGET, calibration=x[:32])
    assert (
        build.manifest.quantization.route == "prequantized"
        and build.manifest.inputs[0].scale == direct.manifest.inputs[0].scale
    )
    assert torch.equal(answers(build, x[32:])[0], answers(direct, x[32:])[0])


@pytest.mark.parametrize("make", [lambda: convolutions(nn.BatchNorm2d), branches, attention, remembering])
def test_without_calibration_observers_take_the_ranges(make):
    model, x = make().eval(), 5 * torch.randn(48, 1, 3, 8, 8)
    prepared = prepare_pt2e(exported(model, x[0]), armc.Quantizer(TARGET))
    in_float(prepared, x[:32])
    build = armc.compile(convert_pt2e(prepared), (x[0],), target=TARGET)
    assert build.manifest.quantization.data == "none" and not any("rounded" in note for note in build.manifest.notes)
    assert decibels(answers(build, x[32:])[0][8:], in_float(model, x[32:])[0][8:]) > 18


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_model_is_trained_in_batches_and_compiled_for_one_sample(is_calibrated):
    model, x = convolutions(nn.BatchNorm2d).train(), torch.randn(64, 3, 8, 8)
    wanted = convolutions().eval()(x).detach()
    module = exported(model, x[:4], dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    prepared = prepare_qat_pt2e(module, armc.Quantizer(TARGET, x[:, None] if is_calibrated else None))
    before, optimizer = decibels(prepared(x).detach(), wanted), torch.optim.Adam(prepared.parameters(), 2e-3)
    for _ in range(60):
        optimizer.zero_grad()
        F.mse_loss(prepared(x), wanted).backward()
        optimizer.step()
    build = armc.compile(convert_pt2e(prepared), (x[:1],), target=TARGET)
    assert decibels(answers(build, x[:, None])[0][:, 0], wanted) > before + 10
    assert {"0", "3", "8"} <= {layer.module for layer in build.manifest.layers}


def test_the_module_is_called_as_the_export_is():
    class Structured(nn.Module):
        def forward(self, pair, *, gain):
            return {"sum": (pair[0] + pair[1]) * gain, "rest": (None, pair[0].sigmoid())}

    a, b = torch.randn(2, 4, 8)
    prepared = prepare_pt2e(
        torch.export.export(Structured(), ([a, b],), {"gain": 2.0}).module(), armc.Quantizer(TARGET)
    )
    torch.testing.assert_close(prepared([a, b], gain=2.0), Structured()([a, b], gain=2.0), atol=0.1, rtol=0)


def test_what_cannot_be_quantized_is_refused():
    with pytest.raises(armc.InputError, match="float"):
        armc.Quantizer("tosa-fp")
    with pytest.raises(armc.UnsupportedError, match="cummax"):
        prepare_pt2e(exported(Net(lambda _, x: x.cummax(1).values), torch.randn(1, 8)), armc.Quantizer(TARGET))
    module = exported(nn.Linear(8, 8), torch.randn(2, 4, 8), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    with pytest.raises(armc.InputError, match="first axis"):
        prepare_pt2e(module, armc.Quantizer(TARGET))
