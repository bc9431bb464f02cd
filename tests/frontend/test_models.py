import collections
import io
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from armc.errors import InputError
from armc.frontend import files
from armc.frontend.images import ImageOptions
from armc.frontend.models import from_module, load_model

from . import model_files as made
from .model_files import SHAPE, small_cnn

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def assert_computes(model, reference, shape=SHAPE):
    x = torch.randn(shape)
    assert [(tensor.shape, tensor.dtype) for tensor in model.example] == [(shape, torch.float32)]
    torch.testing.assert_close(model.program.module()(x), reference(x), atol=1e-4, rtol=1e-4)


def operators(model):
    return [str(node.target) for node in model.program.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize("make", made.MAKERS)
def test_each_way_of_saving_gives_the_same_function(make, tmp_path):
    saved = make(tmp_path)
    model = load_model(saved.source, **saved.options)
    assert_computes(model, saved.reference, saved.shape)
    assert not model.program.range_constraints
    assert all(file.exists() for file in model.files) and model.files


@pytest.mark.parametrize(
    "make", [made.export_pt2, made.export_train_mode, made.export_dynamic_batch, made.whole_module]
)
def test_nodes_keep_their_origin(make, tmp_path):
    saved = make(tmp_path)
    model = load_model(saved.source, **saved.options)
    assert operators(model)[:2] == ["aten.conv2d.default", "aten.batch_norm.default"]
    (conv,) = model.program.graph.find_nodes(op="call_function", target=torch.ops.aten.conv2d.default)
    assert list(conv.meta["nn_module_stack"].values())[-1][0] == "0"
    assert "conv.py" in conv.meta["stack_trace"]


@pytest.mark.parametrize(
    ("make", "left_out", "message"),
    [
        (made.whole_module, "input_shapes", "Add --input-shape"),
        (made.class_in_main, "code", r"__main__\.Net.*Add --code"),
    ],
)
@pytest.mark.parametrize("trust", [False, True])
def test_a_missing_option_is_named(make, left_out, message, trust, tmp_path):
    saved = make(tmp_path)
    del saved.options[left_out]
    with pytest.raises(InputError, match=message):
        load_model(saved.source, trust=trust, **saved.options)


@pytest.mark.parametrize("make", [made.state_dict, made.safetensors, made.training_checkpoint])
def test_weights_alone_ask_for_the_architecture(make, tmp_path):
    with pytest.raises(InputError, match=r"no architecture.*--weights"):
        load_model(str(make(tmp_path).options["weights"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("head.bias"), r"1 missing \(first head.bias"),
        (lambda state: state.update(extra=torch.ones(1)), "1 unexpected"),
        (lambda state: state.update({"head.bias": torch.ones(5)}), r"\[5\] for \[2\]"),
    ],
)
def test_weights_must_fit(change, message, tmp_path):
    saved = made.state_dict(tmp_path)
    state = saved.reference.state_dict()
    change(state)
    torch.save(state, saved.options["weights"])
    with pytest.raises(InputError, match=message):
        load_model(saved.source, **saved.options)


def test_input_shape_sets_a_dynamic_batch_but_not_a_static_size(tmp_path):
    saved = made.export_dynamic_batch(tmp_path)
    assert load_model(saved.source).example_is_real
    model = load_model(saved.source, input_shapes=["6x3x8x8"])
    assert_computes(model, saved.reference, (6, 3, 8, 8))
    assert not model.example_is_real
    with pytest.raises(InputError, match=r"does not allow \[1, 3, 9, 9\]"):
        load_model(saved.source, input_shapes=["1,3,9,9"])


def test_wrong_input_shape_for_a_module(tmp_path):
    with pytest.raises(InputError, match=r"does not run on \[1, 5, 8, 8\].*--input-shape"):
        load_model(made.whole_module(tmp_path).source, input_shapes=["1,5,8,8"])


def test_integer_input(tmp_path):
    model = load_model(made.save_pickle(tmp_path, nn.Embedding(5, 2)), input_shapes=["[1, 4]:int64"])
    assert model.example[0].dtype == torch.int64


def test_stdin(tmp_path, monkeypatch):
    saved = made.whole_module(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(saved.source).read_bytes())))
    assert_computes(load_model("-", **saved.options), saved.reference)


