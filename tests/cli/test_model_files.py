from pathlib import Path

import numpy as np
import pytest
import torch
from frontend import model_files as made

from armc import run

from .harness import armc

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.mark.parametrize("make", made.MAKERS)
def test_each_way_of_saving_a_model_compiles(make, tmp_path):
    torch.manual_seed(0)
    saved = make(tmp_path)
    samples = torch.randn(8, *saved.shape)
    np.save("data.npy", samples.numpy())
    armc("compile", *saved.arguments, "--target", "ethos-u85", "--calib", "data.npy", "-o", "out.pte").succeeded()
    (actual,) = run("out.pte", samples[0]).values()
    expected = saved.reference(samples[0]).detach().numpy()
    assert np.linalg.norm(actual[0] - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("make", "option"),
    [(made.whole_module, "--input-shape"), (made.class_in_main, "--code"), (made.state_dict, "--weights")],
)
def test_a_file_that_is_not_enough_names_the_option_to_add(make, option, tmp_path):
    make(tmp_path)
    armc("compile", "model.pt", "--target", "ethos-u85").refused(2, option)


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


def test_a_files_own_code_runs_only_with_trust():
    torch.save({"model": made.small_cnn(), "hook": LeavesAMark()}, "model.pt")
    arguments = ("check", "model.pt", "--input-shape", "1x3x8x8", "--target", "ethos-u85")
    armc(*arguments).refused(2, "--trust")
    assert not Path("mark").exists()
    armc(*arguments, "--trust").succeeded()
    assert Path("mark").exists()
