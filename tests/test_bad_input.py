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


def test_a_wild_sample_is_pointed_out():
    data = torch.randn(64, 1, 4, generator=torch.Generator().manual_seed(0))
    data[21, 0, 2] = 9999
    build = armc.compile(Net(), data[0], target="tosa-int", calibration=data)
    assert any(note.startswith("Sample 21,") for note in build.manifest.notes)


def test_labels_that_count_from_one_are_refused():
    torch.manual_seed(0)
    model, data = Net(lambda y: y - torch.tensor([0, 0, 0, 9.0])).eval(), torch.randn(32, 1, 4)
    build, labels = armc.compile(model, data[0], target="tosa-int", calibration=data), model(data[:, 0]).argmax(1)
    assert armc.verify(build, model, data, labels=labels).outputs[0].float_top1 == 100
    with pytest.raises(armc.InputError, match="count from 1"):
        armc.verify(build, model, data, labels=labels + 1)
