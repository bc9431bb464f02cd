import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armc
from armc import api
from armc.artifacts.containers.pte import file as pte
from armc.artifacts.containers.pte.program import DelegateCall
from armc.artifacts.containers.pte.runtime import HostMethod
from armc.artifacts.inspect import describe
from armc.graph.network import import_program
from armc.pipeline.kernels import kernel_program
from armc.pipeline.partition import partition
from armc.quantize.pt2e import OPS

SHAPE = (1, 4, 9, 8)


def ranked(x):
    """Too many values for an NPU to sort, and ExecuTorch has a kernel for it."""
    return x.flatten(1).topk(x.numel()).values.reshape(x.shape)


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))
        self.register_buffer("total", torch.full(SHAPE, 0.5))
        self.function = forward

    def forward(self, *inputs):
        return self.function(self, *inputs)


def samples(count=16):
    return torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(count))


def compiled(model, inputs=1, **options):
    data = [samples() * (index + 1) for index in range(inputs)]
    options = {"target": "ethos-u55", "calibration": data if inputs > 1 else data[0], "cpu_fallback": True} | options
    return armc.compile(model, tuple(column[0] for column in data), **options)


def assert_close(build, model, data, least=22):
    """Independent of armc's own measurements: consecutive calls of the module itself."""
    with torch.no_grad():
        calls = [[y.clone() for y in torch.utils._pytree.tree_leaves(model(*row))] for row in zip(*data, strict=True)]
    actual = armc.run(build, data if len(data) > 1 else data[0]).values()
    for ours, floats in zip(actual, map(np.stack, zip(*calls, strict=True)), strict=True):
        assert (ours.shape, ours.dtype) == (floats.shape, floats.dtype)
        assert np.square(ours - floats).sum() <= np.square(floats).sum() * 10 ** (-least / 10)


def between(net, x):
    return net.b(ranked(net.a(x).relu()))


def parallel(net, x):
    """Cutting in program order would give three partitions."""
    first = net.a(x)
    left = net.b(ranked(first))
    return left + ranked(net.c(x)) + first


def accumulates_on_the_npu(net, x):
    net.total.copy_(0.5 * net.total + net.a(x))
    return ranked(net.total)


def accumulates_across_parts(net, x):
    before = net.total.clone()
    net.total.copy_(0.5 * ranked(net.a(before)) + x)
    return net.b(net.total), before


def keeps_a_transposed_copy(net, x):
    y = (net.total + net.a(x)).transpose(2, 3).reshape(SHAPE) / 2
    net.total.copy_(y)
    return y, ranked(x)


CASES = {
    "between": (between, 2),
    "parallel": (parallel, 2),
    "views around it": (lambda net, x: ranked(net.a(ranked(x.permute(0, 1, 3, 2)))).flatten(1), 1),
    "odd outputs": (lambda net, x: (y := net.a(x), ranked(y), y, x, torch.ones(3), net.total), 1),
    "a constant alone": (lambda net, x: (net.total, ranked(net.a(x))), 1),
    "state on the NPU": (accumulates_on_the_npu, 1),
    "state that is an output": (keeps_a_transposed_copy, 1),
    "state across parts": (accumulates_across_parts, 2),
    "complex numbers": (lambda net, x: net.a(torch.fft.rfft(ranked(x)).abs()), 1),
    "nothing for the NPU": (lambda net, x: ranked(x), 0),
}


@pytest.mark.parametrize(("forward", "partitions"), CASES.values(), ids=CASES)
def test_the_parts_give_the_models_answers(forward, partitions, tmp_path):
    compiled(Net(forward)).save(tmp_path / "model.pte")
    build = armc.load(tmp_path / "model.pte")
    (method,), manifest = describe(build.pte).methods, build.manifest
    assert len(manifest.partitions) == len(method.delegates) == partitions
    assert manifest.cpu_ops and manifest.kernels == method.kernels
    assert manifest.estimate.ram == method.ram
    assert_close(build, Net(forward), [samples(12)])


@pytest.mark.parametrize("io", ["native", "float"])
def test_only_tensors_of_the_npu_alone_are_native(io):
    model = Net(lambda net, x, y, unused: (net.b(net.a(x) + ranked(y)), ranked(y)))
    build = compiled(model, inputs=3, io=io, target="ethos-u85")
    native = [spec.scale is not None for spec in (*build.manifest.inputs, *build.manifest.outputs)]
    assert native == [io == "native", False, False, io == "native", False]
    assert_close(build, model, [samples(12), 2 * samples(13)[1:], samples(12)])


def test_state_that_one_partition_owns_stays_quantized_and_in_place():
    build = compiled(Net(accumulates_on_the_npu))
    (call,) = (call for call in pte.read(build.pte).methods[0].program.calls if isinstance(call, DelegateCall))
    assert build.manifest.state[0].scale and call.arguments[1] is call.arguments[-1]
    assert build.manifest.cpu_ops.count("topk") == 1
    assert "aten::topk.values" in build.manifest.kernels


def test_only_the_refused_call_of_a_line_moves_with_its_constants():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.large, self.head = torch.randn(4, 8), torch.randn(70_000, 8), nn.Linear(8, 4)

        def forward(self, ids):
            return self.head(F.embedding(ids.clamp(max=3), self.small) + F.embedding(ids, self.large))

    model, ids = Tables(), torch.randint(70_000, (16, 1, 5))
    build = armc.compile(model, ids[0], target="ethos-u55", calibration=ids, cpu_fallback=True)
    assert build.manifest.cpu_ops == ["embedding"]
    assert_close(build, model, [ids])


