"""What a target cannot run, and what stops a compile."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armc
from armc.backends import backend
from armc.backends.ethos_u import vela
from armc.errors import ArmcError, InputError, UnsupportedError
from armc.pipeline.runner import Runner
from armc.tosa.flatbuffer import deserialize

from .case import Case, Function, uniform
from .harness import EIGHT_BITS
from .table import CASES
from .table.models import endless_loop

BY_NAME = {case.name: case for case in CASES}


class Gamma(nn.Module):
    def forward(self, x):
        return x.lgamma()


class Unsupported(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(70000, 2), nn.Sequential(nn.Linear(2, 2), Gamma())

    def forward(self, ids):
        return self.head(self.words(ids)).median(-1).values


def refusals(model, inputs, target, **options):
    with pytest.raises(UnsupportedError) as caught:
        armc.check(model, inputs, target=target, **options)
    assert caught.value.exit_code == 3
    return caught.value.refusals


def profile_with(folder, text):
    (folder / "profile.yaml").write_text(text)
    return folder / "profile.yaml"


def test_one_run_lists_every_operator_with_its_place_its_limit_and_a_way_out():
    ids = (torch.tensor([1, 5]),)
    found = {refusal.origin.operator: refusal for refusal in refusals(Unsupported(), ids, "ethos-u55")}
    assert {name: r.origin.module for name, r in found.items()} == {
        "embedding": "words",
        "lgamma": "head.1",
        "median": "",
    }
    assert found["lgamma"].origin.source == f"test_refusals.py:{inspect.getsourcelines(Gamma.forward)[1] + 1}"
    assert "4096 rows, not 70000; use an Ethos-U85" in found["embedding"].reason
    assert "replace it" in found["lgamma"].reason
    with pytest.raises(UnsupportedError) as caught:
        armc.compile(Unsupported(), ids, target="ethos-u55")
    assert set(caught.value.refusals) == set(found.values())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (endless_loop, "number of steps depends on the data"),
        (lambda x: x[x > 0], "shape that depends on the data"),
        (lambda x: x + torch.rand(2, 4), "no random numbers"),
        (lambda x: torch.normal(x, 0.01), "no random numbers"),
        (lambda x: F.max_pool1d(x, 2, return_indices=True), "gives no indices"),
        (lambda x: x.long() + 2**40, "does not fit"),
    ],
)
def test_a_refusal_gives_its_reason(function, reason):
    (refusal,) = refusals(Function(function), (torch.randn(2, 4),), "tosa-fp")
    assert reason in refusal.reason


@pytest.mark.parametrize(
    ("name", "rule"),
    [("integer_division", "long-division"), ("bitwise", "bitwise-by-fields"), ("where", "bools-to-integers")],
)
def test_what_a_disabled_pass_leaves_is_refused(tmp_path, name, rule):
    found = refusals(BY_NAME[name].program, None, "ethos-u55", profile=profile_with(tmp_path, f"disable: [{rule}]"))
    assert all(f"enable the pass {rule}" in refusal.reason for refusal in found)


def test_what_vela_refuses_is_traced_to_the_layer(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Upsample(scale_factor=3), nn.Conv2d(2, 2, 1))
    profile = profile_with(tmp_path, "disable: [repeat-pixels]")
    (refusal,) = refusals(model, (torch.randn(1, 2, 4, 4),), "ethos-u55", profile=profile)
    assert refusal.origin.module == "1" and "Vela cannot compile it" in refusal.reason


def test_vela_dying_is_traced_to_the_layer(monkeypatch):
    call = vela._Child.call

    def die_on_pooling(child, job):
        if any(value.op == "MAX_POOL2D" for value in deserialize(job[1]).operators()):
            child.process.kill()
        return call(child, job)

    monkeypatch.setattr(vela._Child, "call", die_on_pooling)
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.MaxPool2d(2), nn.Conv2d(2, 2, 1))
    (refusal,) = refusals(model, (torch.randn(1, 2, 4, 4),), "ethos-u85")
    assert refusal.origin.module == "1" and "Vela died" in refusal.reason


def pads(build):
    return [value for value in deserialize(build.tosa[0]).operators() if value.op == "PAD"]


@pytest.mark.parametrize("variant", ["u55", "u85"])
def test_no_pad_with_stored_zeros_reaches_a_convolution(harness, tmp_path, variant):
    """Vela would fold it in and lose the input's zero point."""

    def padded_with(value):
        model = Function(lambda conv, x: conv(F.pad(x, (1, 1, 1, 1), value=value)), nn.Conv2d(2, 3, 3))
        return Case("padded", model, lambda: uniform(-1, 3, 1, 2, 6, 6)().index_put_(CORNERS, torch.tensor([-1.0, 3])))

    zeros = harness.verify(padded_with(0), variant)
    spec = zeros.manifest.inputs[0]
    assert spec.zero_point != 0 and not pads(zeros)
    trap = padded_with(-spec.zero_point * spec.scale)
    build = harness.verify(trap, variant)
    assert "pad-by-concat" in {entry.name for entry in build.manifest.passes} and not pads(build)
    with pytest.raises(UnsupportedError, match="Vela would miscompile"):
        harness.compile(trap, variant, profile=profile_with(tmp_path, "disable: [pad-by-concat]"))


