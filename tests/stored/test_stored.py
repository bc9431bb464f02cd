"""What armc 0.1.0 stored still opens whole. `answers.npz` holds what that version computed from each file."""

from pathlib import Path

import numpy as np
import pytest
import torch
from old_models import Residual, samples

import armc

HERE = Path(__file__).parent
ANSWERS = np.load(HERE / "answers.npz")


@pytest.mark.parametrize("name", ["residual-u85.pte", "residual-tosa.tosa", "remembers.pte", "ranks.pte"])
def test_a_build_gives_the_answers_that_it_gave(name):
    (outputs,) = armc.run(HERE / name, samples()[:4]).values()
    np.testing.assert_array_equal(outputs, ANSWERS[Path(name).stem])


def test_a_build_with_a_right_stream_is_verified():
    assert armc.verify(HERE / "residual-u85.pte", Residual(), samples()).outputs[0].sqnr > 25


def test_a_build_with_a_wrong_stream_has_to_be_compiled_again():
    with pytest.raises(armc.ArmcError, match=r"(?i)compile.* again"):
        armc.verify(HERE / "residual-u55.pte", Residual(), samples())


@pytest.mark.parametrize(
    "options",
    [
        {"target": "ethos-u55", "profile": HERE / "u55.yaml"},
        {"target": "ethos-u85", "profile": HERE / "u85.yaml"},
        {"board": HERE / "board.yaml"},
    ],
)
def test_profiles_and_boards_give_right_builds(options):
    build = armc.compile(Residual(), samples()[0], calibration=samples(), **options)
    (ours,), floats = armc.run(build, samples()).values(), Residual()(samples()[:, 0]).detach().numpy()
    assert np.square(ours[:, 0] - floats).mean() < 0.003 * floats.var()


def test_a_qat_checkpoint_computes_what_it_did():
    module = armc.prepare_qat(Residual(), samples()[0], target="ethos-u85", calibration=samples())
    module.load_state_dict(torch.load(HERE / "qat.pt"))
    np.testing.assert_allclose(module.eval()(samples()[:4, 0]).detach(), ANSWERS["qat"], atol=1e-6)