def test_a_model_that_needs_no_fallback_gives_the_same_bytes():
    builds = [compiled(Net(lambda net, x: net.a(x)), cpu_fallback=flag) for flag in (False, True)]
    assert builds[0].files("model.pte") == builds[1].files("model.pte")


def test_operators_without_a_kernel_are_all_refused():
    model = Net(lambda net, x: net.b(ranked(net.a(x)).cummax(1).values).flatten().kthvalue(99).values)
    with pytest.raises(armc.UnsupportedError, match="no kernel") as refused:
        compiled(model)
    assert [refusal.origin.operator for refusal in refused.value.refusals] == ["cummax", "kthvalue"]
    assert all(refusal.origin.source.startswith("test_fallback.py:") for refusal in refused.value.refusals)


def test_budgets_hold_for_the_whole_program(tmp_path):
    build = compiled(Net(between), min_sqnr=26, save_profile=tmp_path / "saved.yaml")
    estimate = build.manifest.estimate
    assert build.manifest.errors[0].sqnr >= 26
    assert [layer.module for layer in build.manifest.layers if layer.weight_bytes] == ["a", "b"]
    assert compiled(Net(between), min_sqnr=26, profile=tmp_path / "saved.yaml").pte == build.pte
    with pytest.raises(armc.BudgetError, match=r"(?s)SRAM.*flash.*cycles"):
        limits = {
            "max_sram": estimate.planned,
            "max_flash": 0.8 * estimate.flash // 1,
            "max_cycles": 2 * estimate.cycles // 3,
        }
        compiled(Net(between), min_sqnr=26, **limits)


def test_a_profile_sets_precision_in_whichever_partition_has_the_module(tmp_path):
    (tmp_path / "wide.yaml").write_text("format: 1\nquantization:\n  precision: {b: 16}\n")
    build = compiled(Net(between), profile=tmp_path / "wide.yaml", calibration=None)
    assert build.manifest.outputs[0].dtype == "int16"
    assert build.manifest.quantization.data != "calibration"
    found = api.verify(build, Net(between), samples(3), reference=True)
    assert found.reference_samples == 3 and found.outputs[0].cosine > 0.999


INDEX, WEIGHT = torch.tensor([2, 0]), torch.linspace(-1, 1, 144).view(4, 4, 3, 3)
ARGUMENT_KINDS = {
    "tensor lists": lambda x: torch.cat(x.split(3, 2), 1),
    "optional tensors": lambda x: x[:, :, INDEX],
    "strings": lambda x: F.gelu(x, approximate="tanh").div(0.3, rounding_mode="floor"),
    "float lists": lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
    "constants and layouts": lambda x: F.conv2d(x.transpose(2, 3), WEIGHT.transpose(0, 1)).permute(0, 2, 3, 1).exp(),
    "scalars": lambda x: x.where(x > 0, -0.0).cumsum(1).sum(),
}


@pytest.mark.parametrize("function", ARGUMENT_KINDS.values(), ids=ARGUMENT_KINDS)
def test_kernel_calls_survive_the_container(function):
    x = samples()[0]
    network = import_program(torch.export.export(Net(lambda net, x: function(x)), (x,)), ["x"])
    (part,) = partition(network, set(network.graph.nodes))
    program = pte.read(pte.write(kernel_program(part, {part.inputs["x"]: x}))).methods[0].program
    torch.testing.assert_close(torch.from_numpy(HostMethod(program)([x.numpy()])[0]), function(x))


def rounded(x, scale):
    grid = (scale, 0, -128, 127, torch.int8)
    return OPS.dequantize_per_tensor(OPS.quantize_per_tensor(x, *grid), *grid)


def test_a_quantized_model_keeps_its_scales_in_every_part():
    def forward(net, x):
        first = rounded(F.conv2d(rounded(x, 0.03), rounded(WEIGHT, 0.021), padding=1), 0.1)
        return rounded(ranked(rounded(rounded(ranked(first), 0.1137) + first, 0.2)), 0.25)

    build = compiled(Net(forward), calibration=None)
    scales = [{round(x.scale, 6) for x in (*part.inputs, *part.outputs)} for part in build.manifest.partitions]
    assert scales == [{0.03, 0.1}, {0.1, 0.1137, 0.2}]
    assert not [note for note in build.manifest.notes if "were rounded" in note]
    assert_close(build, Net(forward), [samples(12)], least=45)


def test_a_profile_pins_modules_to_the_cpu(tmp_path):
    def forward(net, x):
        return net.c(net.b(net.a(x).relu()))

    (tmp_path / "front.yaml").write_text("cpu: [a]\n")
    build = compiled(Net(forward), profile=tmp_path / "front.yaml", cpu_fallback=False)
    assert build.manifest.cpu_ops == ["conv2d"] and len(build.manifest.partitions) == 1
    assert_close(build, Net(forward), [samples(12)])
    (tmp_path / "front.yaml").write_text("cpu: [stft]\n")
    with pytest.raises(armc.InputError, match="matches no module"):
        compiled(Net(forward), profile=tmp_path / "front.yaml")
