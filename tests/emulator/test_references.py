"""The emulator against truths that are not armc's. scripts/check_emulator.py runs more seeds."""

import numpy as np
import pytest

from armc.backends.ethos_u.targets import NPUS

from . import tflite_models, tosa_graphs
from .programs import Setting, seeded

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
