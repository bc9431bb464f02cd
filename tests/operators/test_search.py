"""The search gives only a stream that it has executed and found right."""

import pytest
import torch
from torch import nn

from armc.backends.ethos_u.agreement import difference
from armc.backends.ethos_u.forms import alternatives
from armc.backends.ethos_u.search import Goal, search
from armc.errors import ArmcError, InputError
from armc.lowering import elementwise
from armc.registry import Tally
from armc.tosa.builder import Builder
from armc.tosa.ir import INT32, Graph
from armc.tosa.noise import real_and_noise

from .case import Case, integers
from .harness import EIGHT_BITS
from .streams import PROFILES
from .vela_faults import FAULTS, INT8

BY_NAME = {repr(fault): fault for fault in FAULTS}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        return x + self.branch(x).relu()


def test_the_addition_that_vela_gets_wrong_is_stopped_and_its_layer_is_named(harness, monkeypatch, tmp_path):
    """Two unequal whole factors, with the repairs believing that they are safe."""
    monkeypatch.setitem(elementwise.COARSE_FACTOR, torch.int8, 1024)
    monkeypatch.setattr(elementwise, "_ratio", lambda ratio, _: round(1024 * ratio) / 1024)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), Residual(), nn.Tanh(), nn.Conv2d(8, 4, 1))
    with pytest.raises(ArmcError, match=r"^add in 2 .*every command stream") as raised:
        harness.compile(
            Case("residual", model, (1, 3, 12, 12)), "u55", profile=EIGHT_BITS, output=tmp_path / "model.pte"
        )
    assert raised.value.exit_code == 1
    assert not list(tmp_path.iterdir())


def test_samples_that_overflow_are_the_users_to_mend(harness):
    case = Case("overflow", lambda x: x + x, integers(2**30, 2**30 + 9, 3, 10))
    with pytest.raises(InputError, match=r"^add in .*an int32 overflows"):
        harness.compile(case, "u55")


def searched(bench, name, goal="balanced"):
    """Without the repairs, and with only zeros as a real sample."""
    fault = BY_NAME[name]
    graph, examples = fault.subject()
    zeros = [torch.zeros(x.shape, dtype=x.dtype) for x in graph.inputs]
    chosen = search([graph], bench.vela(fault.setting.npu), Goal(goal), [zeros])
    assert difference(chosen.compiled, examples) is None
    return chosen


def test_a_wrong_cascade_gives_way_to_another_schedule(bench):
    rejected = searched(bench, "overwritten_rows-u55", "size").rejected
    assert rejected and all(rejection.is_from_cascading for rejection in rejected)
    assert "cascading is at fault" in str(rejected[0])


@pytest.mark.parametrize("name", ["slice_then_maximum-u85", "transpose_then_concat-u55"])
def test_a_fault_that_only_noise_shows_leads_to_the_plainest_form(bench, name):
    chosen = searched(bench, name)
    assert chosen.rejected and not chosen.rejected[0].is_from_cascading
    assert chosen.compiled.scheduler["disable_feature"] == "Grouping|Cascading"


def spans(graph, sample):
    *_, (inputs, _) = real_and_noise(graph, [sample], 1)
    return [(int(x.min()), int(x.max())) for x in inputs]


def test_noise_narrows_only_the_int32_that_would_overflow():
    g = Builder()
    inputs = [g.input((5000,), encoding) for encoding in (INT8, INT32, INT32)]
    graph = Graph(inputs, [g.elementwise("MUL", g.widen(inputs[0]), inputs[1]), g.elementwise("CLZ", inputs[2])])
    narrow, factor, other = spans(graph, [torch.zeros(5000, dtype=x.dtype) for x in inputs])
    assert narrow == (-128, 127) and 2**14 < factor[1] < 2**15 and other[1] > 2**30


@pytest.mark.parametrize("family", ["u55", "u85"])
def test_noise_keeps_indices_in_range_and_the_rows_at_full_range(bench, family):
    g = Builder()
    rows, indices = g.input((1, 10, 500), INT8), g.input((1, 200), INT32)
    graph = Graph([rows, indices], [g.emit("GATHER", [rows, indices], (1, 200, 500), INT8)])
    *_, plainest = alternatives(graph, bench.vela(f"ethos-{family}"), PROFILES[family].passes("npu"), Tally())
    sample = [torch.zeros(rows.shape, dtype=torch.int8), torch.arange(200).int()[None] % 10]
    assert spans(plainest.graph, sample) == [(-128, 127), (0, 9)]
