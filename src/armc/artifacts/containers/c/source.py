"""Fills the templates model.c.in and model.h.in, and knows the memory that the result takes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import Template

import numpy as np

from armc.artifacts import c_tensors, c_text
from armc.artifacts.containers.arena import Arena
from armc.artifacts.containers.interface import Files, Vectors
from armc.artifacts.description import Npu, npu_of
from armc.artifacts.manifest import Manifest
from armc.artifacts.tensors import align
from armc.errors import InputError

_CACHE_LINE = 32  # invalidating an area that shares one would lose its neighbour's data

# Upper bounds for a Cortex-M55 at -Os, without the self-test. scripts/run_on_qemu.py holds the code to them.
_CODE_BYTES = 512
_BYTES_PER_TENSOR = 20  # an accessor, or a row in the table of states


@dataclass(frozen=True)
class Source:
    arena: Arena
    initial: list[np.ndarray]  # of each state
    vectors: Vectors | None

    @property
    def arena_size(self) -> int:
        return align(self.arena.size or 1, _CACHE_LINE)

    @property
    def state_size(self) -> int:
        return sum(x.nbytes for x in self.initial)

    @property
    def planned(self) -> int:
        padding = -self.arena.fast_scratch % _CACHE_LINE
        return self.arena_size - align(self.arena.scratch) + padding + self.state_size

    @property
    def runtime(self) -> int:
        """The flag that says whether the state has its first values."""
        return 1 if self.initial else 0

    @property
    def flash(self) -> int:
        arrays = [
            self.arena.command_stream,
            self.arena.weights,
            *(x.tobytes() for x in self.initial if not _is_fill(x)),
        ]
        tensors = len(self.arena.inputs) + len(self.arena.outputs)
        return sum(align(len(data)) for data in arrays) + _CODE_BYTES + _BYTES_PER_TENSOR * tensors

    def files(self, name: str, manifest: Manifest) -> Files:
        if re.search(r"""["'\\\x00-\x1f\ud800-\udfff]|\?\?""", name):
            raise InputError(f"C cannot #include a file called {name}.h; choose a plainer name with -o")
        prefix = c_text.identifier(name)
        npu = npu_of(self.arena.command_stream) or Npu(0, 0)
        shared = {"notice": c_text.NOTICE, "name": prefix, "NAME": prefix.upper()}
        accessors = dict(self._accessors(prefix, manifest))
        source = _template("model.c.in").substitute(
            shared | npu._asdict(),
            header=f"{name}.h",
            constants="\n\n".join(self._constants(prefix)),
            accessors="\n".join(f"{signature} {{ return {value}; }}" for signature, value in accessors.items()),
            states=_rows(self._states(prefix)),
            vectors=_rows(self._vectors(prefix, manifest)),
        )
        states = [c_tensors.tensor(f"{prefix}_state{index}", spec) for index, spec in enumerate(manifest.state)]
        header = _template("model.h.in").substitute(
            shared,
            facts=c_text.macros(prefix, self._facts(manifest)),
            accessors="\n".join(f"{signature};" for signature in accessors),
            tensors="\n\n".join([*c_tensors.tensor_sections(prefix, manifest), *states]),
        )
        return {".c": source.encode(), ".h": header.encode()}

    def _facts(self, manifest: Manifest) -> dict[str, object]:
        arena = self.arena
        sizes = {
            "ALIGNMENT": _CACHE_LINE,
            "ARENA_SIZE": self.arena_size,
            "SCRATCH_SIZE": arena.scratch,
            "FAST_SCRATCH_SIZE": align(arena.fast_scratch, _CACHE_LINE),
            "STATE_SIZE": self.state_size,
            "COMMANDS_SIZE": len(arena.command_stream),
            "WEIGHTS_SIZE": len(arena.weights),
        }
        for role, slots, count in (
            ("INPUT", arena.inputs, len(manifest.inputs)),
            ("OUTPUT", arena.outputs, len(manifest.outputs)),
        ):
            sizes |= {f"{role}{index}_OFFSET": slot.address for index, slot in enumerate(slots[:count])}
            sizes |= {f"STATE{index}_{role}_OFFSET": slot.address for index, slot in enumerate(slots[count:])}
        facts = c_tensors.build_macros(manifest) | {"HAS_SELF_TEST": int(self.vectors is not None)}
        facts |= {key: f"{size}u" for key, size in sizes.items()}
        return facts | {f"STATE{index}_FILL": x.tobytes()[0] for index, x in enumerate(self.initial)}

    def _accessors(self, prefix: str, manifest: Manifest) -> Iterator[tuple[str, str]]:
        for role, specs, qualifier in (("input", manifest.inputs, ""), ("output", manifest.outputs, "const ")):
            for index, spec in enumerate(specs):
                tensor, pointer = f"{prefix}_{role}{index}", f"{qualifier}{c_tensors.c_type(spec)} *"
                yield f"{pointer}{tensor}(void)", f"({pointer}){prefix}_at({tensor.upper()}_OFFSET)"

    def _constants(self, prefix: str) -> Iterator[str]:
        def constant(name: str, data: bytes, attributes: str = "") -> str:
            return c_text.byte_array(f"{attributes}static const uint8_t {prefix}_{name}[]", data)

        for_npu = f"__attribute__((aligned(16))) {prefix.upper()}_MODEL_ATTRIBUTES\n"
        yield constant("commands", self.arena.command_stream, for_npu)
        yield constant("weights", self.arena.weights or b"\0", for_npu)  # C has no empty arrays
        for index, x in enumerate(self.initial):
            if not _is_fill(x):
                yield constant(f"state{index}_initial", x.tobytes())
        for index, x in enumerate([*self.vectors.inputs, *self.vectors.outputs] if self.vectors else []):
            yield constant(f"vector{index}", x.tobytes())

    def _states(self, prefix: str) -> Iterator[list[str]]:
        for index, x in enumerate(self.initial):
            state = f"{prefix.upper()}_STATE{index}"
            initial = "NULL" if _is_fill(x) else f"{prefix}_state{index}_initial"
            yield [f"{state}_SIZE", f"{state}_INPUT_OFFSET", f"{state}_OUTPUT_OFFSET", initial, f"{state}_FILL"]

    def _vectors(self, prefix: str, manifest: Manifest) -> Iterator[list[str]]:
        slots = [*self.arena.inputs[: len(manifest.inputs)], *self.arena.outputs] if self.vectors else []
        for index, slot in enumerate(slots):
            yield [f"{prefix}_vector{index}", f"{slot.address}u", f"sizeof {prefix}_vector{index}"]


def _is_fill(x: np.ndarray) -> bool:
    return len(set(x.tobytes())) == 1


def _rows(rows: Iterator[list[str]]) -> str:
    return "\n".join(f"    {c_text.braces(row)}," for row in rows)


def _template(name: str) -> Template:
    return Template(Path(__file__).with_name(name).read_text(encoding="utf-8"))
