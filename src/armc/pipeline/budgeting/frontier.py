"""Builds of one model from exact to small, none of which another beats in everything."""

import numpy as np

from armc.artifacts.build import Build
from armc.errors import InputError
from armc.measure.score import noise_of
from armc.pipeline.budgeting.candidates import Job
from armc.pipeline.budgeting.decision import check_request, recorded
from armc.pipeline.budgeting.floor import Floor, asked_sqnr
from armc.pipeline.budgeting.search import WORTH, Search
from armc.pipeline.budgeting.workshop import Workshop, obstacle

_LOWEST_SQNR = 10.0


def frontier(job: Job, points: int) -> list[Build]:
    """The exact build comes first. The others are spread evenly over the logarithm of the predicted cost."""
    check_request(job)
    if reason := obstacle(job):
        raise InputError(f"armc cannot make the model smaller: {reason}")
    workshop, worth, asked = Workshop(job), WORTH[job.settings.optimize], asked_sqnr(job)
    exact, floor = workshop.exact, Floor(_LOWEST_SQNR if asked is None else asked, is_default=asked is None)
    if not exact.is_measured:
        raise InputError("an output is the same on all samples, so no loss can be measured; give others")
    search = Search(workshop, floor.sqnr)
    plans = search.ladder(worth, noise_of(floor.safe_sqnr))
    costs = np.array([np.log(search.planner.shares(plan)) @ worth for plan in plans])
    places = {int(np.abs(costs - aim).argmin()) for aim in np.linspace(0, costs[-1], points)} - {0}
    made = [search.make(search.recipe(plans[place], is_trained=True)) for place in sorted(places)]
    found = [exact]
    for each in sorted(filter(None, made), key=lambda each: each.accuracy, reverse=True):
        is_beaten = any(other.accuracy >= each.accuracy and (other.used <= each.used).all() for other in found)
        if not is_beaten and not floor.shortfall(each):
            found.append(each)
    return [recorded(each, exact, Floor(min(floor.sqnr, exact.sqnr - 2))) for each in found]
