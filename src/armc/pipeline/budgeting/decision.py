"""Decides whether a compile may give up accuracy, which build it returns, and what it says if there is none."""

import math
from dataclasses import replace

import numpy as np

from armc.artifacts.build import Build
from armc.artifacts.compression import Compression, Recipe
from armc.errors import BudgetError, InputError
from armc.measure.score import NOISE_SQNR, noise_of
from armc.pipeline import budgets
from armc.pipeline.budgeting.candidates import Candidate, Job
from armc.pipeline.budgeting.floor import Floor, asked_sqnr, floor_for
from armc.pipeline.budgeting.search import WORTH, Search, cost
from armc.pipeline.budgeting.workshop import Workshop, obstacle
from armc.pipeline.settings import Settings

_WORTHWHILE = 0.95  # of the usual build's cost, for a model that is no longer the one that the user wrote
_NEARLY = 1.1  # times a limit, which fine-tuning could change
_AMPLE = 4  # times the cost of a build with coarse weights, which the exact one does not reach
_REBUILD_SLACK = 2.0  # dB, and points of matching answers
_UNITS = ("bytes of SRAM", "bytes of flash", "cycles")


def best_build(job: Job) -> Build:
    """The most accurate build within the budgets or, with a floor alone, the cheapest that holds it."""
    settings = job.settings
    check_request(job)
    if settings.profile.compression:
        return _rebuilt(job, settings.profile.compression)
    if not (_has_budget(settings) or _has_floor(settings)):
        return _checked(job.usual(), "To let armc make the model smaller, give a --max option or --min-sqnr.")
    if reason := obstacle(job):
        return _checked(job.usual(), f"armc could make the model smaller, but {reason}.")
    # Fine-tuning takes long, and is wasted on a model that has to be cut anyway.
    workshop = Workshop(job) if settings.qat_steps and _has_budget(settings) else None
    if workshop and (workshop.exact.used > _NEARLY * np.array(budgets.limits(settings))).any():
        return _fitted(workshop, None)
    usual = job.usual()
    if not usual.fits:
        return _fitted(workshop or Workshop(job), usual)
    if not _has_budget(settings):
        return _cheapest(Workshop(job), usual)
    if asked_sqnr(job) is None or (_AMPLE * usual.used <= budgets.limits(settings)).all():
        return _checked(usual)
    # It may fit only because all that the floor allows went into coarser weights, which is more than is needed.
    workshop = workshop or Workshop(job)
    return _checked(usual) if workshop.exact.fits else _fitted(workshop, usual)


def check_request(job: Job) -> None:
    """Before the work begins."""
    if job.labels is None and job.settings.max_top1_drop is None:
        return
    if job.classifier is None:
        raise InputError("--max-top1-drop needs an output with one score per class, and this model has none")
    if not job.is_real or not job.division.calibration.held_out:
        raise InputError("top-1 is measured on held-out samples; give --calib at least 8 different ones")


def _has_budget(settings: Settings) -> bool:
    """A board's limits are none: the user has not asked for anything."""
    return any(limit is not None for limit in (settings.max_sram, settings.max_flash, settings.max_cycles))


def _has_floor(settings: Settings) -> bool:
    """An SQNR at which an output is noise only switches the check off, and offers nothing."""
    return settings.max_top1_drop is not None or (settings.min_sqnr or 0) > NOISE_SQNR


def _checked(usual: Candidate, advice: str = "") -> Build:
    settings, build = usual.job.settings, usual.build
    if not usual.fits:
        raise BudgetError("\n".join([*budgets.missed(settings, build.manifest), advice]))
    if shortfall := Floor(top1_drop=settings.max_top1_drop).shortfall(usual):
        raise BudgetError(
            f"the best build {shortfall}, and {settings.max_top1_drop:g} are allowed. "
            "Ask for more accuracy with --min-sqnr, or give more samples."
        )
    if settings.labels is None or (classes := usual.classes) is None:
        return build
    note = f"Top-1 on {classes.count} held-out samples is {classes.top1:.1f}%, and {classes.float_top1:.1f}% in float."
    return replace(build, manifest=build.manifest.model_copy(update={"notes": [*build.manifest.notes, note]}))


def _fitted(workshop: Workshop, usual: Candidate | None) -> Build:
    job, exact = workshop.job, workshop.exact
    missed = budgets.missed(job.settings, (exact if usual is None or usual.fits else usual).build.manifest)
    if not exact.is_measured:
        if usual and usual.fits:
            return _checked(usual)
        raise BudgetError("\n".join([*missed, "An output is the same on all samples, so no loss can be measured."]))
    floor = floor_for(job, exact)
    search = Search(workshop, floor.sqnr)
    best = search.most_accurate(floor)
    if usual and usual.fits and (best is None or floor.shortfall(best) or usual.accuracy >= best.accuracy):
        return _checked(usual)
    if best and best.recipe and not floor.shortfall(best):
        return recorded(workshop.dumped(best.recipe), exact, floor)
    raise BudgetError("\n".join([*missed, *_reachable(search, floor, best)]))