def test_source_with_its_own_example_is_quiet_and_repeatable(tmp_path, capsys):
    path = tmp_path / "модель one.py"
    path.write_text("import torch\nprint('hello')\nmodel = torch.nn.Linear(3, 2)\nexample_inputs = (torch.ones(1, 3),)")
    first, second = load_model(str(path)), load_model(str(path))
    assert first.example_is_real and capsys.readouterr().out == ""
    assert torch.equal(first.program.state_dict["weight"], second.program.state_dict["weight"])


def test_source_with_several_models_asks_which(tmp_path):
    made.users_class(tmp_path, "Net")
    with pytest.raises(InputError, match=r"net\.py:NAME; it defines Net, Detector, build"):
        load_model(str(tmp_path / "net.py"))


def test_timm_name_brings_shape_and_preprocessing(tmp_path):
    saved = made.timm_module(tmp_path)
    model = load_model("timm:test_efficientnet", weights=Path(saved.source))
    assert_computes(model, saved.reference, (1, 3, 160, 160))
    assert model.image.mean == saved.reference.pretrained_cfg["mean"]


def test_torchvision_name_brings_shape_and_preprocessing(tmp_path):
    import torchvision

    module = torchvision.models.squeezenet1_1().eval()
    model = load_model("torchvision:squeezenet1_1", weights=Path(made.save_pickle(tmp_path, module.state_dict())))
    assert_computes(model, module, (1, 3, 224, 224))
    assert model.image == ImageOptions((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 256)


@pytest.mark.parametrize("source", ["timm:nothing", "torchvision:nothing", "nothing.pt", "nothing.py:net"])
def test_unknown_source(source):
    with pytest.raises(InputError, match="nothing"):
        load_model(source)


def test_the_users_module_is_left_alone():
    module = small_cnn().half().train()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    assert_computes(from_module(module, torch.randn(SHAPE).half()), small_cnn().half().float())
    assert module.training
    torch.testing.assert_close(dict(module.state_dict()), before, atol=0, rtol=0)


def test_the_users_program_is_left_alone():
    program = torch.export.export(small_cnn().half().train(), (torch.randn(SHAPE).half(),))
    before = str(program)
    assert_computes(from_module(program, None), small_cnn().half().float())
    assert str(program) == before and program.state_dict["0.weight"].dtype == torch.float16


class Nested(nn.Module):
    def forward(self, pair, gain, *, extra):
        return collections.OrderedDict(total=(pair["a"] - pair["b"]) * gain + extra)


def test_nested_inputs_are_flattened(tmp_path):
    a, b = torch.ones(2), torch.zeros(2)
    model = from_module(Nested(), ({"a": a, "b": b}, 3), {"extra": a})
    torch.export.save(model.program, tmp_path / "model.pt2")
    for each in (model, load_model(str(tmp_path / "model.pt2"))):
        assert each.input_names == ["pair_a", "pair_b", "extra"]
        assert [tensor.tolist() for tensor in each.example] == [[1, 1], [0, 0], [1, 1]]
        assert each.program.module()({"a": a, "b": b}, 3, extra=b)["total"].tolist() == [3, 3]


def test_no_inputs():
    class Constant(nn.Module):
        def forward(self):
            return torch.scalar_tensor(2.0)

    model = from_module(Constant(), ())
    assert model.example == () and model.program.module()() == 2


def test_quantized_graphs_keep_their_quantize_nodes(tmp_path):
    from torchao.quantization.pt2e import quantize_pt2e  # noqa: F401  (registers the operators)

    class Quantized(nn.Module):
        def forward(self, x):
            parameters = (0.1, 0, -128, 127, torch.int8)
            stored = torch.ops.quantized_decomposed.quantize_per_tensor.default(x, *parameters)
            return torch.ops.quantized_decomposed.dequantize_per_tensor.default(stored, *parameters)

    x = torch.randn(SHAPE)
    graph_module = torch.export.export(Quantized(), (x,)).module()
    for model in (from_module(graph_module, x), load_model(made.save_export(tmp_path / "q.pt2", Quantized(), x))):
        assert [name.split(".")[1] for name in operators(model)] == ["quantize_per_tensor", "dequantize_per_tensor"]
        assert_computes(model, Quantized())


class AttributeState(nn.Module):
    def __init__(self):
        super().__init__()
        self.previous = torch.zeros(SHAPE)

    def forward(self, x):
        change = x - self.previous
        self.previous = x
        return change


class BufferState(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(SHAPE))

    def forward(self, x):
        return self.total.add_(x) * 1


class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x - 1


@pytest.mark.parametrize("convert", [lambda module: module, made.script], ids=["eager", "script"])
class TestState:
    def test_in_a_buffer_starts_where_the_user_left_it(self, convert):
        x = torch.ones(SHAPE)
        run = from_module(convert(BufferState()), x).program.module()
        assert [run(x).mean().item() for _ in range(2)] == [1, 2]

    def test_a_branch_on_values_is_refused(self, convert):
        with pytest.raises(InputError, match=r"cannot capture|depend on the values"):
            from_module(convert(Branching()), torch.randn(SHAPE))


def test_state_in_an_attribute_of_a_script_is_refused():
    with pytest.raises(InputError, match="state between calls in previous"):
        from_module(made.script(AttributeState()), torch.randn(SHAPE))


def test_a_bug_in_the_model_is_not_blamed_on_the_input():
    class Unfinished(nn.Module):
        def forward(self, x):
            return x * self.gain

    with pytest.raises(InputError, match=r"code fails .*'gain'.*Correct it"):
        from_module(Unfinished(), torch.ones(2))


def test_tracing_gives_ordinary_convolutions():
    module, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, 2)), torch.randn(SHAPE)
    model = from_module(made.trace(module, x), x)
    assert operators(model) == ["aten.conv2d.default", "aten.conv_transpose2d.input"]
    assert_computes(model, module)


