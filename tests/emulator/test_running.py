"""The interface: samples, regions and containers."""

from dataclasses import replace
from fractions import Fraction
from math import ceil, floor
from types import SimpleNamespace

import numpy as np
import pytest

from armc.backends.ethos_u.emulator import DataError, Emulator, StreamError, run
from armc.backends.ethos_u.emulator.scaling import Rounding, Scale

from . import tflite_models, tosa_graphs
from .editing import edited
from .programs import Setting, compile_model, noise
from .tosa_graphs import I8, I32

U85 = Setting("ethos-u85-256")
DEDICATED = Setting("ethos-u65-512", "Dedicated_Sram_384KB")


@pytest.fixture(scope="module")
def case():
    return tflite_models.random_case("network", "int8", np.random.default_rng(1))


def compiled(build):
    model, inputs = tosa_graphs.serialized(build, "u85", np.random.default_rng(0))
    return Emulator(compile_model(model, U85)), inputs


def test_a_result_does_not_depend_on_the_other_samples(case):
    emulator = Emulator(compile_model(case.model, U85))
    (many,) = emulator([np.concatenate([x] * 41) for x in case.inputs])
    assert np.array_equal(many.ravel(), np.concatenate([case.outputs[0]] * 41).ravel())
    assert len(emulator([x[:0] for x in case.inputs])[0]) == 0


def test_run_works_in_place_on_the_callers_regions(case):
    program = compile_model(case.model, DEDICATED)
    scratch, fast = np.zeros(program.scratch, np.uint8), np.zeros(program.fast_scratch, np.uint8)
    for place, x in zip(program.inputs, case.inputs, strict=True):
        scratch[place.address :][: x[0].size] = x[0].ravel().view(np.uint8)
    run(program.command_stream, {0: np.frombuffer(program.weights, np.uint8), 1: scratch, 2: fast})
    expected = case.outputs[0][0]
    assert scratch[program.outputs[0].address :][: expected.size].tobytes() == expected.tobytes()


def test_fast_scratch_is_checked_if_stated_and_else_measured(case):
    program = compile_model(case.model, DEDICATED)
    unstated = Emulator(SimpleNamespace(**{k: v for k, v in vars(program).items() if k != "fast_scratch"}))
    assert 0 < unstated.fast_scratch <= program.fast_scratch
    assert unstated(case.inputs)[0].tobytes() == case.outputs[0].tobytes()
    with pytest.raises(StreamError, match="outside region 2"):
        Emulator(replace(program, fast_scratch=unstated.fast_scratch - 1))


def test_the_second_container_format_runs(case):
    program = compile_model(case.model, U85, "COP2")
    assert program.command_stream.startswith(b"COP2")
    assert Emulator(program)(case.inputs)[0].tobytes() == case.outputs[0].tobytes()


def test_memory_that_nothing_wrote_is_noise(case):
    program = compile_model(case.model, U85)
    unused = SimpleNamespace(shape=(4096,), element_size=1, address=program.scratch, region=1)
    (y,) = Emulator(replace(program, scratch=program.scratch + 4096, outputs=[unused]))(case.inputs)
    assert len(np.unique(y[0])) == 256


def test_inputs_of_the_wrong_size_are_refused(case):
    emulator, (x, *rest) = Emulator(compile_model(case.model, U85)), case.inputs
    for inputs in ([], [x[:, :, 1:], *rest], [x.astype(np.int16), *rest]):
        with pytest.raises(StreamError, match="input"):
            emulator(inputs)


def test_data_with_no_defined_result_is_told_from_a_bad_stream():
    emulator, (rows, indices) = compiled(tosa_graphs.gather)
    with pytest.raises(DataError, match="index -1"):
        emulator([rows, np.full_like(indices, -1)])
    emulator, (a, b) = compiled(tosa_graphs.divide)
    with pytest.raises(DataError, match="division by zero"):
        emulator([a, np.zeros_like(b)])


def test_samples_take_their_own_branches():
    emulator, (_, x) = compiled(tosa_graphs.loop)
    counts = np.array([[0], [5], [2]], I32)
    assert np.array_equal(emulator([counts, x])[1].reshape(3, -1), x.reshape(3, -1) << counts)


def test_sums_beyond_float32_are_exact():
    """Every weight and input is near its largest, so the sums need 27 bits."""
    rng = np.random.default_rng(0)
    weights, x = noise(rng, (8, 1, 1, 4000), I8, 120), noise(rng, (2, 1, 1, 1, 4000), I8, 120)

    def build(g):
        constants = g.constant(weights, I8), g.constant([0] * 8, I32), g.constant(-128, I8), g.constant(0, I8)
        attributes = [0] * 4, [1, 1], [1, 1], False, tosa_graphs.TYPES[I32]
        return g.apply("CONV2D", [g.input(I8, [1, 1, 1, 4000]), *constants], *attributes, shape=[1, 1, 1, 8], dtype=I32)

    emulator, _ = compiled(build)
    expected = (x.reshape(2, -1).astype(int) + 128) @ weights.reshape(8, -1).T
    assert np.array_equal(emulator([x])[0].reshape(2, 8), expected)


HALF = Fraction(1, 2)
DEFINITIONS = {
    Rounding.NATURAL: lambda x: floor(x + HALF),
    Rounding.AWAY_FROM_ZERO: lambda x: floor(x + HALF) if x > 0 else ceil(x - HALF),
    Rounding.TOWARD_ZERO: int,
    Rounding.FLOOR: floor,
}


@pytest.mark.parametrize("rounding", DEFINITIONS)
@pytest.mark.parametrize(("multiplier", "shift"), [(1, 0), (1, 1), (3, 2), (1 << 30, 30), ((1 << 32) - 1, 63)])
def test_scaling_equals_rational_arithmetic_even_beyond_64_bits(rounding, multiplier, shift):
    for peak in (9, 1 << 39):
        values = np.random.default_rng(0).integers(-peak, peak, 200)
        expected = [DEFINITIONS[rounding](Fraction((x - 2) * multiplier, 1 << shift)) for x in values.tolist()]
        assert Scale(multiplier, shift, rounding, bias=-2)(values, peak).tolist() == expected


@pytest.mark.parametrize(
    ("npu", "name", "scale"),
    [
        ("ethos-u85-256", "AVERAGE_POOL_2D", 0x2022_4000_0001),
        ("ethos-u55-128", "AVERAGE_POOL_2D", 0x23_8000_0001),
        ("ethos-u55-128", "MAX_POOL_2D", 0x23_8000_0001),
    ],
)
def test_pools_ignore_the_scale_that_earlier_velas_give_them(npu, name, scale):
    rng = np.random.default_rng(0)
    m = tflite_models.Model(rng, np.int8)
    x, options = m.input([1, 6, 6, 32]), tflite_models.schema.Pool2DOptionsT(tflite_models.SAME, 1, 1, 4, 4)
    case = tflite_models.answered(m.serialize(m.apply(name, [x], m.like(x), options)), rng)
    program = edited(compile_model(case.model, Setting(npu)), OFM_SCALE=scale)
    assert Emulator(program)(case.inputs)[0].tobytes() == case.outputs[0].tobytes()
