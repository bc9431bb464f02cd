"""Streamed calls, joined, against the module itself on the whole window."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armc

LENGTH = 48


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 3, dilation=2)
        self.same, self.strided = nn.Conv1d(4, 4, 5, padding=2), nn.Conv1d(4, 4, 5, stride=2)
        self.up, self.planar = nn.ConvTranspose1d(4, 4, 4, stride=2), nn.Conv2d(1, 2, 3, padding=(1, 0))
        self.gru, self.lstm = nn.GRU(4, 4, batch_first=True), nn.LSTM(4, 4, 2, batch_first=True)
        self.both_ways = nn.GRU(4, 2, batch_first=True, bidirectional=True)
        self.across = nn.GRU(1, 2, batch_first=True, bidirectional=True)
        self.qkv, self.head, self.flat = nn.Linear(4, 12), nn.Linear(4, 3), nn.Linear(4 * (LENGTH - 2), 3)
        self.norm, self.layer_norm = nn.InstanceNorm1d(4), nn.LayerNorm(4)
        self.function = forward

    def forward(self, x):
        return self.function(self, x)


def past(x, count, mode="constant", value=None):
    return F.pad(x, (count, 0), mode, value)


def attention(net, x, behind, ahead=0, fused=True):
    distance = torch.arange(x.shape[2])[:, None] - torch.arange(x.shape[2])
    allowed = (distance <= behind) & (distance >= -ahead)
    q, k, v = net.qkv(x.mT).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
    if fused:
        y = F.scaled_dot_product_attention(q, k, v, allowed)
    else:
        y = (q @ k.mT - 0.1 * distance).masked_fill(~allowed, -torch.inf).softmax(-1) @ v
    return y.transpose(2, 3).flatten(1, 2)


def spectral_gate(net, x, center):
    window = torch.hann_window(8) + 0.1
    z = torch.stft(x[:, 0], 8, 2, window=window, center=center, return_complex=True)
    return torch.istft(z * z.abs().sigmoid(), 8, 2, window=window, center=center)[:, None]


# The model, the step, and the input positions by which its answers may trail.
JOINED = {
    "causal residual": (lambda net, x: x + net.b(past(net.a(past(x, 2)).relu(), 4)), 4, 0),
    "a step of one": (lambda net, x: net.b(past(net.a(past(x, 2)).tanh(), 4)), 1, 0),
    "padded once for two layers": (lambda net, x: net.b(net.a(past(x, 6)).sigmoid()), 4, 0),
    "padded on both sides and chomped": (lambda net, x: net.a(F.pad(x, (2, 2)))[..., :-2].tanh(), 3, 0),
    "padded with a value": (lambda net, x: net.a(past(net.a(x), 2, value=0.5)), 4, 0),
    "unpadded and cropped": (lambda net, x: net.b(net.a(x).relu()) + x[..., 6:], 4, 0),
    "looks ahead": (lambda net, x: x + net.same(net.same(x).relu()), 3, 4),
    "strides": (lambda net, x: net.strided(past(net.strided(x).relu(), 3)), 8, 0),
    "down and up": (lambda net, x: x + net.up(net.strided(past(x, 3)))[..., :LENGTH], 4, 0),
    "pools": (lambda net, x: F.avg_pool1d(F.max_pool1d(net.a(x), 3, 2, 1), 2), 4, 0),
    "wide average": (lambda net, x: F.avg_pool1d(net.a(past(x, 2)), 4), 8, 0),
    "nearest": (lambda net, x: F.interpolate(net.strided(past(x, 3)), scale_factor=2) * x, 2, 0),
    "time along a picture": (lambda net, x: net.planar(past(x, 2)[:, None]).flatten(1, 2), 4, 0),
    "replicated start": (lambda net, x: net.a(past(x, 2, "replicate")), 4, 2),
    "reflected start": (lambda net, x: net.b(past(net.a(x), 4, "reflect")), 2, 8),
    "long reflection": (lambda net, x: F.avg_pool1d(past(x, 11, "reflect"), 12, 1), 4, 19),
    "constant start": (lambda net, x: net.a(torch.cat([torch.ones(1, 4, 2), net.a(x)], 2)), 4, 1),
    "differences": (lambda net, x: x[..., 1:] - x[..., :-1], 4, 0),
    "gru": (lambda net, x: net.gru(net.a(past(x, 2)).mT)[0].mT, 4, 0),
    "lstm after a delay": (lambda net, x: net.layer_norm(net.lstm(net.b(net.a(x)).mT)[0]).mT, 4, 0),
    "dual path": (lambda net, x: net.across(x.permute(2, 1, 0))[0].flatten(1).T[None], 4, 0),
    "attention": (lambda net, x: attention(net, x, 5), 4, 0),
    "attention with a bias, and ahead": (lambda net, x: attention(net, net.a(x), 5, 2, fused=False), 4, 2),
    "stft and back": (lambda net, x: spectral_gate(net, x, center=False), 4, None),
    "centred stft and back": (lambda net, x: spectral_gate(net, x, center=True), 4, None),
}
ONE_ANSWER = {
    "last frame": lambda net, x: net.head(net.b(past(net.a(x).relu(), 4))[..., -1]),
    "last state": lambda net, x: net.head(net.gru(net.a(x).mT)[1][0]),
    "mean over time": lambda net, x: net.head(net.a(x).relu().mean(2)),
    "flattened": lambda net, x: net.flat(net.a(x).relu().flatten(1)),
    "attentive pooling": lambda net, x: (net.a(x).softmax(2) * x[..., 2:]).sum(2),
}
REFUSED = {
    "bidirectional": (lambda net, x: net.both_ways(x.mT)[0].mT, "both_ways"),
    "normalized over time": (lambda net, x: net.a(net.norm(x)), "in norm"),
    "reversed": (lambda net, x: x.flip(2), "flip"),
    "softmax over time": (lambda net, x: x.softmax(2) * x, "softmax"),
    "circular": (lambda net, x: net.a(past(x, 2, "circular")), "looks ahead"),
    "full attention": (lambda net, x: attention(net, x, LENGTH, LENGTH), "looks ahead"),
    "the whole past": (lambda net, x: attention(net, x, LENGTH), "whole past"),
    "absolute positions": (lambda net, x: net.a(x + torch.linspace(0, 1, LENGTH)), "position"),
}


def windows(count, seed=0):
    return torch.randn(count, 1, 4, LENGTH, generator=torch.Generator().manual_seed(seed))


def compiled(forward, step, target="tosa-fp", count=3):
    data = windows(count)
    return armc.compile(Net(forward), data[0], target=target, calibration=data, stream=f"2:{step}")


def answers(build, window):
    return armc.run(build, torch.stack(window.split(build.manifest.stream.step, 2)))["output_0"]


@pytest.mark.parametrize(("forward", "step", "ahead"), JOINED.values(), ids=JOINED)
def test_the_chunks_join_into_the_whole_window(forward, step, ahead):
    build, (window,) = compiled(forward, step), windows(1, seed=1)
    (flow,) = build.manifest.stream.outputs
    joined = np.concatenate(answers(build, window), flow.axis)[..., flow.delay :]
    expected = Net(forward)(window).detach().numpy()
    assert joined.shape[2] >= 0.6 * expected.shape[2]
    np.testing.assert_allclose(joined, expected[..., : joined.shape[2]], atol=1e-4)
    assert ahead is None or build.manifest.stream.delay <= ahead


@pytest.mark.parametrize("forward", ONE_ANSWER.values(), ids=ONE_ANSWER)
def test_the_last_call_gives_the_windows_answer(forward):
    build, (window,) = compiled(forward, 4), windows(1, seed=1)
    assert build.manifest.stream.outputs[0].axis is None
    np.testing.assert_allclose(answers(build, window)[-1], Net(forward)(window).detach(), atol=1e-4)


@pytest.mark.parametrize(("forward", "phrase"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_streamed_is_refused_by_name(forward, phrase):
    with pytest.raises(armc.UnsupportedError, match=phrase):
        compiled(forward, 4)


def test_a_step_that_does_not_suit_the_strides_names_one_that_does():
    with pytest.raises(armc.InputError, match="a step such as 12"):
        compiled(JOINED["strides"][0], 3)


@pytest.mark.parametrize(
    ("name", "target"), [("looks ahead", "ethos-u55"), ("gru", "ethos-u85"), ("attention", "ethos-u55")]
)
def test_a_stream_runs_on_the_npu(name, target):
    forward, step, ahead = JOINED[name]
    build, (window,) = compiled(forward, step, target, count=8), windows(1, seed=1)
    joined = np.concatenate(answers(build, window), 2)[..., build.manifest.stream.outputs[0].delay :]
    expected = Net(forward)(window).detach().numpy()[..., : joined.shape[2]]
    assert build.manifest.stream.delay == ahead
    assert np.square(joined - expected).mean() < 0.01 * expected.var(2).mean()
    assert armc.verify(build, Net(forward), windows(4, seed=2)).outputs[0].sqnr > 20