def _reachable(search: Search, floor: Floor, fitting: Candidate | None) -> list[str]:
    settings, exact = search.settings, search.workshop.exact
    is_over = exact.used > budgets.limits(settings)
    lines = []
    if fitting:
        lines.append(f"A smaller model fits, but it {floor.shortfall(fitting)}, and the floor is {floor}.")
    worth = (is_over + 0.01).tolist()
    search.cheapest(floor, worth, is_trained=False)
    made = sorted(search.workshop.made.values(), key=lambda each: cost(each, worth))
    if nearest := next((each for each in made if not floor.shortfall(each)), None):
        figures = [
            f"{used:,.0f} {unit}" for used, unit, over in zip(nearest.used, _UNITS, is_over, strict=True) if over
        ]
        accuracy = f", at {nearest.sqnr:.1f} dB" if nearest.sqnr < math.inf else ""
        lines.append(f"The best build found within the floor ({floor}) takes {' and '.join(figures)}{accuracy}.")
    training = "" if settings.qat_steps else " win accuracy back with --qat-steps 3000,"
    lowering = "lower the floor with --min-sqnr or --max-top1-drop"
    return [*lines, f"Raise the limit,{training} or {lowering}; `armc explore` shows the choices."]


def _cheapest(workshop: Workshop, usual: Candidate) -> Build:
    """The usual build has spent --min-sqnr on its weights. Others are made only if cuts promise more."""
    job, settings = workshop.job, workshop.job.settings
    floor, worth = floor_for(job, usual), WORTH[settings.optimize]
    search = Search(workshop, floor.safe_sqnr)
    if floor.shortfall(usual) or not usual.is_measured:
        return _checked(usual)
    if settings.min_sqnr is not None:
        quantization = usual.build.manifest.quantization
        if quantization is None or quantization.coarseness is None:  # the floor leaves nothing to spend
            return _checked(usual)
        planner = search.planner_from(usual)
        last = search.ladder(worth, noise_of(floor.safe_sqnr) / 2, planner)[-1]
        if np.prod(planner.shares(last) ** worth) > _WORTHWHILE**2:
            return _checked(usual)
    best = search.cheapest(floor, worth, is_trained=settings.qat_steps > 0)
    if best and best.recipe and best.fits and cost(best, worth) < _WORTHWHILE * cost(usual, worth):
        return recorded(workshop.dumped(best.recipe), workshop.exact, floor)
    return _checked(usual)


def _rebuilt(job: Job, recipe: Recipe) -> Build:
    if reason := obstacle(job):
        raise InputError(f"the profile makes the model smaller, and {reason}")
    settings = job.settings
    if settings.qat_steps and not (recipe.float_steps or recipe.quantized_steps):
        recipe = recipe.model_copy(update={"float_steps" if recipe.cuts else "quantized_steps": settings.qat_steps})
    limits = {
        name: getattr(recipe, name) if getattr(settings, name) is None else getattr(settings, name)
        for name in ("max_sram", "max_flash", "max_cycles", "min_sqnr")
    }
    optimize = recipe.optimize if settings.optimize == "balanced" else settings.optimize
    settings = replace(settings, optimize=optimize, **limits)
    candidate = Workshop(replace(job, settings=settings)).dumped(recipe)
    least = NOISE_SQNR if settings.min_sqnr is None else settings.min_sqnr
    floor = Floor(least, recipe.min_matches if least > NOISE_SQNR or job.settings.min_sqnr is None else None)
    floor = replace(floor, top1_drop=settings.max_top1_drop)
    missed = budgets.missed(settings, candidate.build.manifest)
    if shortfall := floor.shortfall(candidate):
        missed.append(f"the build {shortfall}, and the floor is {floor}.")
    if missed:
        advice = "The profile repeats one build and does not search; remove its compression to search again."
        raise BudgetError("\n".join([*missed, advice]))
    return _with_record(candidate, Compression(recipe=recipe, floor=str(floor), exact=None, fitted=candidate.figures()))


def recorded(candidate: Candidate, exact: Candidate, floor: Floor) -> Build:
    """With what it gave up, and all that a rebuild needs."""
    settings = candidate.job.settings
    assert candidate.recipe is not None
    terms = {name: getattr(settings, name) for name in ("optimize", "max_sram", "max_flash", "max_cycles")}
    if candidate.sqnr < math.inf:
        terms["min_sqnr"] = max(round(candidate.sqnr - _REBUILD_SLACK, 1), floor.sqnr)
    if candidate.matches is not None:
        terms["min_matches"] = max(round(candidate.matches - _REBUILD_SLACK, 1), floor.matches or 0)
    recipe = candidate.recipe.model_copy(update=terms)
    record = Compression(recipe=recipe, floor=str(floor), exact=exact.figures(), fitted=candidate.figures())
    return _with_record(candidate, record)


def _with_record(candidate: Candidate, record: Compression) -> Build:
    return replace(candidate.build, manifest=candidate.build.manifest.model_copy(update={"compression": record}))
