"""What an eager module remembers between calls, which `torch.export` drops unless a buffer holds it."""

import contextlib
import inspect
import operator
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from armc.frontend.files import keeps_state, plain_name
from armc.torch_compat import (
    pytree,
)

Call = tuple[tuple[Any, ...], dict[str, Any]]  # positional and keyword arguments
_DEPTH = 4  # of the objects and containers that are searched below a layer
_COMPARED_CALLS = 4


@dataclass(frozen=True)
class Memory:
    """What three calls showed, of which the first and the last had the same input."""

    changed: list[str]  # the places that any call wrote
    drifting: list[str]  # those that the last call left otherwise than the first
    repeats: bool  # whether the last call gave the first one's outputs

    @property
    def is_state(self) -> bool:
        """A cache or a copy of the last result changes too, but no later call depends on it."""
        return bool(self.drifting) or not self.repeats

    @property
    def culprit(self) -> str:
        return [*self.drifting, *self.changed, "a place outside its layers"][0]


def probe(module: nn.Module, call: Call, first_call: contextlib.AbstractContextManager[Any]) -> Memory:
    """Run the module, which also fills its caches."""
    before = _places(module)
    with first_call:
        first_outputs = _run(module, call, 0)
    first = _places(module)
    _run(module, call, 1)
    second = _places(module)
    last_outputs = _run(module, call, 0)
    return Memory(
        changed=list(dict.fromkeys(_differences(before, first) + _differences(first, second))),
        drifting=_differences(first, _places(module)),
        repeats=[*map(_fingerprint, first_outputs)] == [*map(_fingerprint, last_outputs)],
    )


def move_to_buffers(module: nn.Module, initial: nn.Module, memory: Memory) -> None:
    """Put each tensor that the calls changed back to its value in `initial`, as a buffer."""
    kept = dict(initial.named_buffers(remove_duplicate=False))
    if memory.is_state:
        kept |= initial.named_parameters()
        for path, layer in initial.named_modules():
            kept |= {_joined(path, name): value for name, value in vars(layer).items() if isinstance(value, Tensor)}
    for name in (name for name in memory.changed if name in kept):
        path, _, leaf = name.rpartition(".")
        owner = module.get_submodule(path)
        delattr(owner, leaf)
        owner.register_buffer(leaf, kept[name].detach().clone())
    if lost := [name for name in memory.drifting if name not in kept]:
        raise keeps_state(lost[0])


def consecutive_outputs(module: Callable[..., Any], call: Call) -> list[Any]:
    return [y for variant in range(_COMPARED_CALLS) for y in _run(module, call, variant)]


def check_kept(program: ExportedProgram, call: Call, expected: list[Any], eager: nn.Module, memory: Memory) -> None:
    """Refuse an export that parts from `eager`, whose consecutive outputs were `expected`, in those or in a buffer."""
    exported = program.module(check_guards=False)
    buffers = dict(exported.named_buffers())
    saved = {name: buffers[plain_name(name)].clone() for name in memory.changed if plain_name(name) in buffers}
    if not all(map(_is_close, consecutive_outputs(exported, call), expected, strict=True)):
        raise keeps_state(memory.culprit)
    for name, value in saved.items():
        buffer = exported.get_buffer(plain_name(name))
        if not _is_close(buffer, operator.attrgetter(name)(eager)):
            raise keeps_state(name)
        buffer.copy_(value)  # the program shares this tensor


def _is_close(ours: Any, theirs: Any) -> bool:
    if not isinstance(theirs, Tensor):
        return bool(ours == theirs)
    return ours.shape == theirs.shape and torch.allclose(ours, theirs.to(ours), rtol=1e-4, atol=1e-6, equal_nan=True)


def _run(module: Callable[..., Any], call: Call, variant: int) -> list[Any]:
    """The outputs for the given inputs (variant 0), or for other ones that are as valid."""

    def vary(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(variant))
            return tensor * (1 - variant / 8) + noise * variant / 8
        return torch.zeros_like(tensor) if variant % 2 else tensor.clone()

    args, kwargs = pytree.tree_map_only(Tensor, vary, call)
    with torch.no_grad(), torch.random.fork_rng([]):
        return pytree.tree_map_only(Tensor, torch.clone, pytree.tree_leaves(module(*args, **kwargs)))


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".")


def _places(module: nn.Module) -> dict[str, Any]:
    """A fingerprint of everything that the layers and their code can reach, by name."""
    bookkeeping = vars(nn.Module())
    values: dict[str, Any] = {}
    for path, layer in module.named_modules():
        attributes = {name: value for name, value in vars(layer).items() if name not in bookkeeping}
        attributes |= dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
        values |= {_joined(path, name): value for name, value in attributes.items()}
    for kind in dict.fromkeys(type(layer) for layer in module.modules()):
        if not kind.__module__.startswith("torch."):
            values |= dict(_reached_by_code(kind))
    return {name: _fingerprint(value) for name, value in values.items()}


def _reached_by_code(kind: type) -> Iterator[tuple[str, Any]]:
    """A class's attributes, and the globals, enclosed variables and default arguments of its methods."""
    for name, value in vars(kind).items():
        if inspect.isfunction(value):
            yield f"a default argument of {kind.__name__}.{name}", value.__defaults__
            yield f"a variable that {kind.__name__}.{name} encloses", value.__closure__
            yield from (
                (key, value.__globals__.get(key)) for key in value.__code__.co_names if key in value.__globals__
            )
        else:
            yield f"{kind.__name__}.{name}", value


def _fingerprint(value: Any, depth: int = _DEPTH) -> Any:
    """Plain data that differs if the numbers in `value` do."""
    match value:
        case Tensor() if value.layout is torch.strided and not (value.is_quantized or nn.parameter.is_lazy(value)):
            return value.shape, zlib.crc32(value.detach().flatten().contiguous().view(torch.uint8).numpy(force=True))
        case np.ndarray():
            return value.shape, zlib.crc32(value.tobytes())
        case int() | float() | np.generic():
            return repr(value)
        case nn.Module() | types.ModuleType() | str():
            return None
        case _ if depth == 0:
            return None
        case list() | tuple() | deque():
            return [_fingerprint(item, depth - 1) for item in value]
        case dict() | types.MappingProxyType():
            return [_fingerprint(item, depth - 1) for item in list(value.values())]
        case types.CellType(cell_contents=contents):
            return _fingerprint(contents, depth - 1)
    return _fingerprint(getattr(value, "__dict__", None), depth - 1)
