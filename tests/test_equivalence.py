"""A float pass that changes the model's results stops the compile, and is named."""

import pytest
import torch
from torch import nn

import armc

HEADER = "import torch\nfrom armc.passes.graph import arguments, aten\nfrom armc.registry import rewrites, transforms\n"
WRONG = {
    "a gain of half a percent": ("aten", "2.01 * (2 * x).sigmoid() - 1.005"),
    "one element": ("aten", "2 * (2 * x).sigmoid() - 1 + 0.05 * torch.eye(64)[0]"),
    "NaN in one element": ("fuse", "2 * (2 * x).sigmoid() - 1 + torch.eye(64)[0].neg().sqrt()"),
}


def compiled(tmp_path, stage, source):
    (tmp_path / "mine.py").write_text(HEADER + source)
    (tmp_path / "mine.yaml").write_text(f"disable: [fuse-tables]\nadd: {{{stage}: ['mine.py:wrong']}}")
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(8, 64), nn.Tanh()), torch.randn(16, 1, 8)
    return armc.compile(model, data[0], target="tosa-int", calibration=data, profile=tmp_path / "mine.yaml")


def rule(stage, formula):
    return f"@rewrites('{stage}', aten.tanh)\ndef wrong(node):\n    (x,) = arguments(node)\n    return {formula}\n"


@pytest.mark.parametrize(("stage", "formula"), WRONG.values(), ids=WRONG)
def test_a_wrong_rule_is_named_with_its_layer(tmp_path, stage, formula):
    with pytest.raises(armc.ArmcError, match="the pass wrong, on 1, changed output 0"):
        compiled(tmp_path, stage, rule(stage, formula))


def test_other_rounding_passes(tmp_path):
    build = compiled(tmp_path, "aten", rule("aten", "2 * (2 * x).sigmoid() - 1"))
    assert "wrong" in [applied.name for applied in build.manifest.passes]


def test_a_wrong_transform_is_named(tmp_path):
    source = """
@transforms()
def wrong(graph, calibration, hardware):
    (layer,) = graph.find_nodes(op="call_function", target=aten.linear.default)
    layer.args[1].meta["val"] = 1.005 * layer.args[1].meta["val"]
    return [layer]
"""
    with pytest.raises(armc.ArmcError, match="the pass wrong changed output 0"):
        compiled(tmp_path, "quantize", source)
