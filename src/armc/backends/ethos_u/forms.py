"""Runs the NPU passes in several ways, because only Vela can tell which graph is best as a whole."""

from collections.abc import Sequence

from armc.backends.ethos_u.passes import int32
from armc.backends.ethos_u.passes.rewriter import WHOLE_GRAPH, NpuRewriter
from armc.backends.ethos_u.passes.stripes import largest_tensor
from armc.backends.ethos_u.search import affordable_runs
from armc.backends.ethos_u.vela import Vela
from armc.registry import Pass, Tally
from armc.tosa.ir import Graph

Form = tuple[Graph, Tally]

_SMALLEST_STRIPE = 4096  # bytes; below it the operators' start-up outweighs them


def alternatives(graph: Graph, vela: Vela, passes: Sequence[Pass], tally: Tally) -> list[Form]:
    """Graphs that give the same integers: with and without folded pixels, whole and in stripes."""
    choices: dict[object, int] = {}

    def rewriter(form: Form, reshapes: bool = False, is_final: bool = True) -> tuple[NpuRewriter, Tally]:
        return NpuRewriter(form[0].copy(), vela, choices, reshapes, is_final), form[1].copy()

    def finished(g: NpuRewriter, counts: Tally) -> Form:
        g.run(passes, counts)
        if g.is_final and vela.target.family != "u85":
            g.run([int32.shift_with_rounding, int32.extremes_by_sign, int32.abs_by_sign], counts)
        return g.graph, counts

    g, counts = rewriter((graph, tally), reshapes=True, is_final=False)
    bases = [finished(g, counts)]
    if g.has_reshaped:
        bases.append(finished(*rewriter((graph, tally), is_final=False)))
    forms = [finished(*rewriter(base)) for base in bases]
    largest, room = largest_tensor(graph), affordable_runs(graph) // 2
    trials = [(base, int((largest - 1) / parts)) for base in bases for parts in (1, 2, 4, 1.5, 8)]
    for rule in (rule for rule in passes if WHOLE_GRAPH in rule.operators):
        for base, limit in [trial for trial in trials if trial[1] >= _SMALLEST_STRIPE][: max(room - len(bases), 1)]:
            g, counts = rewriter(base)
            changed = rule.function(g, limit, **rule.options)
            if changed and len(g.graph.operators()) < 4 * len(base[0].operators()) + 300:
                for value in changed:
                    counts.record(rule, value.origin)
                forms.append(finished(g, counts))
    return forms
