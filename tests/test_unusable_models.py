import pytest
import torch
from torch import nn

import armc


class Net(nn.Module):
    def __init__(self, finish=lambda y: y):
        super().__init__()
        self.hidden, self.norm, self.finish = nn.Linear(4, 4), nn.BatchNorm1d(4), finish

    def forward(self, x):
        return self.finish(self.norm(self.hidden(x)))


@pytest.mark.parametrize(("name", "value"), [("hidden.weight", torch.nan), ("norm.running_var", torch.inf)])
def test_a_diverged_tensor_is_named(name, value):
    model = Net()
    model.state_dict()[name].view(-1)[1] = value
    with pytest.raises(armc.InputError, match=name):
        armc.check(model, torch.ones(1, 4), target="tosa-int")


@pytest.mark.parametrize(("finish", "message"), [(lambda y: None, "no output"), (lambda y: (y, "kelvin"), "'kelvin'")])
def test_outputs_that_are_no_numbers_are_refused(finish, message):
    with pytest.raises(armc.InputError, match=message):
        armc.check(Net(finish), torch.ones(1, 4), target="tosa-int")
