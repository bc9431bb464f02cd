"""Models from torch.ao's eager and FX quantization."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.jit._trace import trace

import armc
from armc.errors import InputError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore")

DATA = torch.randn(8, 1, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def exact_kernels(monkeypatch):
    """The x86 kernels saturate on processors without VNNI."""
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.LeakyReLU(0.2))
        self.add = torch.ao.nn.quantized.FloatFunctional()
        self.rows = nn.Sequential(
            nn.Flatten(2), nn.Conv1d(8, 8, 3, 2, 1), nn.BatchNorm1d(8), nn.Hardswish(), nn.ReLU(inplace=True)
        )
        self.head = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.ReLU6(), nn.Dropout(), nn.Linear(8, 6))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.rows(self.add.add(x, self.branch(x))))


def trained(model):
    for _ in range(3):
        model(DATA[:, 0])
    return model.eval()


def eager(version=1, backend="qnnpack"):
    model = quantization.QuantWrapper(
        quantization.fuse_modules_qat(Net(), [["stem.0", "stem.1", "stem.2"], ["rows.1", "rows.2"]])
    )
    model.qconfig = quantization.get_default_qat_qconfig(backend, version)
    return trained(quantization.prepare_qat(model)), quantization.convert


def fx():
    mapping = quantization.get_default_qat_qconfig_mapping("qnnpack")
    return trained(quantize_fx.prepare_qat_fx(Net(), mapping, (DATA[0],))), quantize_fx.convert_fx


def frozen(model):
    return copy.deepcopy(model).apply(quantization.disable_observer)


def assert_keeps_scales(source, integers, *example, **options):
    build = armc.compile(source, *example, target="tosa-int", **options)
    assert (build.manifest.quantization.route, build.manifest.quantization.data) == ("prequantized", "none")
    assert not any("were rounded" in note for note in build.manifest.notes)
    expected = np.stack([integers(x).numpy() for x in DATA])
    assert np.abs(armc.run(build, DATA)["output_0"] - expected).max() < 2.5 * build.manifest.outputs[0].scale


@pytest.mark.parametrize(
    "make", [eager, fx, lambda: eager(version=0, backend="fbgemm")], ids=["eager", "fx", "unfused"]
)
def test_before_and_after_convert_give_what_the_integer_kernels_do(make):
    model, convert = make()
    before, converted = copy.deepcopy(model.state_dict()), convert(frozen(model))
    assert_keeps_scales(model, converted, (DATA[0],))
    assert_keeps_scales(converted, converted, (DATA[0],))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_saved_files_keep_their_scales(tmp_path):
    model, convert = eager()
    converted = convert(frozen(model))
    torch.export.save(torch.export.export(frozen(model), (DATA[0],)), tmp_path / "prepared.pt2")
    trace(converted, DATA[0]).save(tmp_path / "converted.pt")
    assert_keeps_scales(tmp_path / "prepared.pt2", converted)
    assert_keeps_scales(tmp_path / "converted.pt", converted, trust=True)


def test_a_model_that_has_seen_no_data_is_refused():
    model = quantization.QuantWrapper(nn.Linear(8, 2))
    model.qconfig = quantization.get_default_qat_qconfig("qnnpack")
    with pytest.raises(InputError, match="has seen no data"):
        armc.compile(quantization.prepare_qat(model), (DATA[0],), target="tosa-int")


def test_dynamic_quantization_is_refused_by_layer():
    model = quantization.quantize_dynamic(nn.Sequential(nn.Tanh(), nn.Linear(8, 2)))
    with pytest.raises(UnsupportedError, match=r"in 1: .*computed at run time"):
        armc.compile(model, (DATA[0],), target="tosa-int")
