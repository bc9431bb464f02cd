"""`torch.save` files, read by torch's restricted loader with a narrow allow-list."""

import argparse
import enum
import functools
import importlib
import inspect
import io
import pathlib
import pickle
import pickletools
import sys
import types
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._weights_only_unpickler import _get_allowed_globals

from armc.errors import InputError
from armc.frontend.files import TRUST, check_integrity, could_run_code, is_zip, plain_name, records

_LAYER_PACKAGES = (
    *("torch.nn.modules.", "torchvision.models.", "torchvision.ops.", "timm.layers.", "timm.models."),
    *("ultralytics.nn.modules.", "ultralytics.nn.tasks."),
)
_ACTIVATIONS = {
    *("celu", "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log_softmax", "mish"),
    *("relu", "relu6", "selu", "sigmoid", "silu", "softmax", "softplus", "softsign", "tanh"),
}
_TORCH_FUNCTIONS = object()


def _torch_activation(owner: object, name: str) -> Any:
    """The one use of `getattr` that is allowed: `torch.relu` and its like are pickled through it."""
    if owner is not _TORCH_FUNCTIONS or name not in _ACTIVATIONS:
        raise could_run_code("The file", f"the attribute {name!r}")
    return getattr(torch, name)


_PLAIN_DATA: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
    "functools.partial": functools.partial,
    "builtins.getattr": _torch_activation,
    "torch._C._VariableFunctionsClass": _TORCH_FUNCTIONS,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": object(),  # only ever an argument of _reconstruct; its constructor can wrap raw memory
    **{f"builtins.{kind.__name__}": kind for kind in (bytes, dict, frozenset, list, range, slice)},
    **{f"numpy.{core}.multiarray._reconstruct": lambda *_: np.empty(0) for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": np.float64().__reduce__()[0] for core in ("core", "_core")},
    **{f"{m}.{kind}Path": pathlib.PurePath for m in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")},
}
_NUMPY_TYPES = [np.ndarray, *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS")]


def load_pickle(
    file: Path | bytes,
    *,
    trust: bool = False,
    code: types.ModuleType | None = None,
    device: str = "cpu",
    remedy: str = TRUST,
) -> Any:
    """`code` is the user's source, which may define classes that the file names."""
    source: Any = io.BytesIO(file) if isinstance(file, bytes) else file
    label = "The archive" if isinstance(file, bytes) else str(file)
    mapped = isinstance(file, Path) and is_zip(file)
    if mapped:
        check_integrity(source)
    if trust:
        return torch.load(source, device, _trusting_pickle(label, code), weights_only=False, mmap=mapped)

    requested = _requested_globals(file) - _get_allowed_globals().keys()
    found = {name: _resolve(name, code) for name in sorted(requested)}
    if refused := [name for name, value in found.items() if value is None]:
        if code is None and "--trust" in remedy and any(name.startswith("__main__.") for name in refused):
            raise _needs_source(label, next(name for name in refused if name.startswith("__main__.")))
        listing = ", ".join(refused[:4]) + (f" and {len(refused) - 4} more" if refused[4:] else "")
        raise could_run_code(label, listing, remedy)

    allowed: list[Any] = []
    built = list(_NUMPY_TYPES)
    instances: list[object] = []
    for name, value in found.items():
        if isinstance(value, type) and name not in _PLAIN_DATA and not issubclass(value, enum.Enum):
            built.append(value)
            value = _without_constructor(value, instances)
        allowed.append((value, name))
    # The loader fills in only objects of listed types. No pickle can spell a name with a line break in it.
    allowed += [(kind, f"\n{index}") for index, kind in enumerate(built)]
    with torch.serialization.safe_globals(allowed):
        try:
            content = torch.load(source, device, weights_only=True, mmap=mapped)
        except pickle.UnpicklingError as error:
            raise InputError(f"{label} is damaged or holds more than the restricted loader reads. {remedy}") from error
    for layer in instances:
        if isinstance(layer, nn.Module):
            _admit_names(layer, label)
    return content


def _admit_names(layer: nn.Module, label: str) -> None:
    """Only plain ones. Torch lists them through nn.Module's methods and three dictionaries, none the file's own."""
    attributes = vars(layer)
    names = list(attributes)
    for registry in ("_modules", "_parameters", "_buffers"):
        attributes[registry] = dict(attributes.get(registry, {}))
        names += attributes[registry]
    for name in names:
        if type(name) is not str or "." in name or plain_name(name) != name:
            raise could_run_code(label, f"the name {name!r}")
        if name in attributes and inspect.isfunction(getattr(nn.Module, name, None)):
            raise could_run_code(label, f"its own {name} method")


def _requested_globals(file: Path | bytes) -> set[str]:
    with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
        zipped = stream.read(2) == b"PK"
        stream.seek(0)
        if zipped:
            archive = zipfile.ZipFile(stream)
            operations = list(pickletools.genops(archive.read(records(archive)["data.pkl"])))
        else:  # before the zip format, three short pickles came ahead of the object
            operations = [operation for _ in range(4) for operation in pickletools.genops(stream)]
    names = {str(argument).replace(" ", ".") for opcode, argument, _ in operations if opcode.name == "GLOBAL"}
    return {name.replace("__builtin__.", "builtins.").replace("builtins.xrange", "builtins.range") for name in names}


def _resolve(qualified: str, code: types.ModuleType | None) -> Any:
    """What an allowed name stands for, or None."""
    module, _, name = qualified.rpartition(".")
    if qualified in _PLAIN_DATA:
        return _PLAIN_DATA[qualified]
    if module in ("torch.nn.functional", "torch._C._nn") and name in _ACTIVATIONS:
        return getattr(nn.functional, name)
    if f"{module}.".startswith(_LAYER_PACKAGES):
        value = getattr(import_optional(module), name, None)
        is_layer = isinstance(value, type) and issubclass(value, nn.Module | enum.Enum)
        return value if is_layer and f"{value.__module__}.".startswith(_LAYER_PACKAGES) else None
    value = _from_users_code(module, name, code)
    if code is None or not isinstance(value, type):
        return None
    defined_in = Path(getattr(sys.modules.get(value.__module__), "__file__", None) or "/")
    nearby = defined_in.is_relative_to(Path(str(code.__file__)).parent) and "site-packages" not in defined_in.parts
    return value if value.__module__ == code.__name__ or (nearby and issubclass(value, nn.Module)) else None


def _from_users_code(module: str, name: str, code: types.ModuleType | None) -> Any:
    if code and module.rpartition(".")[2] in ("__main__", Path(str(code.__file__)).stem):
        return vars(code).get(name)
    return vars(sys.modules[module]).get(name) if code and module in sys.modules else None


def _without_constructor(kind: type, instances: list[object]) -> type:
    """A stand-in that gives a blank `kind`. A constructor run with the file's arguments could open other files."""

    def blank(_: type, *arguments: object) -> object:
        if arguments:
            raise pickle.UnpicklingError(f"a call to {kind.__name__}")
        instances.append(object.__new__(kind))
        return instances[-1]

    return type(kind.__name__, (), {"__new__": blank})


def _trusting_pickle(label: str, code: types.ModuleType | None) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                return _from_users_code(module, name, code) or super().find_class(module, name)
            except (ImportError, AttributeError) as error:
                raise _needs_source(label, f"{module}.{name}") from error

    return types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)


def _needs_source(label: str, name: str) -> InputError:
    return InputError(f"{label} needs {name}, whose source it does not hold. Add --code FILE.py, the file defining it.")


def import_optional(module: str) -> types.ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise InputError(f"This model needs {module}. Install it with: pip install {package}") from error
