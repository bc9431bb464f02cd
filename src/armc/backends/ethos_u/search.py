"""Chooses among the forms of a graph and among Vela's schedules, with Vela's estimate as the cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from armc.backends.ethos_u.vela import Compiled, Scheduler, Vela, VelaError
from armc.errors import Refusal, UnsupportedError
from armc.tosa.builder import Builder
from armc.tosa.convolution import CONVOLUTIONS
from armc.tosa.flatbuffer import Serialized, serialize
from armc.tosa.ir import Graph, Value

_SLACK = {"speed": 1, "balanced": 1.05, "size": math.inf}  # the cycles that a smaller schedule may take
_SRAM_WORTH = 0.4  # within that slack, a hundredth more cycles must save 2.5 hundredths of the SRAM
_UNLIMITED, _LEAST = 1 << 32, 0
_BUDGET = 40 << 20
_MACS_TO_HIDE_A_PASS = 1000  # for each element; the elementwise unit takes about as long for one as the array for 64


class Job(NamedTuple):
    form: int
    limit: int  # on SRAM
    # The U85 can chain an ADD or MUL to the operator before it. That saves a pass over the tensor, but Vela then
    # neither cascades the pair nor writes the result over an operand.
    chains: bool = True

    @property
    def scheduler(self) -> Scheduler:
        options: Scheduler = {"optimize": "Size"} if self.limit == _LEAST else {"arena_size_limit": self.limit}
        return options if self.chains else options | {"disable_feature": "Grouping"}


@dataclass(frozen=True)
class Goal:
    optimize: str = "balanced"
    max_sram: float = math.inf  # of scratch alone
    max_flash: float = math.inf  # of the command stream and weights alone
    max_cycles: float = math.inf


@dataclass(frozen=True)
class Candidate:
    job: Job
    tosa: Serialized
    compiled: Compiled
    sram: int

    @property
    def form(self) -> int:
        return self.job.form

    @property
    def cycles(self) -> int:
        return self.compiled.cycles

    @property
    def flash(self) -> int:
        return len(self.compiled.command_stream) + len(self.compiled.weights)


def _best(candidates: Sequence[Candidate], goal: Goal) -> Candidate:
    def excess(c: Candidate) -> float:
        limits = (c.sram, goal.max_sram), (c.flash, goal.max_flash), (c.cycles, goal.max_cycles)
        return math.prod(max(used / max(limit, 1), 1) for used, limit in limits)

    least = min(map(excess, candidates))
    fitting = [c for c in candidates if excess(c) == least]
    quick = [c for c in fitting if c.cycles <= _SLACK[goal.optimize] * max(min(c.cycles for c in fitting), 1)]
    if goal.optimize == "balanced":
        return min(quick, key=lambda c: (c.cycles * c.sram**_SRAM_WORTH, c.flash))
    return min(quick, key=lambda c: (c.sram, c.cycles, c.flash))


def search(forms: Sequence[Graph], vela: Vela, goal: Goal, rounds: int = 12) -> Candidate:
    """The work depends on the graphs alone, never on a clock, so the result is repeatable."""
    files = [serialize(graph) for graph in forms]
    candidates: list[Candidate] = []
    failures: list[VelaError] = []
    tried: set[Job] = set()

    def attempt(jobs: Sequence[Job]) -> None:
        tried.update(jobs)
        futures = [(job, vela.submit(files[job.form].content, job.scheduler)) for job in jobs]
        for job, future in futures:
            try:
                compiled = future.result()
            except VelaError as error:
                failures.append(error)
            else:
                sram = compiled.fast_scratch if vela.target.dedicated_sram else compiled.scratch
                candidates.append(Candidate(job, files[job.form], compiled, sram))

    elements = _chainable_elements(forms[0]) if vela.target.family == "u85" else 0
    keeps_chains = not 0 < elements * _MACS_TO_HIDE_A_PASS < _macs(forms[0])
    attempt([Job(0, _UNLIMITED), Job(0, _LEAST, keeps_chains)][: 1 + (rounds > 0)])
    is_free = goal == Goal(goal.optimize) and goal.optimize != "size"
    runs = affordable_runs(forms[0]) if is_free else max(affordable_runs(forms[0]), len(forms) + 5)
    # If Vela is slow on this graph, and its smallest schedule is quick enough, little is left to gain.
    if runs > len(forms) or len(candidates) < 2 or _best(candidates, goal) is candidates[0]:
        attempt([Job(form, _UNLIMITED) for form in range(1, len(forms))])
    if not candidates:
        raise UnsupportedError(vela.target.name, _blame(forms[0], vela, failures[0]))
    if vela.target.weights_in_sram:
        goal = replace(goal, max_sram=goal.max_sram - max(c.flash for c in candidates))
    for _ in range(min((runs - len(tried)) // 2, rounds)):
        best, jobs = _best(candidates, goal).job, _next_jobs(candidates, goal, keeps_chains)
        jobs += [best._replace(chains=not best.chains)] if elements else []
        attempt([job for job in dict.fromkeys(jobs) if job not in tried][:2])
    return _best(candidates, goal)


def affordable_runs(graph: Graph) -> int:
    """Vela's time goes with the weights and the operators."""
    return _BUDGET // sum((value.size if value.is_constant else 3000 for value in graph.operators()), 1)


