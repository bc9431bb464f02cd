"""Ordinary ways to write a layer keep their numbers, and cost about what the quickest way does."""

import random
from functools import partial, reduce

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armc.graph.symbol import aten
from armc.transforms.movement.phases import fold_strided_slices
from armc.transforms.movement.shuffles import fold_channel_shuffles
from armc.transforms.slopes import negate_steep_channels

from .case import Case, Function, indices, uniform
from .savings import Conv, speedup, transformed


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def slow_moves(graph):
    strided = [node for node in graph.nodes if node.target is aten.slice.Tensor and node.args[4] > 1]
    others = (aten.permute.default, aten.flip.default, aten.index_select.default)
    return [*strided, *(node for node in graph.nodes if node.target in others)]


def cycles(harness, case, variant):
    return harness.verify(case, variant, optimize="speed").manifest.estimate.cycles


ORDER = torch.randperm(48, generator=torch.Generator().manual_seed(0))
SPLITS = {
    "even and odd": lambda x: (x[:, ::2], x[:, 1::2]),
    "shuffle": lambda x: F.channel_shuffle(x, 2).chunk(2, 1),
    "pairs": lambda x: x.reshape(24, 2, -1).transpose(0, 1).reshape(2, 1, 24, *x.shape[2:]).unbind(),
    "any order": lambda x: x[:, ORDER].chunk(2, 1),
    "reversed": lambda x: x.flip(1).chunk(2, 1),
}


def shuffle_net(split):
    stem, last = Conv(3, 48), Conv(48, 8)
    units = [(Conv(24, 24), Conv(24, 24, 3, groups=24), Conv(24, 24)) for _ in range(2)]

    def model(x):
        x = stem(x).relu()
        for first, each, second in units:
            kept, worked = split(x)
            x = torch.cat([kept, second(each(first(worked).relu())).relu()], 1)
        return last(x)

    return model


@pytest.mark.parametrize("split", SPLITS)
def test_no_way_to_shuffle_channels_leaves_a_shuffle(split):
    graph, _ = transformed(fold_channel_shuffles, shuffle_net(SPLITS[split]), (1, 3, 6, 6))
    assert not slow_moves(graph)


def test_a_shuffle_goes_into_whichever_neighbour_can_take_it():
    dense, grouped, each = Conv(8, 24), Conv(24, 24, groups=3), Conv(24, 24, 3, groups=24)
    first, narrow = Conv(8, 24, groups=2), Conv(4, 8, 3)
    for model in (
        lambda x: F.channel_shuffle(dense(x).relu(), 3),
        lambda x: grouped(each(F.channel_shuffle(first(x).relu(), 2))),
        lambda x: narrow(x[:, 1::2]),
    ):
        assert not slow_moves(transformed(fold_channel_shuffles, model, (1, 8, 6, 6))[0])


