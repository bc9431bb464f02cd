"""Where modules come from: checkpoints, the user's source files and model libraries."""

import importlib.util
import inspect
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from armc.errors import InputError
from armc.frontend.files import blame_input, check_model_size, require_file
from armc.frontend.images import ImageOptions
from armc.frontend.pickles import import_optional, load_pickle
from armc.graph.network import Network

_CHECKPOINT_KEYS = ("ema", "model", "module", "net", "network")
_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "weights", *_CHECKPOINT_KEYS)


@dataclass
class Found:
    """A model, and what its source says about its inputs."""

    model: nn.Module | ExportedProgram | Network
    example: Any = None
    example_is_real: bool = True
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    image: ImageOptions | None = None
    notes: list[str] = field(default_factory=list)


def run_source(path: Path) -> types.ModuleType:
    """Import the user's file, beside its neighbours and with its `__main__` block left out."""
    require_file(path)
    spec = importlib.util.spec_from_file_location(f"armc_user_{path.stem.replace('.', '_')}", path.resolve())
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    with blame_input(f"{path} failed to run"):
        spec.loader.exec_module(module)
    return module


def from_source(code: types.ModuleType, path: Path, name: str, has_weights: bool) -> Found:
    """`name` is a module, or a class or function that gives a module or a pair of module and example inputs."""
    names = vars(code)
    name = name or _default_name(code, path)
    if name not in names:
        raise InputError(f"{path} does not define {name}. Name a module, class or function: {path}:NAME.")
    model, example = names[name], names.get("example_inputs", names.get("ModelInputs"))
    notes = [f"{name} has the weights that its constructor gives it; --weights loads trained ones."]
    notes = notes if inspect.isclass(model) and not has_weights else []
    with blame_input(f"Calling {name}() in {path} failed", "Name a function that builds the model without arguments."):
        if callable(model) and not isinstance(model, nn.Module | ExportedProgram):
            model = model()
        if isinstance(model, tuple) and len(model) == 2:
            model, example = model
        example = example() if callable(example) else example
    if not isinstance(model, nn.Module | ExportedProgram):
        raise InputError(f"{path}:{name} gives a {type(model).__name__}. Name something that gives an nn.Module.")
    return _described(Found(model, example, notes=notes))


def _default_name(code: types.ModuleType, path: Path) -> str:
    names = vars(code)
    conventional = [name for name in ("model", "ModelUnderTest") if callable(names.get(name))]
    instances = [name for name, value in names.items() if isinstance(value, nn.Module | ExportedProgram)]
    own = {name: value for name, value in names.items() if callable(value) and inspect.getmodule(value) is code}
    classes = [name for name, value in own.items() if inspect.isclass(value) and issubclass(value, nn.Module)]
    # A function beside a class may be the one that loads the weights, so neither is taken for granted.
    functions = [name for name, value in own.items() if inspect.isfunction(value) and name != "example_inputs"]
    candidates = conventional[:1] or instances or classes + functions
    if len(candidates) != 1:
        raise InputError(f"Name the model in {path} as {path}:NAME; it defines {', '.join(candidates) or 'none'}.")
    return candidates[0]


def from_library(library: str, name: str, pretrained: bool) -> Found:
    package = import_optional(library)
    known = package.is_model(name) if library == "timm" else name.lower() in package.models.list_models()
    if not known:
        listing = "timm.list_models()" if library == "timm" else "torchvision.models.list_models()"
        raise InputError(f"{library} has no model {name!r}. {listing} gives the names.")
    with blame_input(f"Cannot get {library}:{name}", "Add --weights FILE to use weights that you already have."):
        if library == "timm":
            return _described(Found(package.create_model(name, pretrained=pretrained)))
        weights = package.models.get_model_weights(name).DEFAULT
        found = Found(package.models.get_model(name, weights=weights if pretrained else None))
    preset = weights.transforms()
    if len(getattr(preset, "crop_size", ())) == 1:
        found.shapes = [(1, 3, *preset.crop_size * 2)]
        found.image = ImageOptions(tuple(preset.mean), tuple(preset.std), preset.resize_size[0])
    return found


