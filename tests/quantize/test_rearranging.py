"""The passes that reorder and rescale channels leave the float function as it is, on seeded random networks."""

import random

import torch
import torch.nn.functional as F
from torch import nn

import armc
from armc.graph.evaluation import evaluate
from armc.graph.symbol import copy_graph
from armc.quantize import post_training

CHANNELS = 32
TABLES = (F.silu, F.hardswish, F.gelu, torch.tanh, F.relu6, F.leaky_relu)


def uneven(groups=1, inputs=CHANNELS):
    layer, gains = nn.Conv2d(inputs, CHANNELS, 3, padding=1, groups=groups), 10 ** (2 * torch.rand(CHANNELS) - 1.5)
    weight, bias = layer.weight.detach() * gains.view(-1, 1, 1, 1), layer.bias.detach() * gains
    return lambda x: F.conv2d(x, weight, bias, padding=1, groups=groups)


def step(r):
    """A function of the last tensor and of an earlier one."""
    dense, depthwise, grouped, joined = uneven(), uneven(CHANNELS), uneven(2), uneven(inputs=2 * CHANNELS)
    first, second, gains, matrix = r.choice(TABLES), r.choice(TABLES), torch.randn(CHANNELS, 1, 1), torch.randn(16, 16)
    return r.choice(
        (
            *[lambda x, y: first(dense(x))] * 4,
            *[lambda x, y: second(depthwise(first(dense(x))))] * 3,
            *[lambda x, y: dense(x)] * 2,
            lambda x, y: first(depthwise(x)),
            lambda x, y: grouped(x),
            lambda x, y: x + y,
            lambda x, y: x + dense(x),
            lambda x, y: torch.maximum(x, y),
            lambda x, y: x * dense(y.mean((2, 3), True)).sigmoid(),
            lambda x, y: x * y.amax(1, True),
            lambda x, y: x * gains + gains,
            lambda x, y: joined(torch.cat([x, y], 1)),
            lambda x, y: torch.cat([x[:, :, 8:], y[:, :, :8]], 2),
            lambda x, y: F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode="bilinear"),
            lambda x, y: x.transpose(2, 3),
            lambda x, y: x.flip(1),
            lambda x, y: F.channel_shuffle(x, 4),
            lambda x, y: F.linear(x, matrix / 4),
            lambda x, y: first(dense(first(dense(x)))),
        )
    )


class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        r = random.Random(seed)
        torch.manual_seed(seed)
        self.steps = [(step(r), r.randint(0, index)) for index in range(6)]
        self.last, self.also_given = uneven(), r.sample(range(1, 7), r.choice((0, 0, 1)))

    def forward(self, x):
        tensors = [x]
        for function, other in self.steps:
            tensors.append(function(tensors[-1], tensors[other]))
        return self.last(tensors[-1]), *(tensors[index] for index in self.also_given)


def test_the_float_graph_keeps_its_function(monkeypatch, tmp_path):
    def keep_the_graph(graph, *rest):
        graphs.append(copy_graph(graph))
        return gather(graph, *rest)

    gather, graphs, applied, profile = post_training.gather, [], set(), tmp_path / "profile.yaml"
    monkeypatch.setattr(post_training, "gather", keep_the_graph)
    profile.write_text("{options: {split-by-range: {worth: 90}}, disable: [scale-features]}")
    for seed in range(10):
        model, samples = Network(seed), [(torch.randn(1, CHANNELS, 16, 16),) for _ in range(16)]
        build = armc.compile(model, samples[0], target="tosa-int", calibration=samples, profile=profile, min_sqnr=-99)
        applied |= {entry.name for entry in build.manifest.passes}
        (x,) = samples[0]
        for actual, expected in zip(evaluate(graphs[-1], [x[None]]), model(x), strict=True):
            assert (actual[0] - expected).abs().max() < 1e-3 * expected.abs().max(), seed
    assert {"split-by-range", "equalize-channels"} <= applied
