"""Layers are merged or moved where that saves cycles, and stay as they are where it would cost cycles or accuracy."""

import pytest
import torch
import torch.nn.functional as F

from armc.transforms.merging import merge_layers
from armc.transforms.reordering import move_layers_to_fewer_positions

from .case import Case
from .savings import Conv, speedup, transformed, weight_shapes

IMAGE = (1, 16, 24, 24)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def merged(model, shape=IMAGE):
    return weight_shapes(transformed(merge_layers, model, shape)[0])


def test_layers_in_a_row_become_one_unless_the_narrow_one_between_them_saves_work():
    wide, back, window, each = Conv(16, 64), Conv(64, 16), Conv(64, 16, 3, 2, padding=0), Conv(16, 16, 3, groups=16)
    assert merged(lambda x: back(wide(x))) == [(16, 16, 1, 1)]
    assert merged(lambda x: window(wide(x))) == [(16, 16, 3, 3)]
    narrow, out = Conv(128, 8), Conv(8, 128)
    assert len(merged(lambda x: out(narrow(x)), (1, 128, 8, 8))) == 2
    padded = Conv(64, 16, 3)
    assert len(merged(lambda x: padded(wide(x)))) == 2
    assert len(merged(lambda x: (back(y := wide(each(x))), y))) == 3


def test_branches_become_one_kernel():
    square, row, point, other = Conv(16, 16, 3), Conv(16, 16, 3), Conv(16, 16), Conv(16, 16)
    row.weight, row.geometry = row.weight[:, :, :1], (1, (0, 1), 1, 1)
    shapes = merged(lambda x: square(x) + other(x.tanh()) + row(x) + point(x))
    assert sorted(shapes) == [(16, 16, 1, 1), (16, 16, 3, 3)]
    strided, sparse = Conv(16, 32, 3, 2), Conv(16, 32, 1, 2)
    assert merged(lambda x: strided(x) + sparse(x)) == [(32, 16, 3, 3)]
    large, small = Conv(16, 16, 5, groups=16), Conv(16, 16, 3, groups=16, padding=2, dilation=2)
    assert merged(lambda x: large(x) + x + small(x)) == [(16, 1, 5, 5)]


def test_a_low_rank_adapter_and_signals_are_merged():
    full, down, up = torch.randn(32, 32) / 6, torch.randn(4, 32) / 6, torch.randn(32, 4) / 2
    assert merged(lambda x: F.linear(x, full) + 0.5 * F.linear(F.linear(x, down), up), (1, 20, 32)) == [(32, 32)]
    taps = torch.randn(16, 16, 3) / 7
    shapes = merged(lambda x: F.conv1d(x, taps, padding=1) + F.conv1d(x, taps[..., :1]) + x, (1, 16, 64))
    assert shapes == [(16, 16, 1, 3)]


def test_a_skip_that_would_dwarf_the_weights_stays():
    layer = Conv(64, 64, 3)
    assert not transformed(merge_layers, lambda x: x + layer(x), (1, 64, 8, 8))[1]


def test_merging_saves_cycles(harness, tmp_path):
    square, point = Conv(16, 16, 3), Conv(16, 16)
    case = Case("branches", lambda x: (square(x) + point(x)).relu(), IMAGE)
    assert speedup(harness, tmp_path, "merge-layers", case, "u55") > 1.5


MOVED = {
    "mean": lambda layer, x: layer(x).mean((2, 3)),
    "tokens": lambda layer, x: F.linear(x.flatten(2).mT, layer.weight.flatten(1), layer.bias).mean(1),
    "nearest": lambda layer, x: layer(F.interpolate(x, scale_factor=2)).relu(),
    "bilinear": lambda layer, x: layer(F.interpolate(x, scale_factor=2, mode="bilinear")),
}


@pytest.mark.parametrize("name", MOVED)
def test_a_layer_on_fewer_positions_saves_cycles(harness, tmp_path, name):
    layer = Conv(16, 8)
    assert transformed(move_layers_to_fewer_positions, lambda x: MOVED[name](layer, x), IMAGE)[1]
    case = Case(name, lambda x: MOVED[name](layer, x), IMAGE)
    assert speedup(harness, tmp_path, "move-layers-to-fewer-positions", case, "u55") > 1.1
