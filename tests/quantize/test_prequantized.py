"""Models that bring their own Q/DQ nodes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.backends.arm.quantizer.arm_quantizer import get_symmetric_a16w8_quantization_config
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import armc

OPS = torch.ops.quantized_decomposed
TARGET = "ethos-u85-256"
DATA = torch.randn(16, 1, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def rounded(x, scale, zero_point=0, low=-128, high=127, dtype=torch.int8):
    grid = (scale, zero_point, low, high, dtype)
    return OPS.dequantize_per_tensor(OPS.quantize_per_tensor(x, *grid), *grid)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Activations(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.LeakyReLU(0.1))
        self.second = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.SiLU())
        self.low = nn.Buffer(torch.linspace(-0.2, 0.0, 8).view(1, 8, 1, 1))
        self.high = nn.Buffer(torch.linspace(0.1, 0.5, 8).view(1, 8, 1, 1))

    def forward(self, x):
        return self.second(self.first(x)).clamp(self.low, self.high)


def classifier():
    features = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.Sigmoid()
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(72, 5))


def by_executorch(make, config):
    torch.manual_seed(0)
    model = make().eval()
    quantizer = EthosUQuantizer(EthosUCompileSpec(TARGET))
    quantizer.set_global(config)
    prepared = prepare_pt2e(torch.export.export(model, (DATA[0],)).module(check_guards=False), quantizer)
    for x in DATA:
        prepared(x * 0.7)  # so that the full samples saturate
    return model, torch.export.export(convert_pt2e(prepared), (DATA[0],))


def steps_off(build, module):
    """Each output element's distance from PyTorch's."""
    with torch.no_grad():
        expected = torch.stack([module(x) for x in DATA]).numpy()
    return np.abs(armc.run(build, DATA)["output_0"] - expected) / build.manifest.outputs[0].scale


@pytest.mark.parametrize(
    "options",
    [{"is_per_channel": True}, {"is_per_channel": False}, {"act_qmin": -127, "weight_qmin": -7, "weight_qmax": 7}],
)
@pytest.mark.parametrize("make", [Activations, classifier])
def test_executorchs_scales_and_numbers_are_kept(make, options):
    _, program = by_executorch(make, get_symmetric_quantization_config(**options))
    build = armc.compile(program, target=TARGET)
    quantizes = program.graph.find_nodes(op="call_function", target=OPS.quantize_per_tensor.default)
    for spec, node in ((build.manifest.inputs[0], quantizes[0]), (build.manifest.outputs[0], quantizes[-1])):
        assert (spec.scale, spec.zero_point) == pytest.approx(node.args[1:3])
    assert (build.manifest.quantization.route, build.manifest.quantization.data) == ("prequantized", "none")
    assert not any("were rounded" in note for note in build.manifest.notes)
    assert (steps_off(build, program.module()) < 0.01).mean() > 0.97


@pytest.mark.parametrize("make", [Activations, classifier])
def test_a_file_takes_no_more_cycles_than_post_training_quantization(make, tmp_path):
    model, program = by_executorch(make, get_symmetric_quantization_config())
    torch.export.save(program, tmp_path / "model.pt2")
    theirs = armc.compile(tmp_path / "model.pt2", target=TARGET).manifest
    ours = armc.compile(model, (DATA[0],), target=TARGET, calibration=DATA).manifest
    assert theirs.estimate.cycles <= 1.1 * ours.estimate.cycles


def test_sixteen_bit_activations_are_kept():
    _, program = by_executorch(classifier, get_symmetric_a16w8_quantization_config())
    build = armc.compile(program, target=TARGET)
    assert [spec.dtype for spec in (*build.manifest.inputs, *build.manifest.outputs)] == ["int16", "int16"]
    assert steps_off(build, program.module()).max() < 16


EXACT = {
    "narrow range": lambda x: rounded(rounded(x, 0.01, 0, -127) * 3, 0.021, 5, -100, 90),
    "unsigned": lambda x: rounded(rounded(x, 0.02, 120, 0, 255, torch.uint8).tanh(), 0.01, 128, 0, 255, torch.uint8),
    "two gains": lambda x: rounded(rounded(rounded(x, 0.02) * 0.1137, 0.03) * 9.1, 0.02),
    "two points in a row": lambda x: rounded(rounded(rounded(x, 0.02), 0.31), 0.017),
    "point inside a table": lambda x: rounded(rounded((y := rounded(x, 0.03)).sigmoid(), 0.2) * y, 0.017),
    "concatenation": lambda x: rounded(torch.cat([(y := rounded(x, 0.03)), rounded(y.relu(), 0.23)], 1), 0.019),
    "constant": lambda x: rounded(rounded(x, 0.03) - rounded(torch.linspace(-1, 2, 8), 0.37, 3), 0.043),
}


@pytest.mark.parametrize("case", EXACT)
def test_no_pass_folds_across_a_point(case):
    module = Function(EXACT[case])
    off = steps_off(armc.compile(module, (DATA[0],), target=TARGET), module)
    assert off.max() < 1.01
    assert (off < 0.01).mean() > 0.97


def test_tensors_inside_a_decomposition_are_calibrated():
    module = Function(lambda x: rounded(rounded(F.layer_norm(rounded(x, 0.03), [8]), 0.025).softmax(-1), 1 / 256, -128))
    build = armc.compile(module, (DATA[0],), target=TARGET, calibration=DATA)
    assert (build.manifest.quantization.data, build.manifest.inputs[0].scale) == ("calibration", pytest.approx(0.03))
    assert steps_off(build, module).mean() < 1
    assert armc.compile(module, (DATA[0],), target=TARGET).manifest.quantization.data == "random"


def test_state_is_stored_at_the_scale_that_reads_it():
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(1, 3, 8, 8))

        def forward(self, x):
            total = rounded(rounded(self.total, 0.11) + rounded(x, 0.03), 0.17)
            self.total.copy_(total)
            return total

    off = steps_off(armc.compile(Accumulator(), (DATA[0],), target=TARGET), Accumulator())
    assert off.mean() < 0.2


def test_float_weights_are_rounded_with_a_note():
    module = nn.Sequential(
        Function(lambda x: rounded(x, 0.03)), nn.Conv2d(3, 4, 1), Function(lambda x: rounded(x, 0.03))
    )
    build = armc.compile(module, (DATA[0],), target=TARGET)
    assert any(note.endswith("were rounded: 1.") for note in build.manifest.notes)
    assert steps_off(build, module).max() < 2.01


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: rounded(x, 1e-3, 900, -32768, 32767, torch.int16), "without a zero point"),
        (lambda x: OPS.quantize_per_tensor(x, 0.1, 0, -128, 127, torch.int8), "float result"),
    ],
)
def test_scales_that_cannot_be_kept_are_refused(function, reason):
    with pytest.raises(armc.UnsupportedError, match=reason):
        armc.compile(Function(function), (DATA[0],), target=TARGET)