def step(r):
    """A function of the last tensor and of an earlier one."""
    dense, half, joined = Conv(12, 12), Conv(6, 6), Conv(24, 12)
    each, grouped = Conv(12, 12, 3, groups=12), Conv(12, 12, groups=2)
    order, gains = torch.randperm(12), torch.randn(12, 1, 1)
    return r.choice(
        (
            *[lambda x, y: dense(x).relu()] * 3,
            *[lambda x, y: F.channel_shuffle(x, 3), lambda x, y: x[:, order]] * 2,
            *[lambda x, y: torch.cat([x[:, ::2], half(x[:, 1::2]).tanh()], 1)] * 2,
            lambda x, y: torch.cat([x[:, 6:], y[:, :6]], 1),
            lambda x, y: joined(F.channel_shuffle(torch.cat([x, y], 1), 2)),
            lambda x, y: each(F.pad(x, (1, 0, 0, 1)))[:, :, 1:, 1:],
            lambda x, y: grouped(x),
            lambda x, y: x + y,
            lambda x, y: x * gains,
            lambda x, y: x * dense(y.mean((2, 3), True)).sigmoid(),
            lambda x, y: x.transpose(2, 3).flip(1),
            lambda x, y: F.linear(x.movedim(1, -1)[..., order], dense.weight[:, :, 0, 0]).movedim(-1, 1),
            lambda x, y: x.softmax(1),
        )
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_shuffles_keep_the_function(seed):
    torch.manual_seed(seed)
    r = random.Random(seed)
    stem, steps, head = Conv(3, 12), [(step(r), r.random()) for _ in range(6)], Conv(12, 4)

    def model(x):
        tensors = [stem(x)]
        for function, place in steps:
            tensors.append(function(tensors[-1], tensors[int(place * len(tensors))]))
        return head(tensors[-1]), tensors[-1 - seed % 4] if seed % 2 else x

    transformed(fold_channel_shuffles, model, (1 + seed % 3 // 2, 3, 4, 4))


@pytest.mark.parametrize("variant", ["u55", "u85"])
def test_folding_shuffles_saves_cycles(harness, tmp_path, variant):
    case = Case("shuffles", shuffle_net(SPLITS["even and odd"]), (1, 3, 16, 16), slack=4)
    assert speedup(harness, tmp_path, "fold-channel-shuffles", case, variant) > 1.3


def four_phases(x):
    return torch.cat([x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)


def along_rows(layer, x):
    return F.conv1d(x, layer.weight[:, :, 0], padding=1)


STRIDED = {
    "phases": (lambda layer, x: layer(four_phases(x)), (12, 8, 3)),
    "unshuffle": (lambda layer, x: layer(F.pixel_unshuffle(x, 4)), (48, 8, 3, 2)),
    "before": (lambda layer, x: layer(x[:, :, 1::2, 3:-2:2]), (3, 8, 3)),
    "before, pointwise": (lambda layer, x: layer(x[:, :, ::3, 2::3]), (3, 8)),
    "before, depthwise": (lambda layer, x: layer(x[:, :, ::2, 1::2]), (3, 3, 3, 1, 3)),
    "after": (lambda layer, x: layer(x).relu()[:, :, ::2, 1::2], (3, 8, 3)),
    "after, cropped": (lambda layer, x: F.silu(layer(x))[:, :, 4:-3:3], (3, 8, 5)),
    "signal, before": (lambda layer, x: along_rows(layer, x.flatten(2).tanh()[..., 1::2]), (3, 8, 3)),
    "signal, after": (lambda layer, x: along_rows(layer, x.flatten(2)).relu()[..., ::2], (3, 8, 3)),
}


def strided(name):
    function, geometry = STRIDED[name]
    return partial(function, Conv(*geometry))


@pytest.mark.parametrize("name", STRIDED)
def test_strided_slices_become_strides(name):
    graph, _ = transformed(fold_strided_slices, strided(name), (1, 3, 16, 16))
    assert not slow_moves(graph)


def test_a_stem_on_four_phases_saves_cycles(harness, tmp_path):
    case = Case("phases", strided("phases"), (1, 3, 32, 32))
    assert speedup(harness, tmp_path, "fold-strided-slices", case, "u55") > 3


def steep(before, after):
    slopes = torch.empty(16).uniform_(-0.5, 2.5)
    return lambda x: after(F.prelu(before(x), slopes))


def test_steep_slopes_need_only_a_maximum_if_either_neighbour_takes_the_signs():
    first, each, matrix = Conv(16, 16), Conv(16, 16, 3, groups=16), torch.randn(4, 16)
    for before, after in (
        (first, lambda x: each(F.pad(x, (0, 1, 0, 1)))),
        (first, lambda x: F.max_pool2d(x, 2)),
        (lambda x: x + first(x), lambda x: F.linear(x.mean((2, 3)), matrix)),
    ):
        graph, _ = transformed(negate_steep_channels, steep(before, after), (1, 16, 6, 6))
        assert aten.clamp.default not in {node.target for node in graph.nodes}


def test_negating_steep_channels_saves_cycles(harness, tmp_path):
    case = Case("steep", steep(Conv(3, 16, 3), Conv(16, 16)), (1, 3, 16, 16))
    assert speedup(harness, tmp_path, "negate-steep-channels", case, "u55") > 1.3


def rotation(batch, size, align_corners=False):
    matrices = torch.tensor([[0.9, 0.3, 0.1], [-0.3, 1.1, 0.05]]) + 0.05 * torch.randn(batch, 2, 3)
    return F.affine_grid(matrices, (batch, 1, *size), align_corners)


@pytest.mark.parametrize(
    ("mode", "padding", "shape"),
    [
        ("bilinear", "zeros", (1, 2, 24, 40)),
        ("bilinear", "reflection", (2, 3, 7, 5)),
        ("nearest", "border", (1, 3, 9, 8)),
        ("bicubic", "reflection", (1, 3, 3, 8)),
    ],
)
def test_a_constant_grid_is_a_fixed_linear_map(harness, mode, padding, shape):
    grid = rotation(shape[0], (20, 18))
    harness.verify(Case("warp", lambda x: F.grid_sample(x, grid, mode, padding, mode == "nearest"), shape), "fp")


def test_a_grid_that_scatters_a_large_image_is_gathered(harness):
    grid = 2 * torch.rand(1, 48, 48, 2) - 1
    harness.verify(Case("scatter", lambda x: F.grid_sample(x, grid, align_corners=False), (1, 2, 128, 128)), "fp")


@pytest.mark.parametrize(("padding", "align_corners"), [("zeros", False), ("border", True), ("border", False)])
def test_a_computed_grid_is_a_product_with_triangles(harness, padding, align_corners):
    def model(x, grid):
        return F.grid_sample(x, grid, padding_mode=padding, align_corners=align_corners)

    harness.verify(Case("flow", model, (2, 3, 6, 7), uniform(-1.3, 1.3, 2, 5, 4, 2)), "fp")


def test_matrices_save_cycles_on_a_grid(harness, tmp_path):
    grid = rotation(1, (8, 8))
    case = Case("warp", lambda x: F.grid_sample(x, grid, align_corners=False), (1, 8, 8, 8))
    assert speedup(harness, tmp_path, "grid-sample-to-matrices", case, "u85") > 3


def test_layers_with_idle_dropout_are_computed_on_constants(harness):
    queries = torch.randn(1, 6, 16)

    def model(attention, recurrent, x):
        return x + attention(queries, queries, queries, need_weights=False)[0] + recurrent(queries)[0]

    layers = nn.MultiheadAttention(16, 2, 0.1, batch_first=True), nn.GRU(16, 16, 2, dropout=0.1)
    harness.verify(Case("queries", Function(model, *layers), (1, 6, 16)), "fp")


@pytest.mark.parametrize(
    "model",
    [
        lambda x, order: x.gather(1, order[..., None].expand(-1, -1, 4)),
        lambda x, order: x.gather(-2, order[..., None].repeat(1, 1, 3)),
        lambda x, order: x.mT.take_along_dim(order[:, None], 2),
        lambda x, order: x.gather(1, order[:1, :1, None].expand(2, 5, 4)),
    ],
)
def test_a_gather_of_whole_rows_keeps_the_numbers(harness, model):
    harness.verify(Case("rows", model, (2, 9, 4), indices(9, 2, 5)), "fp")


def test_a_gather_of_whole_rows_costs_what_index_select_does(harness):
    inputs = (1, 96, 4), indices(96, 1, 10)
    selected = Case("selected", lambda x, order: x.index_select(1, order[0]), *inputs)
    gathered = Case("gathered", lambda x, order: x.gather(1, order[..., None].expand(-1, -1, 4)), *inputs)
    assert cycles(harness, gathered, "u55") == cycles(harness, selected, "u55")


def test_a_layer_far_above_its_bound_gets_a_note_and_a_plain_convolution_does_not(harness):
    layer = Conv(16, 16, 3)
    plain = harness.compile(Case("plain", layer, (1, 16, 32, 32)), "u55").manifest
    assert [each.bound for each in plain.layers] == [32 * 32 * 16 * 16 * 9 // 128]
    assert not [note for note in plain.notes if "of the cycles" in note]
    product = Case("product", lambda x: (rows := layer(x).flatten(2)).mT @ rows, (1, 16, 10, 10))
    (note,) = [note for note in harness.compile(product, "u55").manifest.notes if "of the cycles" in note]
    assert note.startswith("matmul in the top module") and "U85" in note


@pytest.mark.parametrize(("inputs", "size"), [(64, (48, 1)), (8, (25, 5))])
def test_turning_a_narrow_image_saves_cycles(harness, tmp_path, inputs, size):
    layers = [Conv(inputs, 64, 3), *(Conv(64, 64, 3, groups=64) for _ in range(4))]
    layers[2].geometry = (1, 1), (2, 1), (2, 1), 64

    def model(x):
        return reduce(lambda y, layer: layer(y).relu(), layers, x).mean((2, 3))

    case = Case("narrow", model, (1, inputs, *size), slack=4)
    assert speedup(harness, tmp_path, "turn-narrow-images", case, "u55") > 1.04
