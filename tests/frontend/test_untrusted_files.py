"""Files that ask to run code, and damaged ones. The code here only makes a folder under `tmp_path`."""

import functools
import io
import json
import os
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from armc.errors import InputError
from armc.frontend.data import samples_from
from armc.frontend.images import ImageOptions
from armc.frontend.models import load_model
from armc.frontend.sources import load_weights

from . import model_files as made

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Call:
    """Unpickles as a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "ran"


def test_a_pickled_call_runs_only_with_trust(tmp_path, marker):
    source = made.save_pickle(tmp_path, {"model": made.small_cnn(), "hook": Call(os.mkdir, str(marker))})
    with pytest.raises(InputError, match=r"\.mkdir, which could run code.*--trust"):
        load_model(source, **made.shaped())
    with pytest.raises(InputError, match=r"\.mkdir, which could run code"):
        samples_from(Path(source), [((1,), torch.float32)], ["x"])
    assert not marker.exists()
    load_model(source, trust=True, **made.shaped())
    assert marker.exists()


@pytest.mark.parametrize("call", [Call(nn.Linear, 2, 2), Call(getattr, nn.ReLU(), "forward")])
def test_allowed_names_give_no_constructor_and_no_method(call, tmp_path):
    with pytest.raises(InputError, match="--trust"):
        load_model(made.save_pickle(tmp_path, call), input_shapes=["1,2"])


@pytest.mark.parametrize("home", ["layer", "parameter", "buffer", "attribute"])
def test_a_name_that_could_end_a_string_is_refused(home, tmp_path):
    model, name = nn.Sequential(nn.Linear(2, 2)), 'a")\rpass #'
    value = {"layer": nn.ReLU(), "parameter": nn.Parameter(torch.ones(1)), "buffer": nn.Buffer(torch.ones(1))}
    setattr(model[0], name, value.get(home, torch.ones(1)))
    with pytest.raises(InputError, match=r"the name 'a.*--trust"):
        load_model(made.save_pickle(tmp_path, model), input_shapes=["1,2"])


def test_a_file_cannot_replace_the_methods_that_list_names(tmp_path):
    model = nn.Linear(2, 2)
    model.named_buffers = functools.partial(dict)
    with pytest.raises(InputError, match=r"--trust"):
        load_model(made.save_pickle(tmp_path, model), input_shapes=["1,2"])


def test_unusual_but_harmless_names_need_no_trust(tmp_path):
    model = nn.Sequential(OrderedDict({"block 1/dense-2": nn.Linear(2, 2), "\u5c64": nn.ReLU()}))
    loaded = load_model(made.save_pickle(tmp_path, model), input_shapes=["1,2"])
    torch.testing.assert_close(loaded.program.module()(*loaded.example), model(*loaded.example))


def test_a_hugging_face_module_names_its_classes(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    module = transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).eval()
    source, tokens = made.save_pickle(tmp_path, module), torch.tensor([[1, 5, 2, 7]])
    with pytest.raises(InputError, match=r"transformers\..*--trust"):
        load_model(source, input_shapes=["1,4:int64"])
    model = load_model(source, input_shapes=["1,4:int64"], trust=True)
    torch.testing.assert_close(model.program.module()(tokens)[0], module(tokens)[0])


def test_example_inputs_in_an_archive_are_restricted(tmp_path, marker):
    source, pickled = made.export_pt2(tmp_path).source, io.BytesIO()
    torch.save(Call(os.mkdir, str(marker)), pickled)
    made.rewrite_archive(Path(source), "sample_inputs/model.pt", lambda _: pickled.getvalue())
    with pytest.raises(InputError, match=r"\.mkdir.*--trust"):
        load_model(source)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("record", "old", "new", "message"),
    [
        ("weights_config.json", '"use_pickle": false', '"use_pickle": true', "unrestricted unpickling"),
        ("model.json", "torch.ops.aten.relu.default", "torch.os.mkdir", "a call to torch.os.mkdir"),
        ("model.json", "torch.ops.aten.relu.default", "torch.ops.aten.from_file.default", "from_file"),
        ("model.json", '"expr_str": "', '"expr_str": "print(1) + ', "the shape expression"),
        ("model.json", '"forward_arg_names": ["input"]', '"forward_arg_names": ["input=print(1)"]', "the name"),
        ("model.json", '"0.weight"', r'"0\"+str(1)+\".weight"', "the name"),
    ],
)
def test_an_archive_that_asks_for_more_than_tensor_operators(record, old, new, message, tmp_path):
    source = made.export_dynamic_batch(tmp_path).source
    made.rewrite_archive(Path(source), record, lambda text: text.replace(old.encode(), new.encode()))
    with pytest.raises(InputError, match=f"{message}.*--trust"):
        load_model(source)


def test_guard_code_in_an_archive_never_runs(tmp_path, marker):
    source = made.export_pt2(tmp_path).source
    guards = {"guards_code": [f"torch.os.mkdir({str(marker)!r}) is None"]}
    made.rewrite_archive(Path(source), "model.json", lambda text: json.dumps(json.loads(text) | guards).encode())
    model = load_model(source)
    model.program.module()(*model.example)
    assert not marker.exists()


def test_torchscript_that_writes_files(tmp_path, marker):
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.path = str(marker)

        def forward(self, x):
            torch.save(x, self.path)
            return x

    made.script(Writer()).save(tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"is TorchScript.*--trust"):
        load_model(str(tmp_path / "model.pt"), input_shapes=["1"])
    assert not marker.exists()


@pytest.mark.parametrize("make", [made.export_pt2, made.whole_module, made.jit_trace])
def test_a_damaged_model_is_refused_or_unharmed(make, tmp_path):
    saved, random, x = make(tmp_path), np.random.default_rng(0), torch.randn(made.SHAPE)
    content, refused = Path(saved.source).read_bytes(), 0
    for _ in range(50):
        Path(saved.source).write_bytes(made.damaged(content, random))
        try:
            model = load_model(saved.source, **saved.options)
        except InputError:
            refused += 1
        else:
            torch.testing.assert_close(model.program.module()(x), saved.reference(x))
    assert refused > 35


@pytest.mark.parametrize("make", [made.whole_module, made.jit_trace])
def test_weights_that_are_marked_as_a_folder_are_refused(make, tmp_path):
    saved = make(tmp_path)
    with zipfile.ZipFile(io.BytesIO(Path(saved.source).read_bytes())) as old, zipfile.ZipFile(saved.source, "w") as new:
        for entry in old.infolist():
            entry.external_attr |= 0x10 * ("/data/" in entry.filename)
            new.writestr(entry, old.read(entry.filename))
    with pytest.raises(InputError, match="marked as a folder"):
        load_model(saved.source, **saved.options)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("data.npz", np.savez),
        ("data.npz", np.savez_compressed),
        ("data.pt", lambda path, array: torch.save(torch.from_numpy(array), path)),
    ],
)
def test_damaged_data_is_refused_or_unharmed(name, save, tmp_path):
    random, path = np.random.default_rng(0), tmp_path / name
    array = random.random((3, 1, 20), np.float32)
    save(path, array)
    content, refused = path.read_bytes(), 0
    for _ in range(100):
        path.unlink()
        path.write_bytes(made.damaged(content, random))
        try:
            samples = list(samples_from(path, [((1, 20), torch.float32)], ["x"]))
        except InputError:
            refused += 1
        else:
            assert np.array_equal([x for (x,) in samples], array)
    assert refused > 70


def _save_picture(path, array):
    Image.fromarray((array[0].transpose(1, 2, 0) * 255).astype(np.uint8)).save(path)


@pytest.mark.parametrize(
    ("name", "save"), [("data.npy", np.save), *((f"data.{kind}", _save_picture) for kind in ("png", "jpg", "bmp"))]
)
def test_damaged_data_without_a_checksum_is_refused_or_well_formed(name, save, tmp_path):
    random, path, shape = np.random.default_rng(0), tmp_path / name, (1, 3, 6, 6)
    save(path, random.random(shape, np.float32))
    content, refused = path.read_bytes(), 0
    for _ in range(150):
        path.unlink()
        path.write_bytes(made.damaged(content, random))
        try:
            samples = list(samples_from(path, [(shape, torch.float32)], ["x"], ImageOptions((0,), (1,))))
        except InputError as error:
            assert name in str(error)
            refused += 1
        else:
            assert [(x.shape, bool(x.isfinite().all())) for (x,) in samples] == [(shape, True)]
    assert refused > 40


def test_damaged_safetensors_are_refused_or_well_formed(tmp_path):
    random, path, model = np.random.default_rng(0), tmp_path / "weights.safetensors", torch.nn.Linear(3, 2)
    safetensors.torch.save_file(model.state_dict(), path)
    content, refused = path.read_bytes(), 0
    for _ in range(150):
        path.unlink()
        path.write_bytes(made.damaged(content, random))
        try:
            load_weights(model, path, False, None)
        except InputError as error:
            assert path.name in str(error)
            refused += 1
        else:
            assert (model.weight.shape, model.weight.dtype) == ((2, 3), torch.float32)
    assert refused > 100
