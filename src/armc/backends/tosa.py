"""The targets that stop at a .tosa file."""

from collections.abc import Sequence
from dataclasses import dataclass

from armc.backends.backend import Compilation, Variant, Work, finished
from armc.backends.ethos_u.search import Goal
from armc.errors import Refusal, UnsupportedError
from armc.registry import Pass, Tally
from armc.tosa import ir
from armc.tosa.flatbuffer import serialize


@dataclass(frozen=True)
class PlainTosa:
    name: str

    def variants(
        self, graph: ir.Graph, refusals: Sequence[Refusal], passes: Sequence[Pass], tally: Tally
    ) -> list[Variant]:
        if refusals:
            raise UnsupportedError(self.name, refusals)
        return [finished(graph, tally)]

    def check(self, variants: Sequence[Variant]) -> None:
        """Whatever lowers is valid TOSA."""

    def compile(self, partitions: Sequence[Work], goal: Goal) -> list[Compilation]:
        return [Compilation(work.variants[0], serialize(work.variants[0].graph), None) for work in partitions]
