"""Each kind of cut on a model that can spare exactly that, held against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armc.backends.ethos_u.pricing import LayerPrices
from armc.backends.ethos_u.targets import resolve_target
from armc.backends.ethos_u.vela import Vela
from armc.frontend.models import from_module
from armc.graph.evaluation import evaluate
from armc.graph.network import network_of
from armc.graph.primitives import WEIGHTED
from armc.measure.calibration import calibration_for
from armc.pipeline.profile import load_profile
from armc.pipeline.rewriting import rewrite
from armc.pipeline.settings import Settings
from armc.transforms.compression.anatomy import Anatomy
from armc.transforms.compression.costs import LayerShape
from armc.transforms.compression.cut import Cut
from armc.transforms.compression.recovery import recover
from armc.transforms.compression.surgery import cut_graph
from armc.transforms.compression.survey import Survey


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def surveyed(model, x):
    loaded = from_module(model.eval(), (x[0].clone(),), None)
    settings = Settings(resolve_target("tosa-int"), load_profile("tosa-int"))
    network = rewrite(network_of(loaded.program, loaded.input_names), settings).network
    return Survey(Anatomy(network.graph), calibration_for(network, [(each,) for each in x]))


def noise(graph, model, x):
    expected = torch.stack([model(each) for each in x])
    return ((evaluate(graph, [x])[0] - expected).square().sum() / (expected - expected.mean(0)).square().sum()).item()


def weights(graph):
    return [node.args[1].meta["val"] for node in graph.nodes if node.target in WEIGHTED]


def with_twins(layer):
    """Its second half of channels is a multiple of the first."""
    half = len(layer.weight) // 2
    layer.weight[half:], layer.bias[half:] = 3 * layer.weight[:half], 3 * layer.bias[:half]
    return layer


class Blocks(nn.Module):
    def __init__(self, second_gain=1.0):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 4, 1)
        branches = [[nn.Conv2d(16, 24, 1), nn.ReLU(), nn.Conv2d(24, 16, 3, padding=1)] for _ in range(2)]
        self.first, self.second = (nn.Sequential(*layers) for layers in branches)
        self.second[2].weight *= second_gain

    def forward(self, x):
        x = F.relu(self.stem(x))
        x = x + self.first(x)
        return self.head(x + self.second(x))


@pytest.mark.parametrize(
    "reader",
    [
        lambda: [nn.Conv2d(16, 4, 3, stride=2, padding=1)],
        lambda: [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64, 4)],
    ],
)
def test_channels_that_others_can_stand_for_go_first(reader):
    model = nn.Sequential(with_twins(nn.Conv2d(3, 16, 3)), nn.ReLU(), *reader())
    x, cut = torch.randn(600, 1, 3, 6, 6), Cut(kind="channels", layer="0", keep=8, of=16)
    graph = cut_graph(surveyed(model, x[:500]), [cut])
    assert len(weights(graph)[0]) == 8
    assert noise(graph, model, x[500:]) < 1e-3


class Attention(nn.Module):
    """Written out, with one projection for the queries, keys and values."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out_proj = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(1, -1, 3, 4, 8).permute(2, 0, 3, 1, 4).unbind(0)
        return self.out_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("build", [Attention, lambda: nn.TransformerEncoderLayer(32, 4, 16, batch_first=True)])
def test_the_head_that_nothing_reads_goes(build):
    model, x = build(), torch.randn(96, 1, 6, 32)
    getattr(model, "self_attn", model).out_proj.weight[:, 8:16] = 0
    survey = surveyed(model, x[:64])
    (cut,) = (cut for cut in survey.anatomy.cuts() if cut.kind == "heads" and cut.keep == 3)
    graph = cut_graph(survey, [cut])
    assert (32, 24) in [weight.shape[:2] for weight in weights(graph)]
    assert noise(graph, model, x[64:]) < 1e-5


def test_a_weight_of_low_rank_becomes_two_layers():
    model, x = nn.Sequential(nn.Conv2d(8, 32, 3, 2, 1)), torch.randn(96, 1, 8, 8, 8)
    model[0].weight.copy_((torch.randn(32, 8) @ torch.randn(8, 72)).reshape(32, 8, 3, 3))
    graph = cut_graph(surveyed(model, x[:64]), [Cut(kind="rank", layer="0", keep=8, of=32)])
    assert [weight.shape for weight in weights(graph)] == [(8, 8, 3, 3), (32, 8, 1, 1)]
    assert noise(graph, model, x[64:]) < 1e-6


def test_sparse_weights_make_up_for_those_that_go():
    model = nn.Sequential(nn.Conv2d(16, 8, 3))
    x = (torch.randn(96, 1, 6, 6, 6) @ torch.randn(6, 16)).movedim(-1, 2).contiguous()
    graph = cut_graph(surveyed(model, x[:64]), [Cut(kind="sparse", layer="0")])
    assert ((weights(graph)[0].unflatten(1, (-1, 4)) == 0).sum(2) >= 2).all()
    assert noise(graph, model, x[64:]) < 0.01


def test_the_idle_block_is_predicted_to_be_missed_least_and_is():
    model, x = Blocks(second_gain=0.01), torch.randn(96, 1, 3, 6, 6)
    model.second[2].bias.zero_()
    survey = surveyed(model, x[:64])
    busy, idle = (Cut(kind="block", layer=name) for name in ("first.2", "second.2"))
    predicted = survey.noises([busy, idle])
    assert predicted[idle] < predicted[busy] / 100
    graph = cut_graph(survey, [idle])
    assert len(weights(graph)) == 4
    assert noise(graph, model, x[64:]) < 1e-4


def test_predictions_are_near_the_truth_and_all_cuts_go_together():
    model, x = Blocks(), torch.randn(160, 1, 3, 6, 6)
    survey = surveyed(model, x[:128])
    predicted = survey.noises(survey.anatomy.cuts())
    cut = Cut(kind="channels", layer="first.0", keep=8, of=24)
    assert 0.25 < noise(cut_graph(survey, [cut]), model, x[128:]) / predicted[cut] < 2
    harshest = {each.place: each for each in predicted if each.layer != "second.2" or each.kind != "block"}
    assert noise(cut_graph(survey, list(harshest.values())), model, x[128:]) < 1


def test_distillation_wins_accuracy_back_and_keeps_the_zeros():
    model, x = Blocks(), torch.randn(288, 1, 3, 4, 4)
    survey = surveyed(model, x[:256])
    cut = cut_graph(survey, [Cut(kind="channels", layer="stem", keep=8, of=16), Cut(kind="sparse", layer="first.2")])
    trained = recover(cut, survey.anatomy.graph, survey.calibration, survey.objective, 150, lambda step: None)
    assert noise(trained, model, x[256:]) < 0.8 * noise(cut, model, x[256:])
    assert torch.equal(weights(trained)[2] == 0, weights(cut)[2] == 0)


def test_prices_follow_the_mac_array_and_not_the_macs():
    with Vela(resolve_target("ethos-u85", memory_mode="Shared_Sram")) as vela:
        prices = LayerPrices(vela)
        odd, whole = (prices(LayerShape(32, outputs, (16, 16), (3, 3))) for outputs in (26, 32))
        assert odd > 0.95 * whole
        assert prices(LayerShape(32, 32, (16, 16), (3, 3), is_sparse=True)) < 0.65 * whole
