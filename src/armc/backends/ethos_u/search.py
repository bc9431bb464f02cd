"""Chooses among the forms of a graph and among Vela's schedules, with Vela's estimate as the cost."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from armc.backends.ethos_u.agreement import difference, examples_for, first_wrong_layer
from armc.backends.ethos_u.passes.repairs.barriers import with_all_copies
from armc.backends.ethos_u.vela import Compiled, Scheduler, Vela, VelaError
from armc.errors import ArmcError, InputError, Refusal, UnsupportedError
from armc.tosa.builder import Builder
from armc.tosa.convolution import CONVOLUTIONS
from armc.tosa.flatbuffer import Serialized, serialize
from armc.tosa.ir import Graph, Value
from armc.tosa.noise import Sample, first_undefined

_SLACK = {"speed": 1, "balanced": 1.05, "size": math.inf}  # the cycles that a smaller schedule may take
_SRAM_WORTH = 0.4  # within that slack, a hundredth more cycles must save 2.5 hundredths of the SRAM
_UNLIMITED, _LEAST = 1 << 32, 0
_MAX_REJECTED = 8  # then the plainest form is tried
_BUDGET = 40 << 20
_MACS_TO_HIDE_A_PASS = 1000  # for each element; the elementwise unit takes about as long for one as the array for 64


class Job(NamedTuple):
    form: int
    limit: int  # on SRAM
    # The U85 can chain an ADD or MUL to the operator before it. That saves a pass over the tensor, but Vela then
    # neither cascades the pair nor writes the result over an operand.
    chains: bool = True
    cascades: bool = True

    @property
    def scheduler(self) -> Scheduler:
        options: Scheduler = {"optimize": "Size"} if self.limit == _LEAST else {"arena_size_limit": self.limit}
        disabled = [name for name, is_on in (("Grouping", self.chains), ("Cascading", self.cascades)) if not is_on]
        return options | {"disable_feature": "|".join(disabled)} if disabled else options


class Rejection(NamedTuple):
    """A stream that would have been chosen, but was wrong."""

    job: Job
    reason: str
    is_from_cascading: bool  # the same job is right without it

    def __str__(self) -> str:
        options = ", ".join(f"{key}={value}" for key, value in self.job.scheduler.items())
        cause = "Vela's cascading is at fault" if self.is_from_cascading else "please report it"
        return f"The command stream for {options} was discarded ({cause}): when it was executed, {self.reason}."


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
    rejected: tuple[Rejection, ...] = ()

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


class _Trials:
    """The jobs that Vela has been given, and what it made of them."""

    def __init__(self, forms: Sequence[Graph], vela: Vela) -> None:
        self.vela = vela
        self.file = functools.cache(lambda form: serialize(forms[form]))
        self.tried: set[Job] = set()
        self.made: dict[Job, Candidate] = {}
        self.candidates: list[Candidate] = []  # those that may still be chosen
        self.failures: list[VelaError] = []

    def attempt(self, jobs: Sequence[Job]) -> None:
        jobs = [job for job in dict.fromkeys(jobs) if job not in self.tried]
        self.tried.update(jobs)
        futures = [(job, self.vela.submit(self.file(job.form).content, job.scheduler)) for job in jobs]
        for job, future in futures:
            try:
                compiled = future.result()
            except VelaError as error:
                self.failures.append(error)
            else:
                sram = compiled.fast_scratch if self.vela.target.dedicated_sram else compiled.scratch
                self.made[job] = Candidate(job, self.file(job.form), compiled, sram)
                self.candidates.append(self.made[job])

    def discard(self, wrong: Candidate) -> None:
        stream = wrong.compiled.command_stream
        self.candidates = [c for c in self.candidates if c.compiled.command_stream != stream]


def search(forms: Sequence[Graph], vela: Vela, goal: Goal, samples: Sequence[Sample], rounds: int = 12) -> Candidate:
    """The best candidate whose stream was executed, and gave TOSA's outputs for the samples and for noise.

    The last form is the plainest, which is taken only if no other is right.
    The work depends on the graphs alone, never on a clock, so the result is repeatable.
    """
    trials, plainest = _Trials(forms, vela), Job(len(forms) - 1, _UNLIMITED, chains=False, cascades=False)
    goal = _explore(trials, forms[:-1] or forms, goal, rounds)
    examples = examples_for(forms[-1], samples)
    fault_in = functools.cache(lambda job: difference(trials.made[job].compiled, examples))
    rejected: list[Rejection] = []
    while trials.candidates and len(rejected) < _MAX_REJECTED:
        best = _best(trials.candidates, goal)
        if (reason := fault_in(best.job)) is None:
            return replace(best, rejected=tuple(rejected))
        uncascaded = best.job._replace(cascades=False)
        trials.attempt([uncascaded, plainest._replace(form=best.form), plainest])
        rejected.append(Rejection(best.job, reason, uncascaded in trials.made and fault_in(uncascaded) is None))
        trials.discard(best)
    cautious = with_all_copies(forms[-1])
    last = _Trials([*forms[:-1], cautious], vela)
    last.attempt([plainest])
    if not last.candidates:
        raise UnsupportedError(vela.target.name, _blame(forms[-1], vela, last.failures[0]))
    if (reason := difference(last.candidates[0].compiled, examples)) is None:
        return replace(last.candidates[0], rejected=tuple(rejected))
    if undefined := first_undefined(forms[-1], samples):
        cause = "an int32 overflows, or an index, a divisor or a shift count is out of range"
        raise InputError(str(Refusal(undefined.origin, f"on the samples {cause}, so the NPU's result is undefined")))
    layer = first_wrong_layer(cautious, vela, plainest.scheduler, examples)
    advice = "so nothing was written. Please report it; until then, write the layer another way."
    raise ArmcError(str(Refusal(layer, f"every command stream that Vela made of it is wrong ({reason}), {advice}")))


def check_compiles(graph: Graph, vela: Vela) -> None:
    """Raises with the layers that Vela refuses."""
    try:
        vela.submit(serialize(graph).content, {}).result()
    except VelaError as error:
        raise UnsupportedError(vela.target.name, _blame(graph, vela, error)) from None


def _explore(trials: _Trials, forms: Sequence[Graph], goal: Goal, rounds: int) -> Goal:
    """Fills the trials with candidates, and gives the goal that they are to be judged by."""
    target, candidates = trials.vela.target, trials.candidates
    elements = _chainable_elements(forms[0]) if target.family == "u85" else 0
    keeps_chains = not 0 < elements * _MACS_TO_HIDE_A_PASS < _macs(forms[0])
    trials.attempt([Job(0, _UNLIMITED), Job(0, _LEAST, keeps_chains)][: 2 if rounds else 1])
    is_free = goal == Goal(goal.optimize) and goal.optimize != "size"
    runs = affordable_runs(forms[0]) if is_free else max(affordable_runs(forms[0]), len(forms) + 5)
    # If Vela is slow on this graph, and its smallest schedule is quick enough, little is left to gain.
    if runs > len(forms) or len(candidates) < 2 or _best(candidates, goal) is candidates[0]:
        trials.attempt([Job(form, _UNLIMITED) for form in range(1, len(forms))])
    if not candidates:
        return goal
    if target.weights_in_sram:
        goal = replace(goal, max_sram=goal.max_sram - max(c.flash for c in candidates))
    for _ in range(min((runs - len(trials.tried)) // 2, rounds)):
        best, jobs = _best(candidates, goal).job, _next_jobs(candidates, goal, keeps_chains)
        jobs += [best._replace(chains=not best.chains)] if elements else []
        trials.attempt([job for job in dict.fromkeys(jobs) if job not in trials.tried][:2])
    return goal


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
        if smaller := [size for size in sizes if 0 < size < 0.97 * best.sram]:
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
