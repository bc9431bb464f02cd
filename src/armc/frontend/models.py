"""A model in any of its forms, as one exported program or network with an example input."""

import contextlib
import dataclasses
import inspect
import sys
import tempfile
import types
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from armc.errors import InputError
from armc.frontend import archives, files, programs, sources, torchscript
from armc.frontend.ao import converted, prepared
from armc.frontend.foreign import formats
from armc.frontend.images import ImageOptions
from armc.frontend.modules import cpu_float32, export_module
from armc.frontend.pickles import load_pickle
from armc.frontend.programs import Shape
from armc.frontend.sources import Found
from armc.frontend.state import Call
from armc.graph.network import Network
from armc.torch_compat import (
    pytree,
)


@dataclass(frozen=True)
class Model:
    program: ExportedProgram | Network  # static shapes, eval mode, float32, on the CPU
    example: tuple[torch.Tensor, ...]  # one per tensor input, in placeholder order
    example_is_real: bool  # False if made from shapes alone
    input_names: list[str]
    notes: list[str]  # what was assumed
    files: list[Path]  # what was read
    image: ImageOptions | None  # the preprocessing that the model states


def load_model(
    source: str,
    *,
    input_shapes: Sequence[str] = (),
    weights: Path | None = None,
    trust: bool = False,
    code: Path | None = None,
) -> Model:
    """Load a model file, `file.py[:name]`, `timm:NAME`, `torchvision:NAME`, or `-` for stdin."""
    shapes = [Shape.parse(text) for text in input_shapes]
    with _running_users_code():
        users_code = sources.run_source(code) if code else None
        prefix, _, name = source.rpartition(":")
        path = None
        if prefix.lower() in ("timm", "torchvision"):
            found = sources.from_library(prefix.lower(), name, pretrained=weights is None)
        elif prefix.endswith(".py") or source.endswith(".py"):
            path, name = (Path(prefix), name) if prefix.endswith(".py") else (Path(source), "")
            script = sources.run_source(path)
            found = sources.from_source(script, path, name, has_weights=weights is not None)
            users_code = users_code or script
        elif source == "-":
            found = _read_stdin(shapes, trust, users_code)
        else:
            path = Path(source)
            found = _read_file(path, shapes, trust, users_code)
        if weights:
            if not isinstance(found.model, nn.Module):
                raise InputError(f"{source} is an exported program, which has its own weights. Leave out --weights.")
            found.notes += sources.load_weights(found.model, weights, trust, users_code)
        model = _finish(found, shapes)
    return dataclasses.replace(model, files=[file for file in (path, weights, code) if file])


def from_module(
    model: nn.Module | ExportedProgram, example_inputs: Any, example_kwargs: Mapping[str, Any] | None = None
) -> Model:
    """The same for a model in memory, which is left as it is."""
    if hasattr(model, "armc_qat_format") and example_inputs is None and not example_kwargs:  # from prepare_qat
        model = model.export()  # type: ignore[union-attr, operator]
    if not isinstance(model, nn.Module | ExportedProgram):
        raise InputError(f"The model is a {type(model).__name__}. Give an nn.Module or an ExportedProgram.")
    if isinstance(model, nn.Module) and example_inputs is None and not example_kwargs:
        raise InputError("A module needs example_inputs: a tensor, or a tuple with one entry per argument.")
    return _finish(Found(model, example_inputs), (), example_kwargs)


@contextlib.contextmanager
def _running_users_code() -> Iterator[None]:
    """Untrained weights come out the same each time, prints stay off stdout, and armc's arguments stay unseen."""
    search_path, arguments = sys.path, sys.argv
    sys.path, sys.argv = list(search_path), arguments[:1]
    try:
        with torch.random.fork_rng([]), contextlib.redirect_stdout(sys.stderr):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        sys.path, sys.argv = search_path, arguments


def _read_stdin(shapes: Sequence[Shape], trust: bool, code: types.ModuleType | None) -> Found:
    if sys.stdin.isatty():
        raise InputError("'-' reads the model from stdin, which is a terminal. Pipe a model file in, or name one.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stdin")
        path.write_bytes(sys.stdin.buffer.read(files.MAX_MODEL_BYTES + 1))
        try:
            return _read_file(path, shapes, trust, code)
        except InputError as error:
            raise InputError(str(error).replace(str(path), "stdin")) from error


