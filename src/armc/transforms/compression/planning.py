"""Orders the cuts, and coarser quantization, by the noise that each adds for what it saves."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from armc.transforms.compression.costs import CostModel, Cuts, Place
from armc.transforms.compression.cut import Cut

# From shares of the exact build's SRAM, flash and cycles to what is to be lowered, on a scale of logarithms.
Excess = Callable[[np.ndarray], float]

_LEAST_SAVING = 1e-3


@dataclass(frozen=True)
class Precision:
    """One way to quantize the whole graph."""

    sqnr: float | None  # that is asked of the quantizer; None for its own choice
    noise: float
    shares: np.ndarray


@dataclass(frozen=True)
class Plan:
    cuts: Cuts
    precision: Precision
    cut_noise: float
    sums: np.ndarray  # the cost model's

    @property
    def noise(self) -> float:
        return self.cut_noise + self.precision.noise


class Planner:
    def __init__(self, costs: CostModel, noises: Mapping[Cut, float], precisions: Sequence[Precision]) -> None:
        """The first precision is the exact build's."""
        self.costs, self.precisions = costs, precisions
        self.noises: dict[Cut | None, float] = {None: 0.0, **noises}  # type: ignore[dict-item]
        self.choices: dict[Place, list[Cut | None]] = defaultdict(lambda: [None])
        for cut in noises:
            self.choices[cut.place].append(cut)
        self.exact = Plan({}, precisions[0], 0.0, costs.whole)

    def shares(self, plan: Plan) -> np.ndarray:
        return self.costs.shares(plan.sums) * plan.precision.shares

    def ladder(self, excess: Excess, most_noise: float = math.inf) -> list[Plan]:
        """From the exact plan down, until nothing more is to be saved."""
        plans = [self.exact]
        while True:
            plan, before = plans[-1], excess(self.shares(plans[-1]))
            steps = []
            for other in self._neighbours(plan, most_noise):
                saving = before - (after := excess(self.shares(other)))
                if saving > _LEAST_SAVING or (saving > 0 and after == 0):
                    steps.append(((other.noise - plan.noise) / saving, other))
            if not steps:
                return plans
            plans.append(min(steps, key=lambda step: step[0])[1])

    def within(self, limits: np.ndarray) -> Plan:
        """The plan with the least noise that was found within these shares, or the one that comes nearest."""

        def excess(shares: np.ndarray) -> float:
            return float(np.log(np.maximum(shares / limits, 1)).sum())

        ladder = self.ladder(excess)
        if excess(self.shares(ladder[-1])):
            return ladder[-1]
        # Cuts are large, so the last step often makes earlier ones needless, and another might have done as well.
        ends = [end for plan in ladder[-4:] for end in self._fitting(plan, excess, math.inf)[:2]]
        return min((self._restored(end, excess) for end in [ladder[-1], *ends]), key=lambda plan: plan.noise)

    def _restored(self, plan: Plan, excess: Excess) -> Plan:
        while better := self._fitting(plan, excess, plan.noise * 0.999):
            plan = better[0]
        return plan

    def _fitting(self, plan: Plan, excess: Excess, most_noise: float) -> list[Plan]:
        found = [other for other in self._neighbours(plan, most_noise) if not excess(self.shares(other))]
        return sorted(found, key=lambda other: other.noise)

    def _neighbours(self, plan: Plan, most_noise: float) -> Iterator[Plan]:
        """The plans that differ in one choice."""
        for precision in self.precisions:
            if precision is not plan.precision and plan.cut_noise + precision.noise < most_noise:
                yield replace(plan, precision=precision)
        for place, choices in self.choices.items():
            present = plan.cuts.get(place)
            rest = plan.sums - self.costs.around(place, plan.cuts)
            others = {at: cut for at, cut in plan.cuts.items() if at != place}
            for cut in choices:
                noise = plan.cut_noise - self.noises[present] + self.noises[cut]
                if cut is not present and noise + plan.precision.noise < most_noise:
                    cuts = others | {place: cut} if cut else others
                    yield Plan(cuts, plan.precision, noise, rest + self.costs.around(place, cuts))
