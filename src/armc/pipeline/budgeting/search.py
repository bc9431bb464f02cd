"""Steers by predictions, and believes only builds: each is quantized, compiled by Vela and judged."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from armc.artifacts.compression import Recipe
from armc.backends.ethos_u.backend import EthosU
from armc.backends.ethos_u.pricing import LayerPrices
from armc.errors import UnsupportedError
from armc.measure.calibration import batch_size
from armc.measure.score import noise_of
from armc.pipeline import budgets
from armc.pipeline.budgeting.candidates import Candidate
from armc.pipeline.budgeting.floor import Floor
from armc.pipeline.budgeting.workshop import Workshop
from armc.pipeline.routes import hardware_of
from armc.quantize.policy import prune_weights
from armc.quantize.weights import FLASH_WORTH
from armc.transforms.compression.costs import CostModel
from armc.transforms.compression.cut import Cut
from armc.transforms.compression.planning import Plan, Planner, Precision
from armc.transforms.compression.recovery import samples_per_step

# The powers of SRAM, flash and cycles in the product that is called a build's cost.
WORTH = {"speed": (0, 0.05, 1), "balanced": (0.1, FLASH_WORTH, 1), "size": (1, 1, 0.05)}

_COARSEST_SQNR = 10.0
_PRECISION_STEP = 0.5  # dB
_BUILDS = 6  # in each search
_TRAININGS = 2
_CLOSE = 0.985  # of a limit
_HOPELESS = 1.5  # times a limit, by prediction
_QUANTIZED_STEPS = 0.2  # of all, at most
_QUANTIZED_SLOWNESS = 2.5  # the time for a sample, over that in float
# Roughly the shares of a cut's own noise that remain once the later layers are refitted, and after training.
_REFITTED = 0.7
_RECOVERED = 0.25


class Search:
    def __init__(self, workshop: Workshop, lowest_sqnr: float) -> None:
        self.workshop, self.lowest_sqnr, self.settings = workshop, lowest_sqnr, workshop.job.settings

    # Predictions

    @cached_property
    def _noises(self) -> dict[Cut, float]:
        workshop, settings = self.workshop, self.settings
        cuts = list(workshop.anatomy.cuts())
        if prune_weights.name not in settings.profile.entries():
            cuts = [cut for cut in cuts if cut.kind != "sparse"]
        if settings.profile.quantization.precision:  # its patterns must go on matching
            cuts = [cut for cut in cuts if cut.kind != "block"]
        noises = workshop.survey.noises(cuts) if cuts else {}
        share = _RECOVERED if settings.qat_steps else _REFITTED
        return {cut: share * noise for cut, noise in noises.items() if noise < 1e3}

    @cached_property
    def _prices(self) -> LayerPrices:
        backend = self.workshop.job.backend
        assert isinstance(backend, EthosU)
        return LayerPrices(backend.vela)

    def planner_from(self, base: Candidate, precisions: Sequence[Precision] = ()) -> Planner:
        manifest, noises = base.build.manifest, self._noises
        self.settings.progress("Pricing cuts with Vela")
        bits = (manifest.quantization and manifest.quantization.weight_bits) or 8
        built = {layer.module: layer.cycles for layer in manifest.layers}
        costs = CostModel(self.workshop.anatomy, hardware_of(self.settings.target), self._prices, bits, built)
        return Planner(costs, noises, precisions or [Precision(None, 0.0, np.ones(3))])

    @cached_property
    def planner(self) -> Planner:
        """What coarser quantization saves is interpolated between two builds of the whole model."""
        exact = self.workshop.exact
        quantized = exact.attempt.pieces[0].quantized
        assert quantized is not None
        top = min(exact.sqnr, 60) if exact.sqnr < math.inf else -10 * math.log10(quantized.noise + 1e-6)
        bottom = max(self.lowest_sqnr, _COARSEST_SQNR)
        precisions = [Precision(None, noise_of(top), np.ones(3))]
        if top - bottom >= 2:
            known = [round(bottom, 1), round((bottom + top) / 2, 1)]
            builds = [self.workshop.make(Recipe(quantization_sqnr=sqnr)) for sqnr in known]
            shares = np.array([each.used / np.maximum(exact.used, 1) for each in (*builds, exact)])
            for sqnr in np.arange(known[0], top - 1, _PRECISION_STEP).round(1).tolist():
                between = np.array([np.interp(sqnr, [*known, top], column) for column in shares.T])
                precisions.append(Precision(sqnr, noise_of(sqnr), between))
        return self.planner_from(exact, precisions)

    def ladder(self, worth: Sequence[float], most_noise: float, planner: Planner | None = None) -> list[Plan]:
        planner = planner or self.planner
        return planner.ladder(lambda shares: float(np.log(shares + 1e-9) @ worth), most_noise)

    # Builds

    def recipe(self, plan: Plan, is_trained: bool = False) -> Recipe:
        cuts = tuple(cut for cut in self._noises if plan.cuts.get(cut.place) == cut)
        steps = self.settings.qat_steps if is_trained else 0
        # Each stage gets time by its share of the noise, and quantized steps are slow.
        graph = self.workshop.anatomy.graph
        most = min(samples_per_step(graph) / batch_size(graph) / _QUANTIZED_SLOWNESS, _QUANTIZED_STEPS)
        quantized = math.ceil(steps * most * plan.precision.noise / plan.noise)
        in_float = steps - quantized if cuts else 0
        return Recipe(cuts=cuts, quantization_sqnr=plan.precision.sqnr, float_steps=in_float, quantized_steps=quantized)

    def make(self, recipe: Recipe) -> Candidate | None:
        """None if the target refuses a layer in its new shape."""
        try:
            return self.workshop.make(recipe)
        except UnsupportedError:
            return None

    def most_accurate(self, floor: Floor) -> Candidate | None:
        """Of those that fit. It is below the floor if all are."""
        limits = np.array(budgets.limits(self.settings), float)
        plans = self._plans_that_fit(limits, floor)
        found = [each for each in self.workshop.made.values() if each.fits]
        if self.settings.qat_steps and plans:
            found += self._trained(min(plans, key=lambda plan: plan.noise), limits)
        return max(found, key=lambda each: (not floor.shortfall(each), each.accuracy), default=None)

    def _plans_that_fit(self, limits: np.ndarray, floor: Floor) -> list[Plan]:
        """Each build shows how far off the prediction was, and the next aims off by as much."""
        planner, exact = self.planner, np.maximum(self.workshop.exact.used, 1)
        aim, fitting, tried = limits / exact, list[Plan](), set[Recipe]()
        for _ in range(_BUILDS):
            plan = planner.within(aim)
            predicted, recipe = planner.shares(plan), self.recipe(plan)
            if (predicted * exact > _HOPELESS * limits).any() or (recipe in tried and fitting):
                break
            if (candidate := self.make(recipe)) is None:
                break
            tried.add(recipe)
            is_ruined = candidate.sqnr < floor.sqnr - 3 and not self.settings.qat_steps
            if candidate.fits:
                fitting.append(plan)
                if (candidate.used >= _CLOSE * limits).any():
                    break
            elif is_ruined or (predicted > aim).any():
                break
            misses = len(tried) - len(fitting)
            aim = limits * predicted / np.maximum(candidate.used, 1) * (1 - 0.005 * misses**2)
        return fitting

    def _trained(self, plan: Plan, limits: np.ndarray) -> list[Candidate]:
        """Training moves the weights' entropy, so the quantization is chosen again, and only then fine-tuned."""
        recipe, found = self.recipe(plan, is_trained=True), []
        if recipe.cuts:
            found = self._requantized(recipe.model_copy(update={"quantized_steps": 0}), plan.precision, limits)
        if found and (best := max(found, key=lambda each: each.accuracy)).recipe:
            recipe = best.recipe.model_copy(update={"quantized_steps": recipe.quantized_steps})
        tuned = self.make(recipe)
        return [*found, tuned] if tuned and tuned.fits else found

    def _requantized(self, recipe: Recipe, precision: Precision, limits: np.ndarray) -> list[Candidate]:
        """The builds of one float graph that fit, by bisection towards the finest."""
        precisions = sorted(self.planner.precisions, key=lambda each: each.noise)
        found, place = [], [each.sqnr for each in precisions].index(precision.sqnr)
        misses, fits = -1, len(precisions)
        for turn in range(_BUILDS):
            candidate = self.make(recipe.model_copy(update={"quantization_sqnr": precisions[place].sqnr}))
            if candidate and candidate.fits:
                found.append(candidate)
                fits = place
            else:
                misses = place
            if fits - misses <= 1:
                break
            reach = 3 << turn
            place = int(np.clip((misses + fits) // 2, place - reach, place + reach))
        return found

    def cheapest(self, floor: Floor, worth: Sequence[float], is_trained: bool) -> Candidate | None:
        """Of all builds so far that hold the floor safely, after a few more near it."""
        aim = floor.safe_sqnr + 0.2
        allowed, tried = noise_of(aim), set[Recipe]()
        holds, fails = self.planner.exact.noise, 1.0  # noises by prediction
        for _ in range(_TRAININGS if is_trained else _BUILDS):
            plan = self.ladder(worth, allowed)[-1]
            if (recipe := self.recipe(plan, is_trained)) in tried:  # the next cut is large, but may yet hold
                allowed = min(1.5 * allowed, math.sqrt(allowed * fails))
                continue
            if (candidate := self.make(recipe)) is None:
                break
            tried.add(recipe)
            holds, fails = (plan.noise, fails) if floor.holds_safely(candidate) else (holds, plan.noise)
            if holds == plan.noise and candidate.sqnr < aim + _PRECISION_STEP:
                break
            allowed = plan.noise * noise_of(max(aim - candidate.sqnr, -10))
            if not holds < allowed < fails:  # top-1 decides, or the prediction is no guide
                allowed = 1.5 * holds if fails == 1 else math.sqrt(holds * fails)
        made = sorted(self.workshop.made.values(), key=lambda each: cost(each, worth))
        return next(filter(floor.holds_safely, made), None)


def cost(candidate: Candidate, worth: Sequence[float]) -> float:
    return float(np.prod(np.maximum(candidate.used, 1) ** np.array(worth)))
