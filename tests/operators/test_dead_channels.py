"""Channels go if the weights prove that nothing depends on them, and only then."""

import random

import pytest
import torch
import torch.nn.functional as F

from armc.transforms.thinning.dead import remove_dead_channels

from .case import Case
from .savings import Conv, speedup, transformed, weight_shapes

IMAGE = (1, 3, 8, 8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def widths(model):
    graph, _ = transformed(remove_dead_channels, model, IMAGE)
    return [shape[0] for shape in weight_shapes(graph)]


def decayed(layer, rows, bias=None):
    layer.weight[rows] *= 1e-30
    if bias is not None:
        layer.bias[rows] = bias
    return layer


def test_constant_channels_go_into_the_next_bias():
    first, last = decayed(Conv(3, 16, 3), slice(6)), Conv(16, 4, 3, padding=0)
    assert widths(lambda x: last(F.silu(first(x)))) == [10, 4]


def test_one_constant_channel_stands_for_all_at_a_padded_border():
    first, last = decayed(Conv(3, 16, 3), slice(6), torch.rand(6)), Conv(16, 4, 3)
    assert widths(lambda x: last(first(x).relu())) == [11, 4]


def test_few_channels_stand_for_the_borders_that_a_depthwise_layer_gives_constants():
    first, each, last = decayed(Conv(3, 48), slice(40), torch.rand(40)), Conv(48, 48, 3, groups=48), Conv(48, 4)
    assert widths(lambda x: last(each(first(x).relu()).relu())) == [16, 16, 4]  # nine regions, and the bias is one


def test_channels_that_decayed_with_their_bias_go():
    first, last = decayed(Conv(3, 16, 3), slice(6), 1e-30), Conv(16, 4, 3)
    assert widths(lambda x: last(F.hardswish(first(x)))) == [10, 4]


def test_a_channel_that_cannot_pass_its_relu_goes():
    first, second, last = Conv(3, 16), Conv(16, 16), Conv(16, 4, 3)
    second.weight[:3], second.bias[:3] = -second.weight[:3].abs(), -0.01
    second.bias[3] = -6 * second.weight[3].clamp(min=0).sum() - 0.01
    assert widths(lambda x: last(second(F.relu6(first(x))).relu())) == [16, 12, 4]


def test_duplicates_are_merged_through_pooling_and_flattening():
    first, last = Conv(3, 16, 3), torch.randn(4, 16 * 16)
    first.weight[8:13], first.bias[8:13] = first.weight[:5], first.bias[:5]
    assert widths(lambda x: F.linear(F.max_pool2d(first(x).tanh(), 2).flatten(1), last)) == [11, 4]


def test_unread_channels_go_from_a_residual_stream_and_a_concatenation():
    stem, inner, outer, side, last = Conv(3, 16), Conv(16, 8, 3), Conv(8, 16, 3), Conv(3, 8), Conv(24, 4)
    inner.weight[:, :4], last.weight[:, :6], last.weight[:, 21:] = 0, 0, 0

    def model(x):
        stream = stem(x)
        return last(torch.cat([stream + outer(inner(stream).relu()), side(x)], 1))

    assert widths(model) == [12, 8, 12, 5, 4]


def test_a_channel_that_is_only_quiet_stays():
    first, last = Conv(3, 16, 3), Conv(16, 4)
    first.bias[:4] = -6  # more than these samples reach
    first.weight[4:8], first.bias[4:8], last.weight[:, 4:8] = first.weight[4:8] * 1e-12, 0, 1e12
    assert widths(lambda x: last(first(x).relu())) == [16, 4]


def test_the_channels_of_an_output_stay():
    first, last = decayed(Conv(3, 16, 3), slice(6)), Conv(16, 4)
    assert widths(lambda x: (last(y := first(x)), y)) == [16, 4]


def damaged(r, inputs, outputs=12, **options):
    layer = Conv(inputs, outputs, r.choice((1, 3)), **options)
    decayed(layer, torch.rand(outputs) < r.choice((0, 0.5, 1.0)))
    layer.weight[:, : r.choice((0, layer.weight.shape[1] // 2))] = 0
    layer.weight[-1], layer.bias[-1] = layer.weight[-2], layer.bias[-2]
    return layer


def step(r):
    """A function of the last tensor and of an earlier one."""
    dense, joined, part = damaged(r, 12), damaged(r, 24), damaged(r, 7)
    each, grouped = damaged(r, 12, groups=12), damaged(r, 12, groups=2)
    activation, gains = r.choice((F.relu, F.relu6, F.silu, F.leaky_relu, torch.sigmoid)), torch.randn(12, 1, 1)
    matrix, wide = torch.randn(8, 8) / 3, torch.randn(12, 12) / 3
    return r.choice(
        (
            *[lambda x, y: activation(dense(x))] * 4,
            lambda x, y: activation(each(x)),
            lambda x, y: grouped(x),
            lambda x, y: x + y,
            lambda x, y: x - dense(x),
            lambda x, y: torch.maximum(x, y) * gains + gains,
            lambda x, y: F.prelu(x, gains.flatten()),
            lambda x, y: x * dense(y.mean((2, 3), True)).sigmoid(),
            lambda x, y: x * y.amax(1, True).tanh(),
            lambda x, y: joined(torch.cat([x, y], 1)),
            lambda x, y: part(x[:, 2:9]),
            lambda x, y: torch.cat([x[:, 5:], y[:, :5]], 1),
            lambda x, y: torch.cat([x[:, :, 3:], y[:, :, :3]], 2).flip(3),
            lambda x, y: F.interpolate(F.max_pool2d(x, 2), scale_factor=2),
            lambda x, y: F.avg_pool2d(x, 3, 1, 1),
            lambda x, y: F.pad(x[:, :, 1:], (0, 0, 0, 1), value=0.5),
            lambda x, y: x @ matrix,
            lambda x, y: F.linear(x.flatten(2).mT, wide).mT.reshape(x.shape),
            lambda x, y: x.amax((2, 3), True).expand(x.shape),
        )
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_keep_their_function(seed):
    torch.manual_seed(seed)
    r = random.Random(seed)
    stem, steps, head = damaged(r, 3), [(step(r), r.random()) for _ in range(7)], Conv(12, 4)

    def model(x):
        tensors = [stem(x)]
        for function, place in steps:
            tensors.append(function(tensors[-1], tensors[int(place * len(tensors))]))
        return head(tensors[-1])

    transformed(remove_dead_channels, model, IMAGE)


def test_removal_saves_cycles(harness, tmp_path):
    first, each, last = decayed(Conv(3, 64, 3), slice(40), -1), Conv(64, 64, 3, groups=64), Conv(64, 16)
    case = Case("dead", lambda x: last(each(first(x).relu()).relu()), (1, 3, 16, 16), slack=4)
    assert speedup(harness, tmp_path, "remove-dead-channels", case, "u55") > 1.8