def _chainable_elements(graph: Graph) -> int:
    return sum(value.size for value in graph.operators() if value.op in ("ADD", "SUB", "MUL"))


def _macs(graph: Graph) -> int:
    layers = (value for value in graph.operators() if value.op in CONVOLUTIONS)
    return sum(value.size * value.inputs[1].size // value.shape[3] for value in layers)


def _next_jobs(candidates: Sequence[Candidate], goal: Goal, keeps_chains: bool) -> list[Job]:
    """The smallest schedule of each promising form, then limits between the best schedule so far and smaller ones."""
    best, ranked = _best(candidates, goal), []
    quickest = min(c.cycles for c in candidates)
    for form in {c.form for c in candidates}:
        own = [c for c in candidates if c.form == form]
        if goal == Goal(goal.optimize) and min(c.cycles for c in own) > _SLACK[goal.optimize] * 1.03 * quickest:
            continue
        sizes = [c.sram for c in own]
        ranked.append((0.0, min(sizes), form, _LEAST))
        if min(sizes) <= goal.max_sram < max(sizes):
            ranked.append((0, 0, form, int(goal.max_sram)))
        if smaller := [size for size in sizes if size < 0.97 * best.sram]:
            low = max(smaller)
            ranked += [(part, low, form, int(low * (best.sram / low) ** part)) for part in (0.15, 0.55, 0.8)]
    return [Job(form, limit, keeps_chains) for *_, form, limit in sorted(ranked)]


def _blame(graph: Graph, vela: Vela, error: VelaError) -> list[Refusal]:
    """Vela names no tensor when it refuses or dies, so each layer's operators are compiled on their own."""
    layers: dict[object, list[Value]] = {}
    for value in graph.operators():
        if value.inputs:
            layers.setdefault(value.origin, []).append(value)
    jobs = []
    for values in layers.values():
        twins: dict[Value, Value] = {}
        for value in values:
            for x in value.inputs:
                twins.setdefault(x, x if x.is_constant else Builder().input(x.shape, x.encoding))
            twins[value] = Value(
                value.op, tuple(twins[x] for x in value.inputs), value.shape, value.encoding, value.attrs
            )
        read = {x for value in values for x in value.inputs}
        part = Graph([x for x in twins.values() if x.op == "INPUT"], [twins[y] for y in values if y not in read])
        jobs.append((values[0].origin, vela.submit(serialize(part).content, {})))
    failed = [(origin, job.exception()) for origin, job in jobs if job.exception()] or [
        (graph.outputs[0].origin, error)
    ]
    return [
        Refusal(origin, f"Vela cannot compile it ({reason}); change the layer, or use --cpu-fallback")
        for origin, reason in failed
    ]
