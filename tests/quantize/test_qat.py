"""Quantization-aware training, in the user's loop and by --qat-steps."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_structure

import armc

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
TARGET = "ethos-u55-128"
DATA = torch.randn(16, 1, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Activations(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.LeakyReLU(0.1))
        self.second = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.SiLU())
        self.low = nn.Buffer(torch.linspace(-0.2, 0.0, 8).view(1, 8, 1, 1))
        self.high = nn.Buffer(torch.linspace(0.1, 0.5, 8).view(1, 8, 1, 1))

    def forward(self, x):
        return self.second(self.first(x)).clamp(self.low, self.high)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return x * self.gain.reshape(1, 3, 1, 1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project, self.slope = nn.LayerNorm(8), nn.Linear(8, 24), nn.PReLU()

    def forward(self, x):
        return self.slope(F.scaled_dot_product_attention(*self.project(self.norm(x)).chunk(3, -1), is_causal=True))


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.history = nn.Conv2d(3, 4, (1, 3)), nn.Buffer(torch.zeros(1, 3, 8, 2))

    def forward(self, x):
        window = torch.cat((self.history, x), 3)
        self.history.copy_(window[..., -2:].detach())
        return self.filter(window)


def prepare(model, **options):
    return armc.prepare_qat(model, (DATA[0],), **{"target": TARGET, "calibration": DATA} | options)


def train(module, inputs, loss, steps, rate):
    optimizer = torch.optim.Adam(module.train().parameters(), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(module(inputs)).backward()
        optimizer.step()
    return module.eval()


def sqnr(expected, actual):
    return 10 * np.log10(np.square(expected).sum() / (np.square(expected - actual).sum() + 1e-30))


@pytest.mark.parametrize("make", [Activations, Attention, Streaming])
def test_the_build_computes_what_was_trained(make, tmp_path):
    module = prepare(make())
    before = {name: parameter.clone() for name, parameter in module.named_parameters()}
    train(module, DATA[:, 0], lambda y: (y - 0.1).square().mean(), 5, 1e-3)
    assert not [
        name for name, p in module.named_parameters() if "_rounding" not in name and torch.equal(p, before[name])
    ]
    torch.export.save(module.export(), tmp_path / "trained.pt2")
    build = armc.compile(tmp_path / "trained.pt2", target=TARGET)
    assert (build.manifest.quantization.route, build.manifest.quantization.data) == ("qat", "none")
    assert not any("were rounded" in note for note in build.manifest.notes)
    assert sqnr(module(DATA[:, 0]).detach().numpy(), armc.run(build, DATA)["output_0"][:, 0]) > (
        38 if make is Attention else 50
    )


def test_the_32_bit_squares_of_a_norm_survive_training():
    model, data = nn.LayerNorm(64), torch.randn(16, 8, 64)
    data[:, 0, 0] = 300
    module = armc.prepare_qat(model, (data[0],), target=TARGET, calibration=data, profile="int16")
    train(module, data[0], lambda y: y.square().mean(), 2, 1e-4)
    build = armc.compile(module, target=TARGET)
    assert sqnr(model(data).detach().numpy(), armc.run(build, data)["output_0"]) > 30


@pytest.mark.parametrize("profile", [None, "int16"])
def test_training_starts_from_post_training_quantization(profile):
    model = Activations().eval()
    model.first[1].bias.data.normal_()
    plain = armc.compile(model, (DATA[0],), target=TARGET, calibration=DATA, profile=profile)
    untrained = armc.compile(prepare(model, profile=profile), (DATA[0],), target=TARGET)
    assert untrained.manifest.estimate.cycles == pytest.approx(plain.manifest.estimate.cycles, rel=0.02)
    assert [layer.module for layer in untrained.manifest.layers] == [layer.module for layer in plain.manifest.layers]
    expected = model(DATA[:, 0]).detach().numpy()
    first, second = (sqnr(expected, armc.run(build, DATA)["output_0"][:, 0]) for build in (plain, untrained))
    assert first > 28
    assert second == pytest.approx(first, abs=1)


def test_a_gain_that_starts_at_one_is_learned():
    wanted = DATA[:, 0] * torch.tensor([0.5, 1.0, 1.6]).view(3, 1, 1)
    module = train(prepare(Gain()), DATA[:, 0], lambda y: F.mse_loss(y, wanted), 150, 0.02)
    build = armc.compile(module, (DATA[0],), target=TARGET)
    assert sqnr(wanted.numpy(), armc.run(build, DATA)["output_0"][:, 0]) > 30


def test_a_slope_inside_a_table_is_learned():
    module = train(prepare(nn.PReLU()), DATA[:, 0], lambda y: F.mse_loss(y, DATA[:, 0].relu()), 60, 0.01)
    build = armc.compile(module, (DATA[0],), target=TARGET)
    assert sqnr(DATA.relu().numpy(), armc.run(build, DATA)["output_0"]) > 28


def test_only_the_models_own_parameters_are_trained():
    model = Activations()
    model.second.requires_grad_(False)
    trained = {name for name, parameter in prepare(model).named_parameters() if "_rounding" not in name}
    assert trained == {"network.layers.first.0.conv2d_0.weight", "network.layers.first.0.conv2d_0.bias"}


def test_a_bias_from_batch_norm_is_quantized():
    program = prepare(nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4))).export()
    (convolution,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.conv2d.default)
    bias = convolution.args[2]
    assert bias.target is torch.ops.quantized_decomposed.dequantize_per_channel.default
    assert bias.args[6] is torch.int32


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 6, batch_first=True)

    def forward(self, frames, *, hidden, gain=1.0):
        sequence, hidden = self.gru(frames, hidden)
        return {"sequence": sequence * gain, "rest": (None, hidden)}


@pytest.mark.parametrize(("example", "batch"), [(1, 1), (1, 5), (2, 1), (2, 5)])
def test_the_module_is_called_like_the_model_at_any_batch_size(example, batch):
    model = Recurrent()
    keywords = {"hidden": torch.randn(1, example, 6), "gain": 2.0}
    options = {"example_kwargs": keywords, "target": TARGET, "profile": "int16"}
    module = armc.prepare_qat(model, (torch.randn(example, 3, 4),), **options)
    weights = [parameter for parameter in module.parameters() if parameter.dim() == 2]
    assert sum(map(torch.numel, weights)) == 3 * 6 * (4 + 6)  # the steps share them
    call = {"gain": 2.0, "hidden": torch.randn(1, batch, 6) / 3, "frames": torch.randn(batch, 3, 4) / 3}
    expected, actual = model(**call), module(**call)
    assert tree_structure(actual) == tree_structure(expected)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0)
    with pytest.raises(armc.InputError, match="fixed at 2"):
        module(**call | {"gain": 3.0})
    with pytest.raises(armc.InputError, match="Only the batch size"):
        module(**call | {"frames": torch.randn(batch, 7, 4)})


def test_a_state_dict_resumes_whatever_the_new_module_was_calibrated_on(tmp_path):
    first = train(prepare(Activations(), profile="int16"), DATA[:, 0], torch.sum, 2, 1e-3)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    state, second = torch.load(tmp_path / "state.pt"), prepare(Activations(), calibration=DATA * 3)
    second.load_state_dict(state)
    assert torch.equal(second(DATA[:, 0]), first(DATA[:, 0]))
    with pytest.raises(armc.InputError, match="format 2"):
        second.load_state_dict(state | {"armc_qat_format": torch.tensor(2)})


def test_the_keys_of_format_1_stay():
    roundings = ["input_0.output", "0.conv2d_0.weight", "0.conv2d_0.bias", "0.conv2d_0.output", "2.silu_0.output"]
    keys = {f"{name}_rounding.{field}" for name in roundings for field in ("scale", "zero_point", "_extra_state")}
    keys |= {f"{name}_rounding.log_stretch" for name in roundings if not name.endswith("bias")}
    keys |= {"0.conv2d_0.weight", "0.conv2d_0.bias"}
    module = prepare(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU()))
    assert set(module.state_dict()) == {"armc_qat_format", *(f"network.layers.{key}" for key in keys)}


def test_fine_tuning_is_deterministic_and_never_worse():
    options = {"example_inputs": (DATA[0],), "target": TARGET, "calibration": DATA}
    model = Activations()
    plain, once, twice = (armc.compile(model, qat_steps=steps, **options).manifest for steps in (0, 12, 12))
    assert once == twice
    assert once.errors[0].sqnr >= plain.errors[0].sqnr
    assert (once.quantization.route == "qat") == (once.sha256 != plain.sha256)
    with pytest.raises(armc.InputError, match="at least 8 samples"):
        armc.compile(model, qat_steps=5, **options | {"calibration": DATA[:4]})


@pytest.fixture(scope="module")
def coarse():
    """Options at which post-training quantization loses accuracy on the example, and that accuracy."""
    options = {"target": TARGET, "calibration": DIGITS / "calibration.npz", "min_sqnr": 0}
    accuracy = digits_accuracy(armc.compile(DIGITS / "model.py", **options))
    assert accuracy < 0.96  # float has 0.994
    return options, accuracy


def digits_accuracy(build):
    answers = armc.run(build, DIGITS / "test.npz")["output_0"][:, 0].argmax(1)
    return (answers == np.load(DIGITS / "labels.npy")).mean()


def test_fine_tuning_wins_back_what_coarse_weights_lose(coarse):
    options, before = coarse
    build = armc.compile(DIGITS / "model.py", qat_steps=300, **options)
    assert build.manifest.quantization.route == "qat"
    assert digits_accuracy(build) > before + 0.02


def test_the_users_loop_wins_back_what_coarse_weights_lose(coarse):
    options, before = coarse
    model = runpy.run_path(str(DIGITS / "model.py"))["model"]()
    images = torch.from_numpy(np.load(DIGITS / "calibration.npz")["image"])[:, 0]
    wanted = model(images).detach()
    module = train(armc.prepare_qat(model, images[:1], **options), images, lambda y: F.mse_loss(y, wanted), 100, 3e-3)
    assert digits_accuracy(armc.compile(module, images[:1], target=TARGET)) > before + 0.01
