"""What post-training quantization does by default, on models built to have each weakness."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armc
from armc.errors import BudgetError
from armc.tosa.flatbuffer import deserialize

from .harness import AS_IF_LARGE


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(*self.layers, x)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def measure(tmp_path):
    """Compiles a model, and gives the build and its SQNR on new samples."""

    def measure(model, shape, profile="{}", draw=torch.randn, target="tosa-int", **options):
        torch.manual_seed(1)
        fitted, unseen = ([(draw(shape),) for _ in range(32)] for _ in range(2))
        (tmp_path / "profile.yaml").write_text(profile)
        options |= {"target": target, "calibration": fitted, "profile": tmp_path / "profile.yaml"}
        build = armc.compile(model.eval(), fitted[0], **options)
        expected = np.stack([model(*sample).numpy() for sample in unseen])
        errors = armc.run(build, unseen)["output_0"] - expected
        return build, 10 * np.log10((expected**2).sum() / (errors**2).sum())

    return measure


def applied(build):
    return {entry.name for entry in build.manifest.passes}


def uneven_channels(activation, decades=1.5):
    first, second, gains = nn.Linear(16, 32), nn.Linear(32, 16), torch.logspace(-decades, 0, 32)
    first.weight.mul_(gains[:, None]), first.bias.mul_(gains), second.weight.div_(gains)
    return nn.Sequential(first, activation, second)


def uneven_pieces():
    def forward(loud, quiet, last, x):
        piece = quiet(x) / 20
        return last(torch.cat([F.silu(loud(x)), piece], -1)) + piece.sin()

    last = nn.Linear(32, 16)
    last.weight[:, 16:] *= 20
    return Net(forward, *linears(2, 16), last)


def linears(count, width):
    return [nn.Linear(width, width) for _ in range(count)]


def loud_channel():
    def forward(first, second, third, x):
        x = first(x)
        return third(F.rms_norm(x + second(F.rms_norm(x, [64])), [64]))

    first, second, third = linears(3, 64)
    first.bias[0] = 40
    for layer in (second, third):
        layer.weight[:, 0], layer.bias[:] = 0, 0
    return Net(forward, first, second, third)


@pytest.mark.parametrize(
    ("name", "make", "width"),
    [
        ("equalize-channels", lambda: uneven_channels(nn.ReLU()), 16),
        ("balance-concatenations", uneven_pieces, 16),
        ("rotate-streams", loud_channel, 64),
    ],
)
def test_a_free_remedy_gains_accuracy(measure, name, make, width):
    model = make()
    build, sqnr = measure(model, (8, width), "disable: [widen-tensors]")
    assert name in applied(build)
    assert sqnr > measure(model, (8, width), f"disable: [widen-tensors, {name}]")[1] + 5


@pytest.mark.parametrize("target", ["tosa-int", "ethos-u55", "ethos-u85"])
def test_quiet_channels_before_a_table_get_their_own_scale(measure, target):
    expand, depthwise, project = nn.Conv2d(8, 64, 1), nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Conv2d(64, 8, 1)
    gains = torch.logspace(-1.5, 0.5, 64)[torch.randperm(64)]
    expand.weight.mul_(gains.view(-1, 1, 1, 1)), expand.bias.mul_(gains), depthwise.bias.mul_(gains)
    project.weight.div_(gains.view(-1, 1, 1))
    model = nn.Sequential(expand, nn.SiLU(), depthwise, nn.Hardswish(), project)
    build, sqnr = measure(model, (1, 8, 16, 16), "disable: [widen-tensors]", target=target)
    assert "split-by-range" in applied(build)
    whole = measure(
        model, (1, 8, 16, 16), "disable: [widen-tensors, split-by-range, coarsen-weights]", target=target, min_sqnr=0
    )
    assert sqnr > whole[1] + 10


def test_channels_are_not_split_where_that_would_crush_the_next_layers_weights(measure):
    expand, project = nn.Linear(32, 256), nn.Linear(256, 32)
    expand.weight[:16] *= 200
    expand.bias[:16] = -350  # so they fire seldom, as a transformer's outliers do
    build, _ = measure(nn.Sequential(expand, nn.GELU(), project), (64, 32), min_sqnr=0)
    assert "split-by-range" not in applied(build)


def test_the_tensors_that_cause_the_error_get_16_bits(measure):
    model = nn.Sequential(uneven_channels(nn.Tanh(), 3), nn.ReLU(), nn.Linear(16, 16))
    build, sqnr = measure(model, (8, 16), AS_IF_LARGE)
    assert {name.partition(":")[0] for name in build.manifest.quantization.wide_tensors} == {"0.0", "0.1"}
    assert sqnr > measure(model, (8, 16), "disable: [widen-tensors]", min_sqnr=-9)[1] + 5


def test_a_profile_sets_precision_by_module(measure):
    model = nn.Sequential(*linears(2, 16), nn.Tanh(), nn.Linear(16, 16))
    build, _ = measure(model, (8, 16), "quantization: {precision: {'2': 16}}")
    assert "2:0" in build.manifest.quantization.wide_tensors
    assert not measure(model, (8, 16), AS_IF_LARGE)[0].manifest.quantization.wide_tensors


def test_a_loud_row_does_not_silence_the_norm_of_the_others(measure):
    def draw(shape):
        x = torch.randn(shape)
        x[0, 0] = 300
        return x

    assert measure(nn.LayerNorm(256), (8, 256), "quantization: {activations: 16}", draw)[1] > 30


def test_a_16_bit_table_does_not_err_to_one_side(measure):
    def draw(shape):
        return torch.cat([torch.tensor([[100.0]]), torch.rand(1, shape[1] - 1) * 2 - 1], 1)

    model = Net(lambda x: F.silu(x)[:, 1:].mean(1) + F.silu(x)[:, :1] * 1e-4)
    assert measure(model, (1, 512), "quantization: {activations: 16}", draw)[1] > 28


def test_pixels_keep_their_own_steps(measure):
    build, _ = measure(nn.Conv2d(3, 8, 3), (1, 3, 8, 8), draw=lambda shape: torch.randint(10, 240, shape) / 255)
    (spec,) = build.manifest.inputs
    assert (spec.scale, spec.zero_point) == (pytest.approx(1 / 255), -128)


def test_scores_survive_beside_boxes():
    model = Net(lambda a, b, x: torch.cat([a(x).sigmoid() * 320, b(x).sigmoid()], -1), *linears(2, 16))
    samples = [(torch.randn(8, 16),) for _ in range(48)]
    build = armc.compile(model, samples[0], target="ethos-u55", calibration=samples[:32])
    errors = armc.run(build, samples[32:])["output_0"] - np.stack([model(x).numpy() for (x,) in samples[32:]])
    assert abs(errors[..., 16:]).max() < 0.05


def smooth(shape):
    return F.avg_pool2d(torch.randn(shape), 5, 1, 2)


def convolutions():
    return nn.Sequential(nn.Conv2d(4, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1))


def test_compensated_rounding_buys_coarser_weights(measure):
    builds = [
        measure(convolutions(), (1, 4, 12, 12), profile, smooth, "ethos-u55")[0].manifest.quantization
        for profile in ("{}", "disable: [compensate-rounding]")
    ]
    assert builds[0].weight_bits < builds[1].weight_bits - 0.5


def test_the_dial_trades_accuracy_for_flash_and_says_what_is_reachable(measure):
    model, shape = convolutions(), (1, 4, 12, 12)
    (coarse, low), (fine, high) = (measure(model, shape, target="ethos-u55", min_sqnr=sqnr) for sqnr in (20, 36))
    assert 19 < low < 25 and high > 35
    assert coarse.manifest.quantization.weight_bits < fine.manifest.quantization.weight_bits - 2
    assert coarse.manifest.estimate.flash < fine.manifest.estimate.flash
    with pytest.raises(BudgetError, match=r"reaches [34]\d\.\d dB against float, and 80 dB are needed"):
        measure(model, shape, target="ethos-u55", min_sqnr=80)


def test_noise_is_never_a_success(measure):
    with pytest.raises(BudgetError, match="6 dB are needed"):
        measure(Net(lambda x: (x * 1000).sin()), (8, 16))


@pytest.mark.parametrize("steps", [0, 20])
def test_a_model_that_is_already_pruned_keeps_its_zeros(measure, steps):
    model = convolutions()
    model[2].weight[::2, 1::2] = model[2].weight[1::2, ::2] = 0
    build, _ = measure(model, (1, 4, 8, 8), draw=smooth, qat_steps=steps)
    weight = [value for value in deserialize(build.tosa[0]).operators() if value.op == "CONV2D"][-1].inputs[1].data
    assert weight.reshape(-1, 4).count_nonzero(1).max() == 2


def test_pruning_leaves_two_zeros_in_four_and_saves_cycles(measure):
    model, options = (
        convolutions(),
        {"target": "ethos-u85", "memory_mode": "Shared_Sram", "draw": smooth},
    )
    pruned, sqnr = measure(model, (1, 4, 16, 16), "quantization: {min_sqnr: 12}", **options)
    dense, _ = measure(model, (1, 4, 16, 16), "{quantization: {min_sqnr: 12}, disable: [prune-weights]}", **options)
    weight = [value for value in deserialize(pruned.tosa[0]).operators() if value.op == "CONV2D"][-1].inputs[1].data
    assert "prune-weights" in applied(pruned) and sqnr > 11
    assert weight.reshape(-1, 4).count_nonzero(1).max() == 2
    assert pruned.manifest.estimate.cycles < 0.7 * dense.manifest.estimate.cycles