def _read_file(path: Path, shapes: Sequence[Shape], trust: bool, code: types.ModuleType | None) -> Found:
    """Tell the formats apart by content: people call every one of them `.pt`."""
    files.require_file(path)
    files.check_model_size(path, path.stat().st_size)
    remedy = "It is damaged, or not ONNX, TFLite or a file from torch.export.save, torch.save or torch.jit.save."
    with files.blame_input(f"Cannot read {path}", remedy):
        if sources.is_safetensors(path):
            raise sources.needs_architecture(path)
        if files.is_zip(path):
            with zipfile.ZipFile(path) as archive:
                files.check_model_size(path, sum(entry.file_size for entry in archive.infolist()))
                names = set(files.records(archive))
            if archives.is_export_archive(names):
                return Found(archives.load_archive(path, trust, code))
            if torchscript.is_torchscript(names):
                return torchscript.load_torchscript(path, trust)
        elif name := formats.format_of(path):
            return formats.read_as(name, path, shapes)
        remedy = "Add --trust if you trust whoever made it, or --code FILE.py if those classes are your own."
        return sources.from_checkpoint(load_pickle(path, trust=trust, code=code, remedy=remedy), path)


def _finish(found: Found, shapes: Sequence[Shape], kwargs: Mapping[str, Any] | None = None) -> Model:
    if isinstance(found.model, Network):
        names = [port.name for port in found.model.inputs]
        return Model(found.model, found.example, found.example_is_real, names, found.notes, [], found.image)
    notes, call = list(found.notes), _as_call(found.example, kwargs)
    if isinstance(found.model, ExportedProgram):
        program = prepared.with_q_dq_pairs(found.model)
        program, example, is_real = programs.normalize(program, shapes, None if shapes else call, notes)
    else:
        module = found.model.module if isinstance(found.model, nn.DataParallel) else found.model
        module = getattr(module, "_orig_mod", module)  # the module inside torch.compile's wrapper
        call, is_real = _choose_call(found, call, shapes, notes)
        if converted.is_converted(module):
            return _finish(dataclasses.replace(converted.record(module, call), image=found.image, notes=notes), ())
        if any(p.is_floating_point() and p.dtype != torch.float32 for p in module.parameters()):
            notes.append("The model was converted to float32.")
        if isinstance(module, torch.jit.ScriptModule):
            module = torchscript.unscript(module, call)
        program = prepared.with_q_dq_pairs(export_module(prepared.with_fixed_scales(module), call))
        program, example, is_usable = programs.normalize(program, (), None, notes)
        is_real = is_real and is_usable
    names = [name for name, value in programs.user_inputs(program).items() if isinstance(value, torch.Tensor)]
    image = found.image
    if image and found.shapes and example and example[0].shape[-2:] != found.shapes[0][-2:]:
        image = dataclasses.replace(image, resize=None)  # the stated size belongs to the stated shape
    return Model(program, example, is_real, names, list(dict.fromkeys(notes)), [], image)


def _as_call(example: Any, kwargs: Mapping[str, Any] | None) -> Call | None:
    if example is None and not kwargs:
        return None
    args = () if example is None else tuple(example) if type(example) in (tuple, list) else (example,)
    call = pytree.tree_map_only(np.ndarray, torch.tensor, (args, dict(kwargs or {})))
    return pytree.tree_map_only(torch.Tensor, lambda tensor: cpu_float32(tensor).contiguous(), call)


def _choose_call(found: Found, call: Call | None, shapes: Sequence[Shape], notes: list[str]) -> tuple[Call, bool]:
    """The arguments to export a module with, and whether they are real data."""
    tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
    if call and len(shapes) in (0, len(tensors)):
        pairs = list(zip(shapes, tensors, strict=False))
        if all(shape.sizes == tensor.shape and shape.dtype in (None, tensor.dtype) for shape, tensor in pairs):
            return call, found.example_is_real
        made = (Shape(s.sizes, s.dtype or tensor.dtype).make_example(i) for i, (s, tensor) in enumerate(pairs))
        return pytree.tree_map_only(torch.Tensor, lambda _: next(made), call), False
    if not shapes and found.shapes:
        shapes = [Shape(sizes) for sizes in found.shapes]
        notes.append(
            f"The input shape {list(found.shapes[0])} is the one the model states; --input-shape sets another."
        )
    if not shapes and _takes_inputs(found.model):
        raise InputError("The model does not say what input it takes. Add --input-shape, such as 1,3,224,224.")
    return (tuple(shape.make_example(seed) for seed, shape in enumerate(shapes)), {}), False


def _takes_inputs(module: Any) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or bool(inspect.signature(module.forward).parameters)
