"""Under default settings the answers are right, whatever the outputs hold and however odd the inputs are."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .harness import AS_IF_LARGE, Net, answers, compare, compiled, decibels, in_float, mlp, with_outputs


def test_an_output_with_a_large_offset_still_varies():
    x = torch.randn(256, 1, 8)
    model = Net(lambda self, x: self.body(x).tanh() + 300, body=mlp(8, 1))
    assert decibels(*compare(model, x)[1:]) > 20


def test_an_offset_inside_the_model_does_not_drown_the_signal():
    x = torch.randn(256, 1, 8)
    model = Net(lambda self, x: (self.body(x).relu() / 50).log(), body=with_outputs(mlp(8, 4), x, 50.0, 0.5))
    assert decibels(*compare(model, x)[1:]) > 20


@pytest.mark.parametrize("last", [nn.Identity(), nn.ReLU(), nn.Softplus()])
def test_a_small_column_survives_beside_a_large_one(last):
    x = torch.randn(256, 1, 8)
    _, ours, floats = compare(nn.Sequential(with_outputs(mlp(8, 2), x, [900.0, 8.0], [100.0, 1.0]), last), x)
    assert min(decibels(ours[..., column], floats[..., column]) for column in range(2)) > 20


def written_in_place(y):
    y = y.clone()
    y[..., :4] = (y[..., :4] * 2) ** 2 * 80
    return y


@pytest.mark.parametrize(
    ("decode", "scores"),
    [
        (written_in_place, slice(4, None)),
        (lambda y: torch.cat([y[..., :4] * 320, y[..., 4:]], -1), slice(4, None)),
        (lambda y: (y.reshape(1, 4, 3) * torch.tensor([320.0, 240.0, 1.0])).flatten(1), slice(2, None, 3)),
        (lambda y: torch.stack([y[..., :6] * 320, y[..., 6:]], -1).flatten(1), slice(1, None, 2)),
    ],
    ids=["in place", "concatenated", "by a constant", "stacked"],
)
def test_scores_survive_beside_coordinates(decode, scores):
    model = Net(lambda self, x: decode((4 * self.body(x)).sigmoid()), body=mlp(16, 12))
    build, ours, floats = compare(model, torch.randn(256, 1, 16))
    assert 20 < decibels(ours[..., scores], floats[..., scores]) > build.manifest.errors[0].sqnr - 3


def test_a_small_anchor_keeps_its_size():
    anchors = torch.tensor([[4.0], [16.0], [64.0], [400.0]])
    model = Net(lambda self, x: self.body(x).reshape(1, 4, 2).exp() * anchors, body=mlp(16, 8))
    _, ours, floats = compare(model, torch.randn(256, 1, 16))
    assert ((ours - floats).abs() / floats)[:, :, 0].mean() < 0.05


@pytest.mark.parametrize("events", [[3], [50, 151, 203], range(7, 300, 100)])
def test_a_rare_alarm_is_neither_clipped_nor_refused(events):
    x, model = torch.randn(600, 1, 8) * 0.3, nn.Sequential(*mlp(8, 1), nn.Sigmoid())
    x[list(events)] += 2
    x[300::30] += 1.8
    with torch.no_grad():
        model[0].weight.abs_(), model[2].weight.abs_()
    with_outputs(model[:3], x, -9.0, 2.0)
    _, ours, floats = compare(model, x, 300)
    assert floats.max() > 0.9 and (ours - floats).abs().max() < 0.1


def attention(masked):
    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, -1)
        return masked(q @ k.mT / 2, mask).softmax(-1) @ v

    return Net(forward, qkv=nn.Linear(16, 48))


@pytest.mark.parametrize(
    ("masked", "code"),
    [
        (torch.add, -1e4),
        (torch.add, -100.0),
        (torch.add, -1e9),
        (lambda logits, mask: logits + mask * -1e4, 1.0),
        (lambda logits, mask: logits - mask * 1e4, 1.0),
        (lambda logits, mask: logits.masked_fill(mask > 0.5, -500), 1.0),
    ],
)
def test_an_attention_mask_does_not_set_the_scale_of_the_logits(masked, code):
    mask = (torch.arange(8) >= torch.randint(3, 9, (96, 1, 1, 1))) * code
    _, ours, floats = compare(attention(masked), (torch.randn(96, 1, 8, 16), mask), 64)
    assert decibels(ours, floats) > 28


@pytest.mark.parametrize(
    ("cleaned", "code"),
    [
        (lambda x: x.where(x != -999, 0), -999),
        (lambda x: x.masked_fill(x < -9000, 0), -99999),
        (lambda x: x * (x < 60000), 65535),
    ],
)
def test_a_code_for_missing_values_does_not_drown_the_input(cleaned, code):
    model, x = Net(lambda self, x: self.body(cleaned(x)), body=mlp(8, 4)), torch.randn(256, 1, 8)
    assert decibels(*compare(model, x.masked_fill(torch.rand_like(x) < 0.1, code))[1:]) > 25


def test_far_values_that_matter_are_not_saturated():
    x = torch.randn(256, 1, 8)
    assert decibels(*compare(mlp(8, 4), x.masked_fill(torch.rand_like(x) < 0.1, -999))[1:]) > 25


@pytest.mark.parametrize("logarithm", [torch.log, lambda p: (p + 1e-8).log(), lambda p: p.clamp(min=1e-7).log()])
def test_the_logarithm_of_a_softmax_keeps_small_probabilities(logarithm):
    x = torch.randn(256, 1, 16)
    model = Net(lambda self, x: logarithm(self.body(x).softmax(-1)), body=with_outputs(mlp(16, 10), x, 0.0, 3.0))
    assert decibels(*compare(model, x)[1:]) > 28


def test_a_tie_in_a_softmax_is_right_though_no_sample_had_one():
    x = 12 * torch.eye(3).repeat(16, 1)[:, None] + torch.randn(48, 1, 3)
    (ours,) = answers(compiled(nn.Softmax(-1), x), torch.full([1, 1, 3], 5.0))
    assert (ours - 1 / 3).abs().max() < 0.01


def test_an_error_ahead_of_a_logarithm_is_judged_after_it():
    model = Net(lambda self, x: self.head(x.log()), head=mlp(16, 4, width=128))
    build, ours, floats = compare(model, 10 ** (-4 * torch.rand(256, 1, 16)))
    assert build.manifest.inputs[0].dtype == "int16" and decibels(ours, floats) > 20


@pytest.mark.parametrize("classes", [80, 1000])
def test_a_class_index_in_a_float_output_comes_back_whole(classes):
    def forward(self, x):
        score, index = self.body(x).max(-1, keepdim=True)
        return torch.cat([score, index.float()], -1)

    _, ours, floats = compare(Net(forward, body=mlp(16, classes)), torch.randn(256, 1, 16))
    assert (ours[..., 1] == floats[..., 1]).float().mean() > 0.85
    assert decibels(ours[..., 0], floats[..., 0]) > 20


def test_a_label_from_a_table_of_floats_comes_back_whole():
    labels = 7.0 * torch.randperm(10)
    model = Net(lambda self, x: torch.cat([labels[self.body(x).argmax(-1)], self.body(x)[0]]), body=mlp(16, 10))
    _, ours, floats = compare(model, torch.randn(256, 1, 16))
    assert (ours[:, 0] == floats[:, 0]).float().mean() > 0.9


def test_a_peak_that_the_model_looks_for_is_not_clipped():
    model = Net(lambda self, x: self.filter(x).abs().amax(-1), filter=nn.Conv1d(1, 4, 3))
    x = torch.randn(64, 1, 1, 20000)
    x[..., 100] = 6 + 6 * torch.rand(64, 1, 1)
    assert decibels(*compare(model, x, 32, profile="disable: [widen-tensors]")[1:]) > 22


def test_tokens_that_the_samples_lack_are_not_clipped():
    model, tokens = nn.Sequential(nn.Embedding(200, 8), mlp(8, 4)), torch.randint(150, (256, 1, 4))
    model[0].weight.data[150:] *= 3
    tokens[128:] += 50
    assert decibels(*compare(model, tokens)[1:]) > 25


@pytest.mark.parametrize("period", [2, 4, 8])
def test_samples_that_take_their_classes_in_turn_calibrate_them_all(period):
    x = torch.randn(512, 1, 16)
    x[period - 1 :: period] *= 4
    assert decibels(*compare(mlp(16, 4), x, 384)[1:]) > 25


@pytest.mark.parametrize("clamp", [lambda x: x.clamp(min=-0.5), F.relu6, lambda x: x.clamp(-8, 0.25)])
def test_equalizing_does_not_push_a_channel_into_a_clamp(clamp):
    def forward(self, x):
        return self.last(torch.cat([clamp(self.quiet(x)), self.loud(x)], -1))

    model = Net(forward, quiet=nn.Linear(8, 8), loud=nn.Linear(8, 8), last=nn.Linear(16, 4))
    with torch.no_grad():
        model.quiet.weight[0] *= 10
        model.loud.weight *= 30
        model.last.weight[:, 8:] /= 30
    assert decibels(*compare(model, torch.randn(256, 1, 8), profile="quantization: {activations: 16}")[1:]) > 30


def plain_int8(model, samples):
    """A Sequential with per-channel weights rounded to nearest, and activations rounded between their extremes."""
    model, roundings = copy.deepcopy(model), []

    def rounding(x):
        low, high = min(x.min().item(), 0), max(x.max().item(), 0)
        step = (high - low) / 255
        return Net(lambda _, x: torch.fake_quantize_per_tensor_affine(x, step, round(-low / step), 0, 255))

    x = samples.flatten(0, 1)
    for layer in model:
        is_fused = isinstance(layer, nn.ReLU)
        roundings += [layer] if is_fused else [rounding(x), layer]
        x = layer(x)
        for weight in [layer.weight.data] if hasattr(layer, "weight") else []:
            steps = weight.abs().amax(tuple(range(1, weight.dim())), True) / 127
            weight.copy_((weight / steps).round() * steps)
    return nn.Sequential(*roundings, rounding(x))


def test_the_default_is_as_good_as_plain_int8_and_smaller():
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 3, 1)
    model, x = nn.Sequential(*layers), F.interpolate(torch.rand(64, 3, 3, 3), 12, mode="bilinear")[:, None]
    build, ours, floats = compare(model, x, 32, target="ethos-u55")
    assert decibels(ours, floats) > decibels(in_float(plain_int8(model, x[:32]), x[32:])[0], floats) - 0.5
    assert build.manifest.quantization.weight_bits < 6.5


def test_a_model_short_of_ample_spends_a_few_microseconds():
    def forward(self, x):
        x = self.stem(x).relu()
        return self.out(x + self.body(x))

    model = Net(forward, stem=nn.Conv2d(3, 16, 3, 2, 1), body=nn.Conv2d(16, 16, 3, 1, 1), out=nn.Conv2d(16, 4, 1))
    model.out.bias.data.zero_()
    model.body.bias.data += 2
    model.out.weight.data -= model.out.weight.data.mean(1, True)
    x = torch.randn(32, 1, 3, 32, 32)
    spending, thrifty = (compiled(model, x, profile, "ethos-u55").manifest for profile in ("{}", AS_IF_LARGE))
    assert spending.errors[0].sqnr > thrifty.errors[0].sqnr + 1
    assert spending.estimate.cycles < thrifty.estimate.cycles + 4000


def test_a_small_sensor_model_gets_16_bits_for_next_to_nothing():
    model, x = mlp(4, 1, width=64), torch.randn(256, 1, 4)
    (small, ours, floats), large = (
        compare(model, x, profile="{}", target="ethos-u55"),
        compiled(model, x, target="ethos-u55"),
    )
    assert [spec.dtype for spec in (*small.manifest.inputs, *small.manifest.outputs)] == ["int16", "int16"]
    assert decibels(ours, floats) > max(44, decibels(answers(large, x[128:])[0], floats) + 6)
    assert small.manifest.estimate.cycles < large.manifest.estimate.cycles + 2000
