"""Tiny models, saved in each of the ways that people save them."""

import argparse
import copy
import runpy
import sys
import types
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.jit._script import script
from torch.jit._trace import trace

SHAPE = (1, 3, 8, 8)
SOURCE = """
import torch
from torch import nn
from torch.jit._script import script
from torch.jit._trace import trace


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 2)
        self.activation = torch.relu

    def forward(self, x):
        return self.head(self.activation(self.norm(self.conv(x))).mean((2, 3)))


class Detector(nn.Module):
    export, shape = False, None

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        raw = self.conv(x).flatten(2)
        if self.shape != x.shape:
            self.shape, self.anchors = x.shape, torch.arange(raw.shape[2]).to(x.dtype) / 64
        return raw + self.anchors if self.export else (raw + self.anchors, raw)


def build():
    return Net()


if __name__ == "__main__":
    raise SystemExit("training starts here")
"""


@dataclass
class Saved:
    """A model on disk, the options it needs, and the eval-mode float function that it stands for."""

    source: str
    reference: Callable
    options: dict = field(default_factory=dict)
    shape: tuple[int, ...] = SHAPE

    @property
    def arguments(self) -> list[str]:
        """The same as a command line."""
        words = [self.source]
        for name, value in self.options.items():
            if name == "input_shapes":
                words += [word for shape in value for word in ("--input-shape", shape)]
            else:
                words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
        return words


def trained(module):
    """Give batch norm statistics that differ from any batch's, so that a wrong mode shows."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.uniform_(-0.5, 0.5)
            layer.running_var.uniform_(0.5, 2)
    return module.eval()


def small_cnn():
    torch.manual_seed(1)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(144, 2)]
    return trained(nn.Sequential(*layers))


def rewrite_archive(path: Path, suffix: str, change: Callable[[bytes], bytes]) -> None:
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, change(content) if name.endswith(suffix) else content)


def save_export(path: Path, module, *inputs, **options) -> str:
    with path.open("wb") as file:
        torch.export.save(torch.export.export(module, inputs, **options), file)
    return str(path)


def save_pickle(folder: Path, content, **options) -> str:
    torch.save(content, folder / "model.pt", **options)
    return str(folder / "model.pt")


def users_class(folder: Path, name: str):
    """An instance of a class in `net.py`, as that script would hold it, and a context in which it pickles."""
    (folder / "net.py").write_text(SOURCE)
    kind = runpy.run_path(str(folder / "net.py"))[name]
    kind.__module__ = "__main__"
    return trained(kind()), mock.patch.dict(sys.modules, {"__main__": types.SimpleNamespace(**{name: kind})})


def shaped(shape=SHAPE, **options):
    return {"input_shapes": [",".join(map(str, shape))], **options}


def export_pt2(folder):
    return Saved(save_export(folder / "model.pt2", small_cnn(), torch.randn(SHAPE)), small_cnn())


def export_named_pt(folder):
    return Saved(save_export(folder / "model.pt", small_cnn(), torch.randn(SHAPE)), small_cnn())


def export_dynamic_batch(folder):
    dynamic = ({0: torch.export.Dim("batch")},)
    path = save_export(folder / "model.pt2", small_cnn(), torch.randn(4, 3, 8, 8), dynamic_shapes=dynamic)
    return Saved(path, small_cnn())


def export_train_mode(folder):
    return Saved(save_export(folder / "model.pt2", small_cnn().train(), torch.randn(SHAPE)), small_cnn())


def export_half(folder):
    path = save_export(folder / "model.pt2", small_cnn().half(), torch.randn(SHAPE).half())
    return Saved(path, small_cnn().half().float())


def export_from_gpu(folder):
    saved = export_pt2(folder)
    rewrite_archive(
        Path(saved.source), ".json", lambda text: text.replace(b'"cpu", "index": null', b'"cuda", "index": 0')
    )
    return saved


def whole_module(folder):
    return Saved(save_pickle(folder, small_cnn()), small_cnn(), shaped())


def whole_module_before_zip(folder):
    return Saved(
        save_pickle(folder, small_cnn(), _use_new_zipfile_serialization=False), small_cnn(), shaped(trust=True)
    )


def whole_module_half_in_train_mode(folder):
    return Saved(save_pickle(folder, small_cnn().half().train()), small_cnn().half().float(), shaped())


def whole_module_from_gpu(folder):
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        return whole_module(folder)


def torchvision_module(folder):
    from torchvision.models.mobilenetv2 import InvertedResidual

    module = trained(InvertedResidual(3, 3, stride=1, expand_ratio=2))
    return Saved(save_pickle(folder, module), module, shaped())


def timm_module(folder):
    import timm

    module = trained(timm.create_model("test_efficientnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)}))
    return Saved(save_pickle(folder, module), module, shape=(1, 3, 32, 32))


def transformer_layer(folder):
    module = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True).eval()
    return Saved(save_pickle(folder, module), module, shaped((1, 4, 8)), (1, 4, 8))


def class_in_main(folder):
    module, as_main = users_class(folder, "Net")
    with as_main:
        return Saved(save_pickle(folder, module), module, shaped(code=folder / "net.py"))


def state_dict(folder):
    module, _ = users_class(folder, "Net")
    return Saved(f"{folder}/net.py:build", module, shaped(weights=Path(save_pickle(folder, module.state_dict()))))


def safetensors(folder):
    from safetensors.torch import save_file

    module, _ = users_class(folder, "Net")
    save_file(module.state_dict(), folder / "model.safetensors")
    return Saved(f"{folder}/net.py:Net", module, shaped(weights=folder / "model.safetensors"))


def training_checkpoint(folder):
    module, _ = users_class(folder, "Net")
    checkpoint = {
        "state_dict": nn.DataParallel(module).state_dict(),
        "optimizer": torch.optim.Adam(module.parameters()).state_dict(),
        "args": argparse.Namespace(data=Path("images"), rate=0.1),
        "best": np.float64(0.9),
        "history": np.arange(3),
    }
    return Saved(f"{folder}/net.py:build", module, shaped(weights=Path(save_pickle(folder, checkpoint))))


def ultralytics_style_checkpoint(folder):
    module, as_main = users_class(folder, "Detector")
    reference = copy.deepcopy(module).half().float()
    with as_main:
        path = save_pickle(folder, {"model": None, "ema": module.half(), "train_args": {"imgsz": 8}})
    return Saved(path, lambda x: reference(x)[0], {"code": folder / "net.py"})


def jit_trace(folder):
    trace(small_cnn(), torch.randn(SHAPE)).save(folder / "model.pt")
    return Saved(str(folder / "model.pt"), small_cnn(), {"trust": True})


def jit_script(folder):
    script(small_cnn().train()).save(folder / "model.pt")
    return Saved(str(folder / "model.pt"), small_cnn(), shaped() | {"trust": True})


MAKERS = [
    *(export_pt2, export_named_pt, export_dynamic_batch, export_train_mode, export_half, export_from_gpu),
    *(whole_module, whole_module_before_zip, whole_module_half_in_train_mode, whole_module_from_gpu),
    *(torchvision_module, timm_module, transformer_layer, class_in_main),
    *(state_dict, safetensors, training_checkpoint, ultralytics_style_checkpoint, jit_trace, jit_script),
]


def damaged(content: bytes, random: np.random.Generator) -> bytes:
    """The content cut short, or with a few bytes changed."""
    if random.random() < 0.3:
        return content[: random.integers(len(content))]
    changed = bytearray(content)
    for position in random.integers(len(content), size=random.integers(1, 9)):
        changed[position] ^= random.integers(1, 256)
    return bytes(changed)
