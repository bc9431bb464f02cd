"""Each pass that is there to save cycles or memory applies to its case, keeps the numbers, and does save them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armc.pipeline.profile import load_profile

from .case import Case, Function, fixed, indices

IMAGE = (1, 16, 24, 24)
TOKENS = (1, 40, 32)


def conv(inputs, outputs, kernel=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2} | options)


def linears(count, width=32):
    return [nn.Linear(width, width) for _ in range(count)]


def attention(q, k, v, x):
    heads = [layer(x).unflatten(2, (2, -1)).transpose(1, 2) for layer in (q, k, v)]
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def pre_norm(first, second, third, x):
    x = first(x)
    return third(F.layer_norm(x + second(F.layer_norm(x, [32])), [32]))


def windows(first, second, x):
    patches = first(x).reshape(16 * 12, 2, 12, 2).transpose(1, 2).reshape(1, 16, 144, 4).transpose(1, 3)
    return second(F.layer_norm(patches.reshape(4, 144, 16), [16])).amax(1)


def dense_sum(first, second, third, x):
    x = first(x).relu()
    return third(torch.cat([x, x + second(x).relu()], 1))


def shuffled(first, second, x):
    return second(F.channel_shuffle(torch.cat([first(x), x.sigmoid()], 1), 2))


def shortcut(layer, x):
    x = x.tanh()
    return x + layer(F.pad(x, (8, 0))).relu()


CASES = [
    ("split-heads", "u85", Function(attention, *linears(3, 64)), (1, 98, 64)),
    ("normalize-after-matmul", "u55", Function(attention, *linears(3)), TOKENS),
    ("reduce-across-pixels", "u85", lambda x: x.amax(-1), (1, 96, 96)),
    ("centre-weights", "u85", Function(pre_norm, *linears(3)), TOKENS),
    ("merge-views", "u85", Function(windows, conv(16, 16, 3), nn.Linear(16, 16)), IMAGE),
    ("sink-expands", "u85", lambda x: F.normalize(x, dim=-1), TOKENS),
    ("hoist-slices", "u55", Function(lambda layer, x: layer(x).relu()[:, -1], nn.Linear(32, 32)), TOKENS),
    ("fold-sums-into-weights", "u55", Function(dense_sum, conv(16, 16), conv(16, 16), conv(32, 16)), IMAGE),
    ("affine-to-depthwise", "u55", nn.BatchNorm2d(16), IMAGE),
    ("fuse-tables", "u55", F.mish, IMAGE),
    ("stage-constants", "u55", lambda x: x.maximum(fixed(16, 1, 1)), IMAGE),
    ("avoid-pooling-unit", "u85", torch.sigmoid, IMAGE),
    ("fold-padding", "u55", nn.Sequential(nn.ZeroPad2d((2, 0, 2, 0)), conv(16, 16, 3, padding=0)), IMAGE),
    ("reduce-strides", "u55", conv(3, 16, 8, stride=8, padding=0), (1, 3, 64, 64)),
    ("reduce-dilations", "u85", nn.Conv1d(16, 16, 3, dilation=8), (1, 16, 128)),
    ("sink-reshapes", "u55", Function(shortcut, nn.Conv1d(32, 32, 3, dilation=4)), (1, 32, 128)),
    ("fill-mac-array", "u85", conv(3, 32, 7, stride=2), (1, 3, 64, 64)),
    ("depthwise-to-dense", "u85", conv(8, 8, 3, groups=8), (1, 8, 32, 32)),
    ("fill-mac-array", "u55", nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), (1, 1, 49, 10)),
    ("shuffle-by-concat", "u85", nn.Sequential(conv(16, 64, 3), nn.PixelShuffle(2)), IMAGE),
    ("transpose-weights", "u85", Function(shuffled, conv(16, 16), conv(32, 8)), IMAGE),
    ("avoid-transposes", "u85", Function(shuffled, conv(16, 16), conv(32, 32, 3, groups=32)), IMAGE),
    ("avoid-transposes", "u85", lambda x: x.tanh().transpose(1, 2), (8, 4, 8, 32)),
    ("copy-pieces", "u55", lambda x: torch.cat([x, x.tanh()], 1), IMAGE),
    ("copy-operands", "u85", lambda x: (x.tanh(), F.max_pool2d(x.view(1, 4, 10, 32).permute(0, 3, 1, 2), 2)), TOKENS),
    ("separate-max-pool", "u55", nn.MaxPool2d(9, 1, 4), IMAGE),
]


def without(name, folder):
    (folder / "profile.yaml").write_text(f"disable: [{name}]")
    return folder / "profile.yaml"


def applied(build):
    return {entry.name for entry in build.manifest.passes}


@pytest.mark.parametrize(("name", "variant", "model", "shape"), CASES, ids=[case[0] for case in CASES])
def test_a_pass_keeps_the_numbers_and_saves_cycles(harness, tmp_path, name, variant, model, shape):
    case = Case(name, model, shape, slack=4)
    rival = "fold-channel-shuffles"  # it would take the shuffles first
    build = harness.verify(case, variant, optimize="speed", profile=without(rival, tmp_path))
    plain = harness.compile(case, variant, optimize="speed", profile=without(f"{rival}, {name}", tmp_path))
    assert name in applied(build)
    assert build.manifest.estimate.cycles < plain.manifest.estimate.cycles


def test_every_npu_pass_of_the_u85_has_a_case():
    tested_elsewhere = {
        "turn-narrow-images",
        "pad-by-concat",
        "split-channels",
        "compute-in-stripes",
        "keep-image-shapes",
    }
    assert {rule.name for rule in load_profile("u85").passes("npu")} <= {case[0] for case in CASES} | tested_elsewhere


def decoder(first, second, third, x):
    skip = first(x).relu()
    upsampled = F.interpolate(second(F.max_pool2d(skip, 2)), scale_factor=2, mode="bilinear")
    return third(torch.cat([upsampled, skip], 1))


DECODER = Case("decoder", Function(decoder, conv(4, 16, 3), conv(16, 32, 3), conv(48, 4, 3)), (1, 4, 48, 48))


@pytest.mark.parametrize("variant", ["u55", "u85"])
def test_stripes_keep_the_numbers_and_save_sram(harness, tmp_path, variant):
    build = harness.verify(DECODER, variant, optimize="size")
    whole = harness.compile(DECODER, variant, optimize="size", profile=without("compute-in-stripes", tmp_path))
    assert "compute-in-stripes" in applied(build)
    assert build.manifest.estimate.scratch < 0.8 * whole.manifest.estimate.scratch


def separable(channels, kernel):
    padding = [size // 2 for size in kernel]
    return nn.Conv2d(channels, channels, kernel, padding=padding, groups=channels), conv(channels, channels), nn.ReLU()


def two_blocks(stem, first, down, skip, x):
    x = stem(x).relu()
    x = (x + first(x)).relu()
    return down(x).relu() + skip(x)


SMALL = [
    (
        "compute-in-stripes",
        nn.Sequential(conv(1, 64, 3), *separable(64, (3, 3)), nn.AdaptiveAvgPool2d(1)),
        (1, 1, 32, 6),
    ),
    (
        "compute-in-stripes",
        Function(two_blocks, conv(3, 16, 3), conv(16, 16, 3), conv(16, 32, 3, stride=2), conv(16, 32, stride=2)),
        (1, 3, 32, 32),
    ),
    ("keep-image-shapes", nn.Sequential(conv(8, 128), *separable(128, (3, 1)), conv(128, 8)), (1, 8, 100, 1)),
]


@pytest.mark.parametrize(("name", "model", "shape"), SMALL, ids=["into_an_average", "through_a_fork", "tall_image"])
def test_the_smallest_schedule_holds_no_pair_of_whole_tensors(harness, tmp_path, name, model, shape):
    case = Case(name, model, shape, slack=8)
    build = harness.verify(case, "u55", optimize="size")
    plain = harness.compile(case, "u55", optimize="size", profile=without(name, tmp_path))
    assert build.manifest.estimate.scratch < 0.8 * plain.manifest.estimate.scratch


def test_a_residual_sum_is_left_unchained_where_that_saves_sram(harness):
    def block(stem, expand, project, x):
        x = stem(x).relu()
        return (x + project(expand(x).relu())).amax((2, 3))

    case = Case("block", Function(block, conv(4, 32, 3), conv(32, 128, 3), conv(128, 32)), (1, 4, 32, 32), slack=4)
    manifest = harness.verify(case, "u85").manifest
    assert manifest.partitions[0].vela["disable_feature"] == "Grouping"
    assert manifest.estimate.scratch < 128 * 32 * 32


def test_the_default_lies_between_speed_and_size_and_a_budget_steers_it(harness):
    speed, balanced, size = (
        harness.compile(DECODER, "u55", optimize=goal).manifest.estimate for goal in ("speed", "balanced", "size")
    )
    assert speed.cycles <= balanced.cycles <= 1.05 * speed.cycles < size.cycles
    assert size.scratch < balanced.scratch <= speed.scratch
    limit = (size.ram + balanced.ram) // 2
    fitted = harness.compile(DECODER, "u55", max_sram=limit).manifest.estimate
    assert fitted.ram <= limit and fitted.cycles <= size.cycles


def test_a_recurrent_layer_with_few_inputs_needs_no_memory_for_each_step(harness):
    def last_state(steps):
        return Case("lstm", Function(lambda lstm, x: lstm(x)[1][0], nn.LSTM(4, 32)), (steps, 1, 4), slack=4)

    short, long = (harness.verify(last_state(steps), "u55", optimize="size").manifest.estimate for steps in (4, 12))
    assert long.scratch - short.scratch < 8 * 32


def test_a_16_bit_embedding_is_gathered_by_convolutions(harness):
    estimate = harness.verify(Case("rows", nn.Embedding(300, 32), indices(300, 1, 8)), "u55-int16").manifest.estimate
    assert estimate.scratch < 8 * 300 * 32
