"""State holds over a long run, and the reported figure is that of the run."""

import copy

import pytest
import torch
from torch import nn

import armc

from .harness import Net, answers, compiled, decibels, in_float, rows


def drifting(steps):
    time = torch.arange(steps).reshape(-1, 1, 1)
    return torch.sin(time / torch.tensor([23.0, 37.0, 51.0, 67.0]) + 6 * torch.rand(4)) + 0.3 * torch.randn(steps, 1, 4)


def remembering(update):
    def forward(self, x):
        self.memory.copy_(update(self.memory, self.features(x)))
        return self.head(self.memory)

    model = Net(forward, features=nn.Linear(4, 4), head=nn.Linear(4, 2))
    model.memory = nn.Buffer(torch.zeros(1, 4))
    return model


UPDATES = {
    "leaky": lambda old, new: 0.995 * old + 0.005 * new,
    "by difference": lambda old, new: old + 0.004 * (new - old),
    "sum": lambda old, new: old + 0.01 * new,
    "peak": lambda old, new: torch.maximum(0.998 * old, new),
    "gated": lambda old, new: old + (new - 5).sigmoid() * (new.tanh() - old),
}


@pytest.mark.parametrize("kind", UPDATES)
def test_a_slow_state_holds_over_a_long_run(kind):
    model, x = remembering(UPDATES[kind]), drifting(400)
    build = compiled(model, x)
    reached = decibels(answers(build, x)[0], in_float(copy.deepcopy(model), x)[0])
    assert reached > 22 and build.manifest.errors[0].sqnr == pytest.approx(reached, abs=3)


def test_a_state_that_drifts_is_not_reported_as_good():
    model, x = remembering(UPDATES["leaky"]), drifting(400)
    build = compiled(model, x, "disable: [widen-tensors]", min_sqnr=-20)
    reached = decibels(answers(build, x)[0], in_float(copy.deepcopy(model), x)[0])
    assert reached < 15 and build.manifest.errors[0].sqnr == pytest.approx(reached, abs=3)


def test_a_run_that_ends_before_the_state_settles_earns_a_note():
    notes = compiled(remembering(UPDATES["leaky"]), 1 + torch.randn(40, 1, 4) / 10).manifest.notes
    assert any("memory still grows" in note for note in notes)


def test_a_passed_state_is_judged_as_it_is_fed_back():
    def forward(self, x, position):
        position = position + 0.01 * self.speed(x)
        return self.head(position), position

    model, x = Net(forward, speed=nn.Linear(4, 4), head=nn.Linear(4, 2)).requires_grad_(False), drifting(300)
    positions = torch.cat([torch.zeros(1, 1, 4), 0.01 * model.speed(x).cumsum(0)])
    samples = x, positions[:-1]
    wide, narrow = (
        compiled(model, samples, profile, min_sqnr=needed)
        for profile, needed in [("{}", None), ("disable: [widen-tensors]", -20)]
    )
    open_loop = decibels(answers(narrow, samples)[1], positions[1:])
    closed_loop = armc.verify(narrow, model, rows(samples)).outputs[1].sqnr
    assert closed_loop < open_loop - 10 and narrow.manifest.errors[1].sqnr < closed_loop + 3
    assert armc.verify(wide, model, rows(samples)).outputs[1].sqnr > 30
