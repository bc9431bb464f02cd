"""What the tests of the float graph's optimizations share."""

import torch
import torch.nn.functional as F

from armc.graph.driver import run_passes
from armc.graph.evaluation import evaluate
from armc.graph.network import import_program
from armc.graph.primitives import WEIGHTED
from armc.graph.symbol import shape_of
from armc.measure.calibration import calibration_for
from armc.measure.hardware import Hardware
from armc.pipeline.profile import load_profile
from armc.registry import Tally

from .case import Case
from .test_optimizations import applied, without


class Conv:
    """A convolution as a plain function, so that a case keeps the weights that a test gives it."""

    def __init__(self, inputs, outputs, kernel=1, stride=1, groups=1, padding=None, dilation=1):
        self.weight = torch.randn(outputs, inputs // groups, kernel, kernel) / (inputs // groups) ** 0.5 / kernel
        self.bias = 0.2 * torch.randn(outputs)
        self.geometry = stride, kernel // 2 if padding is None else padding, dilation, groups

    def __call__(self, x):
        return F.conv2d(x, self.weight, self.bias, *self.geometry)


@torch.no_grad()
def transformed(rule, model, shape):
    """The float graph after a transform. It is held against PyTorch on other and louder inputs than it was shown."""
    case, profile = Case("transformed", model, shape), load_profile("u55")
    network = import_program(case.program, ["x"])
    run_passes(network.graph, profile.passes("aten"), Tally())
    run_passes(network.graph, [*profile.passes("aten"), *profile.passes("fuse")], Tally())
    changed = rule.function(network.graph, calibration_for(network, case.samples), Hardware(128, 0.75, 1, False))
    network.graph.lint()

    def check_shape(node, y):
        assert y.shape[1:] == shape_of(node)

    inputs = 2 * torch.randn(3, *shape)
    answers = case.eager([(x,) for x in inputs])
    for ours, theirs in zip(evaluate(network.graph, [inputs], check_shape), answers, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5 * theirs.abs().max().item())
    return network.graph, changed


def weight_shapes(graph):
    return [shape_of(node.args[1]) for node in graph.nodes if node.target in WEIGHTED]


def speedup(harness, folder, name, case, variant):
    """Vela's cycles without a pass over those with it. The build with it must keep the numbers."""
    build = harness.verify(case, variant, optimize="speed")
    assert name in applied(build)
    plain = harness.compile(case, variant, optimize="speed", profile=without(name, folder))
    return plain.manifest.estimate.cycles / build.manifest.estimate.cycles
