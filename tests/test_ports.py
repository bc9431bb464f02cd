"""Inputs and outputs: features with scales of their own, and state that the caller holds."""

import numpy as np
import pytest
import torch
from torch import nn

import armc

MEAN, STD = torch.tensor([101325.0, 21.0, 0.0, 0.0]), torch.tensor([800.0, 4.0, 0.3, 0.3])


class Net(nn.Module):
    def __init__(self, forward, outputs=4):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, outputs))
        self.padded, self.cell = nn.Conv1d(4, 4, 3, padding=1), nn.GRUCell(4, 4)
        self.function = forward

    def forward(self, *inputs):
        return self.function(self, *inputs)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def worst_column(model, data, **options):
    """The build, and the SQNR of its worst output column on samples that it has not seen."""
    build = armc.compile(model, data[0], calibration=data[:96], **{"target": "ethos-u55"} | options)
    (ours,), floats = armc.run(build, data[96:]).values(), torch.stack([model(x) for x in data[96:]]).detach().double()
    ratios = floats.var(0) / (floats - torch.from_numpy(ours)).square().mean(0)
    return build, 10 * ratios.log10().min().item()


RAW = MEAN + STD * normal(160, 1, 4)
SCALED = {
    "an input": (lambda net, x: net.body((x - MEAN) / STD), RAW, "inputs"),
    "an input that is sliced": (
        lambda net, x: net.body(torch.cat([x[:, :1] / 800 - 126.5, x[:, 1:] - MEAN[1:]], 1)),
        RAW,
        "inputs",
    ),
    "an input before padding": (
        lambda net, x: net.padded((x - MEAN[:, None]) / STD[:, None]),
        MEAN[:, None] + STD[:, None] * normal(160, 1, 4, 6),
        "inputs",
    ),
    "columns of a layer": (lambda net, x: net.body(x) * STD + MEAN, normal(160, 1, 4), "outputs"),
    "an offset alone": (lambda net, x: net.body(x) + 3000, normal(160, 1, 4), "outputs"),
    "a concatenation": (lambda net, x: torch.cat([640 * net.body(x), x.sigmoid()], 1), normal(160, 1, 4), "outputs"),
    "fields after a table": (lambda net, x: (4 * net.body(x)).sigmoid() * STD, normal(160, 1, 4), "outputs"),
}


@pytest.mark.parametrize(("forward", "data", "role"), SCALED.values(), ids=SCALED)
def test_features_of_different_scale_get_their_own(forward, data, role):
    build, sqnr = worst_column(Net(forward), data)
    (spec,) = getattr(build.manifest, role)
    assert build.manifest.format == 2 and isinstance(spec.scale, list)
    assert np.asarray(spec.zero_point).dtype.kind == "i"
    assert sqnr > 22


def test_the_pte_applies_those_scales_with_float_io():
    build, sqnr = worst_column(Net(lambda net, x: net.body((x - MEAN) / STD) * STD + MEAN), RAW, io="float")
    assert build.manifest.inputs[0].dtype == "float32" and sqnr > 22


@pytest.mark.parametrize(
    "forward",
    [lambda net, x: net.body(x), lambda net, x: (30 * net.body(x)).softmax(1), lambda net, x: net.body(x).relu()],
    ids=["logits", "probabilities", "rectified"],
)
def test_classes_keep_one_scale(forward):
    data = normal(32, 1, 4)
    assert armc.compile(Net(forward, 100), data[0], target="tosa-int", calibration=data).manifest.format == 1


def recurrent(net, x, h):
    return net.body(h := net.cell(x, h)), h


def compiled(forward, second, **options):
    data = [normal(64, 1, 4), second]
    return armc.compile(Net(forward), tuple(x[0] for x in data), target="tosa-int", calibration=data, **options)


@pytest.mark.parametrize("state", [(), "inputs_1:output_1", "1:1"])
def test_state_is_calibrated_on_what_is_fed_back(state):
    build = compiled(recurrent, torch.zeros(64, 1, 4), state=state)
    given, returned = build.manifest.inputs[1], build.manifest.outputs[1]
    assert (given.scale, given.zero_point) == (returned.scale, returned.zero_point)
    assert given.scale * np.iinfo(given.dtype).max > 0.3
    assert any("--state inputs_1:output_1" in note for note in build.manifest.notes) == (not state)


def test_state_can_be_denied():
    build = compiled(recurrent, 0.4 * normal(64, 1, 4, seed=1), state="none")
    assert build.manifest.inputs[1].scale != build.manifest.outputs[1].scale


@pytest.mark.parametrize(
    ("state", "message"),
    [("h", "INPUT:OUTPUT"), ("input_1:1", "did you mean 'inputs_1'"), ("1:7", "no output"), (["1:1", "0:1"], "twice")],
)
def test_a_wrong_declaration_is_explained(state, message):
    with pytest.raises(armc.InputError, match=message):
        compiled(recurrent, torch.zeros(64, 1, 4), state=state)