def from_checkpoint(content: Any, path: Path) -> Found:
    """The module that a `torch.save` file is or holds."""
    if isinstance(content, nn.Module):
        return _described(Found(content))
    entries = content if isinstance(content, Mapping) else {}
    modules = [key for key, value in entries.items() if isinstance(value, nn.Module)]
    keys = [key for key in _CHECKPOINT_KEYS if key in modules][:1] or modules
    if not keys:
        raise needs_architecture(path)
    if len(keys) > 1:
        raise InputError(f"{path} holds several modules ({', '.join(map(str, keys))}). Save the one to compile alone.")
    found = _described(Found(entries[keys[0]], notes=[f"The model is the checkpoint's entry {keys[0]!r}."]))
    if isinstance(entries.get("train_args"), Mapping) and (size := entries["train_args"].get("imgsz")):
        _adopt_ultralytics(found, entries[keys[0]], size)
    return found


def needs_architecture(path: Path) -> InputError:
    return InputError(
        f"{path} holds tensors but no architecture. Name the model as FILE.py:NAME, timm:NAME or torchvision:NAME, "
        f"and add --weights {path}."
    )


def _adopt_ultralytics(found: Found, module: nn.Module, size: int | list[int]) -> None:
    sides = (size, size) if isinstance(size, int) else (size[0], size[-1])
    channels = next((layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)), 3)
    found.shapes, found.image = [(1, channels, *sides)], ImageOptions((0.0,), (1.0,))
    for layer in module.modules():
        if isinstance(getattr(layer, "export", None), bool):
            vars(layer).update(export=True, shape=None)  # predictions alone, with anchors made for this input


def _described(found: Found) -> Found:
    """Add what a timm model says about itself."""
    config = getattr(found.model, "pretrained_cfg", None)
    if isinstance(config, Mapping) and "input_size" in config:
        channels, height, width = config["input_size"]
        found.shapes = [(1, getattr(found.model, "in_chans", channels), height, width)]
        if "mean" in config and "std" in config:
            shorter_side = int(min(height, width) / (config.get("crop_pct") or 1))
            found.image = ImageOptions(tuple(config["mean"]), tuple(config["std"]), shorter_side)
    return found


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'


def load_weights(module: nn.Module, path: Path, trust: bool, code: types.ModuleType | None) -> list[str]:
    """Load exactly the module's tensors, and return notes on what was chosen."""
    require_file(path)
    check_model_size(path, path.stat().st_size)
    with blame_input(f"Cannot read the weights {path}", "Give a state_dict or a safetensors file."):
        if is_safetensors(path):
            state: Any = import_optional("safetensors.torch").load_file(path)
        else:
            state = load_pickle(path, trust=trust, code=code)
    notes = []
    if isinstance(state, Mapping):
        for key in [key for key in _STATE_KEYS if isinstance(state.get(key), Mapping | nn.Module)][:1]:
            state, notes = state[key], [f"The weights are the checkpoint's entry {key!r}."]
    state = state.state_dict() if isinstance(state, nn.Module) else state
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise InputError(f"{path} holds no state_dict. Give --weights a file from torch.save(model.state_dict()).")

    expected = module.state_dict(keep_vars=True)
    for wrapper in ("module.", "_orig_mod.", "model."):  # DataParallel, torch.compile, Lightning
        if all(key.startswith(wrapper) for key in state) and not state.keys() & expected.keys():
            state = {key.removeprefix(wrapper): value for key, value in state.items()}
    if problems := _mismatches(expected, state):
        raise InputError(f"{path} does not fit the model: {'; '.join(problems)}. Give --weights for this architecture.")
    with blame_input(f"{path} does not fit the model"):
        module.float().load_state_dict(state, strict=False)
    return notes


def _mismatches(expected: Mapping[str, Any], state: Mapping[str, Any]) -> list[str]:
    given = {id(expected[key]) for key in state if key in expected}  # safetensors stores tied weights once
    tensors = {k: v for k, v in expected.items() if isinstance(v, torch.Tensor) and not nn.parameter.is_lazy(v)}
    kinds = {
        "missing": [k for k, v in expected.items() if id(v) not in given and not k.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in expected],
        "of another shape": [
            f"{key}, {list(getattr(state[key], 'shape', ()))} for {list(value.shape)}"
            for key, value in tensors.items()
            if key in state and getattr(state[key], "shape", None) != value.shape
        ],
    }
    return [f"{len(keys)} {kind} (first {keys[0]})" for kind, keys in kinds.items() if keys]
