"""Wherever a module keeps state, the export follows it from call to call or is refused."""

import pytest
import torch

from armc.errors import InputError
from armc.frontend.models import from_module

SOURCE = """
import collections, types
import torch
from torch import nn

LAST, LINE = torch.zeros(4), collections.deque([torch.zeros(4)] * 9, 9)
hidden = types.ModuleType("hidden")
hidden.last = torch.zeros(4)

class Helper:
    last = torch.zeros(4)

class Smoother(nn.Module):
    shared = torch.zeros(4)

    def __init__(self):
        super().__init__()
        {create}

    def forward(self, x, default=[0.0]):
        global LAST
        y = 0.7 * {state} + 0.3 * x
        with torch.no_grad():
            {update}
        return y
"""
BUFFER = "self.last = nn.Buffer(torch.ones(4))"
PARAMETER = "self.last = nn.Parameter(torch.ones(4), requires_grad=False)"
KEPT = {
    "buffer": (BUFFER, "self.last", "self.last.copy_(y)"),
    "buffer assigned": (BUFFER, "self.last", "self.last = y.clone()"),
    "parameter": (PARAMETER, "self.last", "self.last.copy_(y)"),
    "attribute": ("self.last = torch.ones(4)", "self.last", "self.last = x.clone()"),
    "attribute in place": ("self.last = torch.ones(4)", "self.last", "self.last.copy_(y)"),
    "copy of the result": ("pass", "1", "self.seen = y"),
}
REFUSED = {
    "last": (BUFFER, "self.last", "self.last.data = y.clone()"),
    "lazy": ("self.lazy = None", "(0 if self.lazy is None else self.lazy)", "self.lazy = y"),
    "helper": ("self.helper = Helper()", "self.helper.last", "self.helper.last = y"),
    "Helper": ("pass", "Helper.last", "Helper.last = y"),
    "Smoother.shared": ("pass", "self.shared", "self.shared.copy_(y)"),
    "LAST": ("pass", "LAST", "LAST = x"),
    "LINE": ("pass", "LINE[0]", "LINE.append(x)"),
    "history": ("self.history = [torch.zeros(4)]", "self.history[-1]", "self.history.append(y)"),
    "calls": ("self.calls = 0", "(self.calls > 100)", "self.calls += 1"),
    "a default argument": ("pass", "default[0]", "default[0] += 1"),
    "a place outside": ("pass", "hidden.last", "hidden.last = y"),
}


def make(create, state, update):
    exec(SOURCE.format(create=create, state=state, update=update), names := {"__name__": "user"})
    return names["Smoother"]()


@pytest.mark.parametrize("home", KEPT)
def test_the_export_follows_the_module(home):
    module, calls = make(*KEPT[home]), torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    exported = from_module(module, calls[0]).program.module()
    torch.testing.assert_close([exported(x).clone() for x in calls], [module(x) for x in calls])


def test_a_layer_with_state_may_have_any_name():
    module, x = torch.nn.Sequential(), torch.zeros(4)
    module.add_module('7" screen\\', make(*KEPT["buffer"]))
    exported = from_module(module, x).program.module()
    torch.testing.assert_close([exported(x) for _ in range(3)], [module(x) for _ in range(3)])


@pytest.mark.parametrize("name", REFUSED)
def test_other_state_is_refused_by_name(name):
    with pytest.raises(InputError, match=f"state between calls in {name}.*register_buffer"):
        from_module(make(*REFUSED[name]), torch.ones(4))