CORNERS = (torch.tensor(0), torch.tensor([0, 1]), torch.tensor(0), torch.tensor(0))


def test_unused_inputs_keep_their_place_and_stay_out_of_the_blob(harness):
    manifest = harness.compile(BY_NAME["unused_inputs"], "u55").manifest
    assert len(manifest.inputs) == 4
    assert manifest.partitions[0].inputs == manifest.inputs[1::2]


def test_an_input_that_vela_drops_stops_the_compile(harness, monkeypatch):
    finished = backend.finished

    def keep_every_input(graph, tally):
        form = finished(graph, tally)
        form.graph.inputs, form.used = graph.inputs, list(range(len(graph.inputs)))
        return form

    monkeypatch.setattr(backend, "finished", keep_every_input)
    with pytest.raises(ArmcError, match="its inputs or outputs are not those of the graph"):
        harness.compile(BY_NAME["unused_inputs"], "u55")


@pytest.mark.parametrize(
    ("stage", "source", "message"),
    [
        (
            "aten",
            "@rewrites('aten', aten.tanh)\ndef wrong(node): return arguments(node)[0].sin() * 2",
            "the pass wrong, on tanh,",
        ),
        ("tosa", "@rewrites('tosa', 'TABLE')\ndef wrong(g, value): return value.inputs[0]", "TOSA and NPU passes"),
    ],
)
def test_a_pass_that_changes_the_result_stops_the_compile(harness, tmp_path, stage, source, message):
    imports = "from armc.graph.symbol import arguments, aten\nfrom armc.registry import rewrites\n"
    (tmp_path / "wrong.py").write_text(imports + source)
    profile = profile_with(tmp_path, f"add: {{{stage}: ['wrong.py:wrong']}}")
    with pytest.raises(ArmcError, match=f"{message} changed output 0"):
        harness.compile(Case("tanh", torch.tanh, (4, 8)), "int", profile=profile)


@pytest.mark.parametrize("token", [-1, 50])
def test_running_with_an_index_out_of_range_is_bad_input(harness, token):
    build = harness.compile(BY_NAME["embedding"], "u85")
    with pytest.raises(InputError, match=f"index {token} on an axis of length 50"):
        Runner(build)(torch.full((2, 5), token).numpy())


def summing(count):
    layer = nn.Linear(count, 1, bias=False)
    nn.init.uniform_(layer.weight, 0.9, 1, torch.Generator().manual_seed(0))
    return layer


@pytest.mark.parametrize("model", [Function(lambda x: x @ x.mT), summing(100_000)], ids=["matmul", "linear"])
def test_a_sum_that_could_overflow_the_accumulator_is_refused(model):
    samples = [(x,) for x in torch.rand(4, 1, 2, 100_000, generator=torch.Generator().manual_seed(0))]
    with pytest.raises(UnsupportedError, match="100000 products could overflow"):
        armc.compile(torch.export.export(model, samples[0]), target="tosa-int", calibration=samples, profile=EIGHT_BITS)