def test_stochastic_depth_in_an_export_is_refused():
    from torchvision.ops import StochasticDepth

    with pytest.raises(InputError, match=r"train mode.*model\.eval\(\)"):
        from_module(torch.export.export(StochasticDepth(0.5, "row"), (torch.randn(SHAPE),)), None)


@pytest.mark.parametrize("make", [made.export_pt2, made.whole_module])
def test_node_limit(make, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_NODES", 3)
    saved = make(tmp_path)
    with pytest.raises(InputError, match="over 3 operations"):
        load_model(saved.source, **saved.options)


def test_size_limits(tmp_path):
    with (tmp_path / "huge.pt").open("wb") as file:
        file.truncate(files.MAX_MODEL_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 2 GiB"):
        load_model(str(tmp_path / "huge.pt"))
    with pytest.raises(InputError, match="elements, the limit"):
        load_model(made.whole_module(tmp_path).source, input_shapes=["1,3,99999,99999"])


@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_archives_read_as_torch_reads_them(tmp_path):
    class Varied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.offset = nn.Linear(8, 8), nn.Linear(8, 8), torch.arange(16.0)[::2]
            self.second.weight = self.first.weight
            self.register_buffer("nothing", torch.empty(0), persistent=False)

        def forward(self, x):
            with torch.no_grad():
                x = torch.einsum("nchw->ncwh", self.first(x)).clamp(max=float("inf"))
            return torch.cat([self.second(x)[:, [0, 2]] + self.offset, self.nothing]).split(1, 1)

    source = made.save_export(tmp_path / "model.pt2", Varied(), torch.randn(SHAPE))
    model, expected = load_model(source), torch.export.load(source)
    assert str(model.program) == str(expected)
    assert_computes(model, expected.module())
