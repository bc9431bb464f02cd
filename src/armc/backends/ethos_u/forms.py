"""Runs the NPU passes in several ways, because only Vela can tell which graph is best as a whole."""

from collections.abc import Sequence
from typing import NamedTuple

from armc.backends.ethos_u.passes.repairs import repair
from armc.backends.ethos_u.passes.rewriter import WHOLE_GRAPH, NpuRewriter
from armc.backends.ethos_u.passes.stripes import largest_tensor
from armc.backends.ethos_u.search import affordable_runs
from armc.backends.ethos_u.vela import Vela
from armc.registry import Pass, Tally
from armc.tosa.ir import Graph

_SMALLEST_STRIPE = 2048  # bytes; below it the operators' start-up outweighs them
_THIN_STRIPES = ((1, 6), (1, 16), (2, 16), (4, 16))  # by how much the largest tensor shrinks, and in how many parts
# The passes that only save cycles or memory.
_OPTIONAL = (
    "avoid-pooling-unit",
    "stage-constants",
    "reduce-across-pixels",
    "depthwise-to-dense",
    "fill-mac-array",
    "turn-narrow-images",
    "keep-image-shapes",
    "shuffle-by-concat",
    "avoid-transposes",
    "copy-pieces",
    "copy-operands",
    "separate-max-pool",
)


class Rewritten(NamedTuple):
    graph: Graph
    tally: Tally


def alternatives(graph: Graph, vela: Vela, passes: Sequence[Pass], tally: Tally) -> list[Rewritten]:
    """Graphs that give the same integers: with and without folded pixels, whole and in stripes. The last is plain."""
    choices: dict[object, int] = {}
    given = Rewritten(graph, tally)

    def rewriter(start: Rewritten, reshapes: bool = False, is_final: bool = True) -> tuple[NpuRewriter, Tally]:
        return NpuRewriter(start.graph.copy(), vela, choices, reshapes, is_final), start.tally.copy()

    def finished(g: NpuRewriter, counts: Tally, passes: Sequence[Pass] = passes) -> Rewritten:
        g.run(passes, counts)
        if g.is_final:
            repair(g, counts)
        return Rewritten(g.graph, counts)

    g, counts = rewriter(given, reshapes=True, is_final=False)
    bases = [finished(g, counts)]
    if g.has_reshaped:
        bases.append(finished(*rewriter(given, is_final=False)))
    found = [finished(*rewriter(base)) for base in bases]
    largest, room = largest_tensor(graph), affordable_runs(graph) // 2
    trials = [(base, int((largest - 1) / parts), 0) for base in bases for parts in (1, 2, 4, 1.5, 8)]
    trials += [(bases[-1], int((largest - 1) / parts), count) for parts, count in _THIN_STRIPES]
    trials = [trial for trial in trials if trial[1] >= _SMALLEST_STRIPE][: max(room - len(bases), 1)]
    for rule in (rule for rule in passes if WHOLE_GRAPH in rule.operators):
        for base, limit, least_count in trials:
            g, counts = rewriter(base)
            changed = rule.function(g, limit, least_count, **rule.options)
            if changed and len(g.graph.operators()) < 4 * len(base.graph.operators()) + 300:
                for value in changed:
                    counts.record(rule, value.origin)
                found.append(finished(g, counts))
    return [*found, finished(*rewriter(given), [rule for rule in passes if rule.name not in _OPTIONAL])]
