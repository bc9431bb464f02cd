"""What a budget and a floor buy, and what they never do."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import armc
from armc.pipeline.budgeting import decision
from armc.report.build import build_report
from armc.report.layout import console

from .harness import CALIBRATION, LABELS, MODEL, UNSEEN, answers, compiled, decibels, exact


def share(name, factor):
    return int(factor * getattr(exact().manifest.estimate, name))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    profile = tmp_path_factory.mktemp("fitted") / "saved.yaml"
    return compiled(max_cycles=share("cycles", 0.55), min_sqnr=10, save_profile=profile), profile


def test_a_budget_that_the_exact_build_meets_starts_no_search(monkeypatch):
    monkeypatch.setattr(decision, "Workshop", None)
    build = compiled(max_cycles=share("cycles", 2), max_flash=share("flash", 2))
    assert build.manifest.compression is None
    assert torch.equal(answers(build), answers(exact()))


def test_a_fitted_build_fits_and_says_what_it_lost(fitted, capsys):
    build, record = fitted[0], fitted[0].manifest.compression
    assert share("cycles", 0.45) < build.manifest.estimate.cycles <= share("cycles", 0.55)
    assert record.fitted.cycles == build.manifest.estimate.cycles
    assert 10 <= record.fitted.sqnr < record.exact.sqnr
    assert decibels(build) == pytest.approx(record.fitted.sqnr, abs=2)
    with (terminal := console(None)).capture() as report:
        terminal.print(build_report(build.manifest))
    assert record.recipe.cuts
    assert all(f"{cut}" in report.get() for cut in record.recipe.cuts)


def test_its_profile_rebuilds_it(fitted):
    assert compiled(profile=fitted[1]).pte == fitted[0].pte


def test_its_profile_refuses_what_it_does_not_suit(fitted, tmp_path):
    with pytest.raises(armc.InputError, match="does not suit this model"):
        compiled(nn.Sequential(nn.Conv2d(1, 4, 3)), profile=fitted[1])
    with pytest.raises(armc.InputError, match="real samples"):
        compiled(profile=fitted[1], calibration=None)
    (stricter := tmp_path / "stricter.yaml").write_text(re.sub("min_sqnr: .*", "min_sqnr: 33", fitted[1].read_text()))
    with pytest.raises(armc.BudgetError, match="floor is 33 dB"):
        compiled(profile=stricter)


def test_the_default_floor_stops_a_budget_and_says_what_is_within_reach(tmp_path):
    with pytest.raises(armc.BudgetError, match="by default") as error:
        compiled(max_cycles=share("cycles", 0.3), output=tmp_path / "model.pte")
    assert not list(tmp_path.iterdir())
    reachable = int(re.search(r"takes ([\d,]+) cycles, at", str(error.value))[1].replace(",", ""))
    assert share("cycles", 0.3) < reachable < share("cycles", 1)


def test_no_loss_without_real_samples():
    with pytest.raises(armc.BudgetError, match="real samples"):
        compiled(calibration=None, max_flash=share("flash", 0.7), min_sqnr=7)


def test_a_board_alone_buys_no_loss(tmp_path):
    (board := tmp_path / "board.yaml").write_text(f"target: ethos-u55\nflash: {share('flash', 0.9)}")
    with pytest.raises(armc.BudgetError, match="give a --max option or --min-sqnr"):
        compiled(target=None, board=board)
    assert compiled(target=None, board=board, min_sqnr=15).manifest.estimate.flash <= share("flash", 0.9)


def test_a_floor_alone_gives_a_cheaper_build_that_holds_on_other_data():
    build = compiled(min_sqnr=11)
    assert build.manifest.compression.recipe.cuts
    assert build.manifest.estimate.cycles < share("cycles", 0.6)
    assert decibels(build) > 11


def test_labels_set_the_floor():
    build = compiled(samples=UNSEEN, labels=LABELS, max_top1_drop=4)
    figures = build.manifest.compression.fitted
    assert figures.classified == len(UNSEEN) // 4
    assert figures.float_top1 - figures.top1 <= 4
    assert figures.flash < share("flash", 0.9)
    with torch.no_grad():
        in_float = (MODEL(UNSEEN[:, 0]).argmax(-1).numpy() == LABELS).mean()
    assert in_float - (answers(build)[:, 0].argmax(-1).numpy() == LABELS).mean() < 0.06


def test_indices_have_a_floor_too():
    class Choice(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores = MODEL

        def forward(self, x):
            return self.scores(x).argmax(-1)

    with pytest.raises(armc.BudgetError, match="% equal"):
        compiled(Choice(), max_cycles=share("cycles", 0.3), min_sqnr=20)


def test_distillation_gives_more_within_the_same_budget_and_is_repeatable(fitted, tmp_path):
    build = compiled(max_cycles=share("cycles", 0.55), min_sqnr=10, qat_steps=120, save_profile=tmp_path / "saved.yaml")
    assert build.manifest.estimate.cycles <= share("cycles", 0.55)
    assert decibels(build) > decibels(fitted[0]) + 1
    assert compiled(profile=tmp_path / "saved.yaml").pte == build.pte


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_top1_drop": -1}, "points of top-1"),
        ({"max_top1_drop": 1, "calibration": None}, "--calib"),
        ({"max_top1_drop": 1, "samples": CALIBRATION[:4]}, "at least 8"),
        ({"labels": np.zeros(3)}, "3"),
        ({"max_top1_drop": 1, "model": nn.Conv2d(1, 4, 3)}, "one score per class"),
    ],
)
def test_bad_requests(options, words):
    with pytest.raises(armc.InputError, match=words):
        compiled(**options)
