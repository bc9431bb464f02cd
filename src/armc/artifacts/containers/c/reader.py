"""Reads the arrays and macros of generated C, so that what runs on this computer is what the C compiler will see."""

import re

import numpy as np

from armc.artifacts.containers.arena import Arena, Slot
from armc.artifacts.containers.c.source import Source
from armc.artifacts.containers.interface import Vectors
from armc.artifacts.description import TensorInfo
from armc.errors import InputError


def read(source: bytes, header: bytes) -> tuple[str, Source]:
    """With the prefix of its names."""
    try:
        (prefix,) = re.findall(r"#define (\w+)_HAS_SELF_TEST", header.decode())
        return prefix.lower(), _Reader(prefix, source.decode(), header.decode()).source()
    except ValueError, LookupError, TypeError:
        raise InputError("this is not C source that armc wrote for the core driver, or it was edited") from None


class _Reader:
    def __init__(self, prefix: str, source: str, header: str) -> None:
        self.macros = dict(re.findall(rf"^#define {prefix}_(\w+) (.*\S)", header, re.MULTILINE))
        arrays = re.findall(rf"static const uint8_t {prefix.lower()}_(\w+)\[\] = \{{([^}}]*)\}};", source)
        self.arrays = {name: bytes.fromhex(body.replace("0x", "").replace(",", "")) for name, body in arrays}

    def source(self) -> Source:
        inputs, outputs, states = (
            [f"{role}{index}" for index in range(self._number(f"NUM_{role}S"))] for role in ("INPUT", "OUTPUT", "STATE")
        )
        given = [self._slot(name, "OFFSET") for name in inputs]
        kept = [self._slot(name, "INPUT_OFFSET") for name in states]
        results = [self._slot(name, "OFFSET") for name in outputs] + [
            self._slot(name, "OUTPUT_OFFSET") for name in states
        ]
        arena = Arena(
            command_stream=self.arrays["commands"][: self._number("COMMANDS_SIZE")],
            weights=self.arrays["weights"][: self._number("WEIGHTS_SIZE")],
            scratch=self._number("SCRATCH_SIZE"),
            fast_scratch=self._number("FAST_SCRATCH_SIZE"),
            inputs=[*given, *kept],
            outputs=results,
        )
        vectors = None
        if self._number("HAS_SELF_TEST"):
            arrays = [_array(self.arrays[f"vector{index}"], slot) for index, slot in enumerate([*given, *results])]
            vectors = Vectors(arrays[: len(given)], arrays[len(given) :])
        return Source(arena, list(map(self._initial, states, kept, strict=True)), vectors)

    def _number(self, key: str) -> int:
        return int(self.macros[key].strip("(u)"))

    def _text(self, key: str) -> str:
        return self.macros[key].strip('"').encode().decode("unicode_escape").encode("latin-1").decode()

    def _slot(self, name: str, offset: str) -> Slot:
        shape = [int(size) for size in self.macros[f"{name}_SHAPE"].strip("{}").split(",")]
        dtype = np.dtype(self._text(f"{name}_DTYPE")).name
        tensor = TensorInfo(name=self._text(f"{name}_NAME"), dtype=dtype, shape=shape[: self._number(f"{name}_RANK")])
        if scale := self.macros.get(f"{name}_SCALE"):
            tensor.scale, tensor.zero_point = float(scale.removesuffix("f")), self._number(f"{name}_ZERO_POINT")
        return Slot(tensor, self._number(f"{name}_{offset}"))

    def _initial(self, name: str, slot: Slot) -> np.ndarray:
        filled = bytes([self._number(f"{name}_FILL")]) * (slot.end - slot.address)
        return _array(self.arrays.get(f"{name.lower()}_initial", filled), slot)


def _array(data: bytes, slot: Slot) -> np.ndarray:
    return np.frombuffer(data, slot.tensor.dtype).reshape(slot.tensor.shape)
