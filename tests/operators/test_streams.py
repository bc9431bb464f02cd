"""The command streams compute what their TOSA does, with no help from the search."""

import itertools
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from armc.backends.ethos_u.forms import alternatives
from armc.registry import Tally
from armc.tosa.builder import Builder
from armc.tosa.convolution import Convolution
from armc.tosa.executor import Executor
from armc.tosa.flatbuffer import serialize
from armc.tosa.ir import BOOL, INT32, INT48, Graph
from armc.tosa.noise import Example

from .streams import PROFILES, Setting, Subject, random_setting, random_subject
from .vela_faults import FAULTS, INT8, INT16, convolved

LEFT_TO_THE_SEARCH = {"overwritten_rows"}


@pytest.mark.parametrize("fault", FAULTS, ids=repr)
def test_vela_has_the_fault_and_armc_avoids_it(bench, fault):
    subject = fault.subject()
    assert bench.judge_as_it_is(subject, fault.setting).kind != "right"
    repaired = bench.judge(subject, fault.setting)
    assert repaired.kind == "right" or fault.build.__name__ in LEFT_TO_THE_SEARCH, repaired.reason


def test_every_fault_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/vela-faults.md").read_text()
    assert not [fault for fault in FAULTS if f"`{fault.build.__name__}`" not in page]


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_random_graphs(bench, first):
    subjects = {seed: subject for seed in range(first, first + 10) if (subject := random_subject(seed))}
    assert len(subjects) > 5
    for (seed, subject), family in itertools.product(subjects.items(), ("u55", "u65", "u85")):
        verdict = bench.judge(subject, random_setting(seed, family))
        assert verdict.kind in ("right", "refused", "cascade"), (seed, family, verdict.reason)


def test_stripes_do_not_part_an_accumulator_from_its_rescale(bench):
    g = Builder()
    x = g.input((1, 30, 16, 4), INT16)
    graph = Graph([x], [convolved(convolved(x, 32, pad=(2, 0, 0, 0)), 4, (3, 3))])
    forms = alternatives(graph, bench.vela("ethos-u85"), PROFILES["u85"].passes("npu"), Tally())
    assert not [y for form in forms for y in form.graph.operators() if y.op == "SLICE" and y.dtype is INT48]


EDGES = torch.tensor([-(2**31), 1 - 2**31, -(2**30) - 1, -(2**30), -5, -1, 0, 1, 4, 2**30, 2**31 - 2, 2**31 - 1]).int()
COUNTS = torch.tensor([0, 1, 2, 3, 7, 8, 15, 16, 17, 29, 30, 31]).int()
DIVISORS = EDGES.where(EDGES.long().abs() > 1, 3)


@pytest.mark.parametrize(
    ("op", "truth", "second"),
    [
        ("MAXIMUM", torch.maximum, EDGES),
        ("MINIMUM", torch.minimum, EDGES),
        ("GREATER", torch.gt, EDGES),
        ("EQUAL", torch.eq, EDGES),
        ("ARITHMETIC_RIGHT_SHIFT", torch.bitwise_right_shift, COUNTS),
        ("INTDIV", lambda x, y: x.div(y, rounding_mode="trunc"), DIVISORS),
        ("BITWISE_XOR", torch.bitwise_xor, EDGES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_int32_on_the_u55_is_right_at_the_edges_and_valid_tosa(bench, harness, op, truth, second):
    g, operands = Builder(), [x[None, None].contiguous() for x in torch.meshgrid(EDGES, second, indexing="ij")]
    inputs = [g.input(x.shape, INT32) for x in operands]
    graph, expected = Graph(inputs, [g.elementwise(op, *inputs)]), truth(*operands)
    verdict = bench.judge(Subject(graph, [Example(operands, [expected])]), Setting("ethos-u55", None, {}, 0))
    assert verdict.kind == "right", verdict.reason
    form, *_ = alternatives(graph, bench.vela("ethos-u55"), PROFILES["u55"].passes("npu"), Tally())
    (actual,) = harness.reference.run(serialize(form.graph).content, [x.numpy() for x in operands])
    assert actual.ravel().tolist() == expected.int().ravel().tolist()


@pytest.mark.parametrize(
    ("build", "truth"),
    [
        (lambda g, x: g.clamp(x, -300, 20000), lambda x: x.clamp(-300, 20000)),
        (lambda g, x: g.elementwise("MAXIMUM", x, -(2**22)), lambda x: x.clamp(min=-(2**22))),
        (lambda g, x: g.elementwise("GREATER_EQUAL", x, 2**22), lambda x: x >= 2**22),
    ],
    ids=["clamp", "maximum", "comparison"],
)
def test_int32_against_a_small_constant_on_the_u55(bench, build, truth):
    near = torch.tensor([2**power + step for power in (15, 16, 22, 23, 24) for step in (-1, 0, 1)]).int()
    g, operand = Builder(), torch.cat([EDGES, near, -near])[None]
    x = g.input(operand.shape, INT32)
    subject = Subject(Graph([x], [build(g, x)]), [Example([operand], [truth(operand)])])
    assert bench.judge(subject, Setting("ethos-u55", None, {}, 0)).kind == "right"


@pytest.mark.parametrize("npu", ["ethos-u55", "ethos-u85"])
def test_a_convolution_that_rounds_twice_agrees_with_the_reference_model(bench, harness, npu):
    torch.manual_seed(0)
    g = Builder()
    x, sample = g.input((1, 8, 8, 16), INT8), torch.randint(-20, 20, (1, 8, 8, 16), dtype=torch.int8)
    once = Convolution.exact(torch.randint(-2, 3, (16, 1, 1, 16)), x, INT8, 0.23)
    graph = Graph([x], [once.build(g, x), replace(once, rounds_twice=True).build(g, x)])
    single, double = expected = [
        torch.tensor(y) for y in harness.reference.run(serialize(graph).content, [sample.numpy()])
    ]
    assert not torch.equal(single, double)
    assert torch.equal(Executor(graph)(sample)[1].flatten(), double.flatten())
    assert bench.judge(Subject(graph, [Example([sample], expected)]), Setting(npu, None, {}, 0)).kind == "right"


def test_a_bool_input_can_be_an_output_on_the_u55(bench):
    x, flags = Builder().input((1, 8), BOOL), torch.arange(8)[None] % 3 == 0
    subject = Subject(Graph([x], [x]), [Example([flags], [flags])])
    assert bench.judge(subject, Setting("ethos-u55", None, {}, 0)).kind == "right"
