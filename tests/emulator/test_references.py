"""The emulator against truths that are not armc's. scripts/check_emulator.py runs more seeds."""

from itertools import product

import numpy as np
import pytest

from armc.backends.ethos_u.emulator import Emulator
from armc.backends.ethos_u.targets import NPUS

from . import tflite_models, tosa_graphs
from .editing import commands_of
from .programs import WEIGHT_KINDS, Setting, compile_model, random_weights, seeded

EVERY_NPU = range(len(NPUS))


@pytest.mark.parametrize(("name", "dtype"), tflite_models.KINDS)
def test_tflite_operators_equal_litert(name, dtype):
    for seed in EVERY_NPU if "CONV_2D" in name else EVERY_NPU[len(name + dtype) % 3 :: 3]:
        rng, setting = seeded(name + dtype, seed)
        errors = tflite_models.random_case(name, dtype, rng).errors(setting)
        assert np.abs(errors).max() <= tflite_models.tolerance(name, dtype), setting


@pytest.mark.parametrize("name", tosa_graphs.U85_BUILDERS)
def test_tosa_operators_equal_the_reference_model(name):
    for seed in EVERY_NPU:
        rng, setting = seeded(name, seed)
        if name in tosa_graphs.builders(setting.family):
            assert not tosa_graphs.random_case(name, setting.family, rng).errors(setting).any(), setting


@pytest.mark.parametrize("npu", ["ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("name", ["TANH", "LOGISTIC"])
def test_16_bit_curves_equal_litert_from_end_to_end(npu, name):
    rng = np.random.default_rng(0)
    m = tflite_models.Model(rng, np.int16)
    x = m.input([1, 64, 64, 64], scale=1 / 2500)
    case = tflite_models.answered(m.serialize(m.apply(name, [x], m.activation(x.shape, 1 / 32768))), rng)
    assert len(np.unique(case.inputs[0])) == 65536
    assert not case.errors(Setting(npu)).any()


@pytest.mark.parametrize("npu", [name for name in NPUS if "u85" in name])
def test_every_weight_format_of_the_u85(npu):
    """With few outputs for each weight and all of them in SRAM, decoding is the bottleneck that the fast form cures."""
    rng, formats = np.random.default_rng(0), set()
    for kind, (taps, depth), dtype in product(WEIGHT_KINDS, [(1, 200), (5, 12)], [tosa_graphs.I8, tosa_graphs.I16]):
        g, weights = tosa_graphs.Graph(rng, "u85"), random_weights(rng, [150, taps, taps, depth], kind)
        y = g.weighted(
            "CONV2D", g.input(dtype, [1, taps, taps + 1, depth]), weights, [1, 1, 2, 150], [0] * 4, [1, 1], [1, 1]
        )
        g.block.addOutput(y.name)
        case = tosa_graphs.answered(bytes(g.serializer.serialize()), g.samples)
        program = compile_model(case.model, Setting(npu, "Sram_Only"))
        assert Emulator(program)(case.inputs)[0].tobytes() == case.outputs[0].tobytes(), (kind, taps, dtype)
        formats.add(dict(commands_of(program))["WEIGHT_FORMAT"])
    assert 0x01 in formats  # fast
    assert formats & {0x10, 0x11}  # sparse
