"""What turns a lowered TOSA graph into what a target runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from armc.backends.ethos_u.search import Goal
from armc.backends.ethos_u.vela import Compiled
from armc.errors import Refusal
from armc.registry import Pass, Tally
from armc.tosa import ir
from armc.tosa.flatbuffer import Serialized


@dataclass
class Variant:
    """A finished TOSA graph, and the passes that led to it. All variants of a graph give the same integers."""

    graph: ir.Graph
    used: list[int]  # the places of its inputs among the lowered graph's
    tally: Tally


@dataclass(frozen=True)
class Compilation:
    variant: Variant
    tosa: Serialized
    program: Compiled | None  # None if the target stops at TOSA
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Work:
    """One partition's variants, and stored inputs on which a program must give what they give."""

    variants: Sequence[Variant]
    samples: Sequence[Sequence[Tensor]]


class Backend(Protocol):
    def variants(
        self, graph: ir.Graph, refusals: Sequence[Refusal], passes: Sequence[Pass], tally: Tally
    ) -> list[Variant]:
        """Raises `UnsupportedError` with the lowering's `refusals` and its own, if there are any."""

    def check(self, variants: Sequence[Variant]) -> None:
        """Raises `UnsupportedError` for what only compiling brings out."""

    def compile(self, partitions: Sequence[Work], goal: Goal) -> list[Compilation]:
        """The goal is that of all partitions together."""


def finished(graph: ir.Graph, tally: Tally) -> Variant:
    """Vela drops an unused input, which would shift the runtime's arguments, and each output needs its own writer."""
    read = graph.readers()
    used = [place for place, x in enumerate(graph.inputs) if read[x]]
    outputs: list[ir.Value] = []
    for y in graph.outputs:
        is_taken = not y.inputs or y in outputs
        outputs.append(ir.Value("IDENTITY", (y,), y.shape, y.encoding, {}, y.origin) if is_taken else y)
    return Variant(ir.Graph([graph.inputs[place] for place in used], outputs), used, tally)
