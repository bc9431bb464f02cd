"""The rewrites that every backend gets, one pass at a time and in any order."""

import random

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch.fx.experimental.proxy_tensor import make_fx

from armc.graph.driver import run_passes
from armc.graph.network import import_program
from armc.passes.activations import decompose_leaky_relu
from armc.pipeline.profile import load_profile
from armc.registry import Tally
from armc.tosa.flatbuffer import deserialize

from .case import Case, fixed, integers
from .table import CASES

X = (2, 5)
BY_NAME = {case.name: case for case in CASES}


def rewritten(function, inputs, *names):
    """The operators that are left after only these passes, in this order."""
    graph = import_program(Case("", function, *inputs).program, [f"x{i}" for i in range(len(inputs))]).graph
    entries = load_profile("tosa-fp").entries()
    run_passes(graph, [entries[name].declared for name in names], Tally())
    return [node.target._opname for node in graph.nodes if node.op == "call_function"]


def tosa_operators(build):
    return [value.op for value in deserialize(build.tosa[0]).operators()]


def applied(build):
    return {entry.name for entry in build.manifest.passes}


@pytest.mark.parametrize(
    "x",
    [fixed(7, 5), fixed(*X).double(), fixed(*X).half(), torch.empty(3, 5, device="meta")],
    ids=["batch", "float64", "float16", "meta"],
)
def test_leaky_relu_follows_the_running_tensor(x):
    traced = make_fx(lambda x: decompose_leaky_relu.function(x, 0.25))(fixed(*X))
    actual = traced(x)
    assert (actual.shape, actual.dtype, actual.device) == (x.shape, x.dtype, x.device)
    assert x.is_meta or torch.equal(actual, F.leaky_relu(x, 0.25))


@pytest.mark.parametrize("function", [F.leaky_relu, lambda x: F.leaky_relu_(x)])
def test_leaky_relu_emits_full_like(function):
    assert rewritten(function, [X], "decompose-leaky-relu") == ["clamp", "clamp", "full_like", "mul", "add"]


@pytest.mark.parametrize("step", [1, -1])
def test_full_like_becomes_full_wherever_the_passes_stand(step):
    names = ["decompose-leaky-relu", "full-like-to-full"][::step]
    assert rewritten(F.leaky_relu, [X], *names) == ["clamp", "clamp", "full", "mul", "add"]


@pytest.mark.parametrize("function", [torch.ne, lambda x, y: x != 2, lambda x, y: x.ne_(y), lambda x, y: x.ne_(2)])
def test_ne_is_not_eq(function):
    assert rewritten(function, [X, X], "decompose-ne")[:2] == ["eq", "logical_not"]


@pytest.mark.parametrize(
    ("function", "inputs", "expected"),
    [
        (torch.clamp, [X, (5,), (2, 1)], ["maximum", "minimum"]),
        (lambda x, low: x.clamp_(min=low), [X, X], ["maximum"]),
        (lambda x, high: x.clamp(max=high), [X, X], ["minimum"]),
        (lambda x: x.clamp(5, 2), [integers(0, 9, *X)], ["maximum", "minimum"]),
        (lambda x: x.clamp(0, 1), [X], ["clamp"]),
    ],
)
def test_clamp_is_maximum_then_minimum(function, inputs, expected):
    assert rewritten(function, inputs, "decompose-clamp") == expected


def test_constant_bounds_follow_the_activations_layout(harness):
    build = harness.verify(BY_NAME["clamp_constants"], "int")
    assert build.manifest.outputs[0].permutation == [0, 2, 3, 1]
    assert "TRANSPOSE" not in tosa_operators(build)


@pytest.mark.parametrize("inplace", [False, True])
def test_silu_is_x_times_sigmoid(inplace):
    assert rewritten(lambda x: F.silu(x, inplace), [X], "decompose-silu") == ["sigmoid", "mul"]


def test_silu_is_one_table_or_a_table_and_a_multiply(harness, tmp_path):
    case, profile = Case("silu", F.silu, (1, 2, 4, 8)), tmp_path / "narrow.yaml"
    profile.write_text("quantization: {wide_tensors: []}")
    assert tosa_operators(harness.verify(case, "fp")) == ["SIGMOID", "MUL"]
    fused = harness.verify(case, "int", profile=profile)
    assert tosa_operators(fused) == ["TABLE"] and {"decompose-silu", "fuse-tables"} <= applied(fused)
    profile.write_text("disable: [fuse-tables]\nquantization: {wide_tensors: []}")
    unfused = harness.verify(case, "int", profile=profile)
    assert [op for op in tosa_operators(unfused) if op != "RESCALE"] == ["TABLE", "MUL"]


def test_scalar_tensor_becomes_full():
    assert rewritten(lambda: torch.scalar_tensor(2.0), [], "scalar-tensor-to-full") == ["full"]


@pytest.mark.parametrize("name", ["attention_causal", "attention_bool_mask", "attention_float_mask"])
def test_attention_is_two_products_and_a_softmax(name):
    left = rewritten(BY_NAME[name].source, BY_NAME[name].inputs, "decompose-sdpa")
    assert [op for op in left if op in ("matmul", "softmax")] == ["matmul", "softmax", "matmul"]


SHUFFLED = (
    "leaky_relu clamp_tensors equality silu no_inputs attention_causal attention_bool_mask softmax_lowest bilinear"
    " conv2d_norm_relu conv2d_large_stride conv_transpose2d transformer_layer where_computed index_put layer_norm"
)


@pytest.mark.parametrize("name", SHUFFLED.split())
@pytest.mark.parametrize("variant", ["fp", "u55"])
def test_any_order_of_passes_is_right(harness, tmp_path, name, variant):
    own, shuffle = load_profile({"fp": "tosa-fp"}.get(variant, variant)), random.Random(name + variant).sample
    stages = {stage: shuffle([entry.name for entry in entries], len(entries)) for stage, entries in own.stages.items()}
    (tmp_path / "shuffled.yaml").write_text(yaml.safe_dump({"stages": stages}))
    harness.verify(BY_NAME[name], variant, profile=tmp_path / "shuffled.yaml")
