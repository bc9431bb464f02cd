"""The Ethos-U targets: the NPU passes, then the search with Vela."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from armc.backends import backend
from armc.backends.backend import Compilation, Variant, Work
from armc.backends.ethos_u.forms import alternatives
from armc.backends.ethos_u.passes import limits
from armc.backends.ethos_u.search import Candidate, Goal, check_compiles, search
from armc.backends.ethos_u.vela import Vela
from armc.errors import Refusal, UnsupportedError
from armc.registry import Pass, Tally
from armc.tosa import ir


@dataclass(frozen=True)
class EthosU:
    vela: Vela

    def variants(
        self, graph: ir.Graph, refusals: Sequence[Refusal], passes: Sequence[Pass], tally: Tally
    ) -> list[Variant]:
        found = alternatives(graph, self.vela, passes, tally)
        if refusals := [*refusals, *limits.refusals(found[0].graph, self.vela.target)]:
            raise UnsupportedError(self.vela.target.name, refusals)
        return [backend.finished(*each) for each in found]

    def check(self, variants: Sequence[Variant]) -> None:
        check_compiles(variants[-1].graph, self.vela)

    def compile(self, partitions: Sequence[Work], goal: Goal) -> list[Compilation]:
        """The partitions take turns in one scratch area, but their cycles and flash add up."""
        chosen = [self._search(work, goal) for work in partitions]
        for index, work in enumerate(partitions):
            others = [*chosen[:index], *chosen[index + 1 :]]
            left = self._left_by(others, goal)
            if others and not self._meets(chosen[index], left):
                chosen[index] = self._search(work, left)
        return [
            Compilation(work.variants[best.form], best.tosa, best.compiled, tuple(map(str, best.rejected)))
            for work, best in zip(partitions, chosen, strict=True)
        ]

    def _search(self, work: Work, goal: Goal) -> Candidate:
        return search([variant.graph for variant in work.variants], self.vela, goal, work.samples)

    def _weights_in_sram(self, flash: int) -> int:
        return flash if self.vela.target.weights_in_sram else 0

    def _left_by(self, others: Sequence[Candidate], goal: Goal) -> Goal:
        flash = sum(other.flash for other in others)
        return replace(
            goal,
            max_sram=goal.max_sram - self._weights_in_sram(flash),
            max_flash=goal.max_flash - flash,
            max_cycles=goal.max_cycles - sum(other.cycles for other in others),
        )

    def _meets(self, candidate: Candidate, goal: Goal) -> bool:
        sram = candidate.sram + self._weights_in_sram(candidate.flash)
        return sram <= goal.max_sram and candidate.flash <= goal.max_flash and candidate.cycles <= goal.max_cycles
