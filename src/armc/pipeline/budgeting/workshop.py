"""Makes the build that a recipe describes."""

import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch.fx import Graph

from armc.artifacts.compression import Recipe
from armc.errors import InputError
from armc.graph.network import in_pytorch
from armc.graph.symbol import as_module
from armc.measure.objective import results_of, run
from armc.pipeline.assembly import assemble
from armc.pipeline.budgeting.candidates import Candidate, Job
from armc.pipeline.budgeting.samples import FEWEST_HELD_OUT
from armc.pipeline.fit import attempt_with
from armc.pipeline.pieces import prepare
from armc.pipeline.profile import Profile
from armc.pipeline.rewriting import rewrite
from armc.quantize.policy import prune_weights
from armc.transforms.compression.anatomy import Anatomy
from armc.transforms.compression.cut import Cut
from armc.transforms.compression.recovery import recover
from armc.transforms.compression.surgery import cut_graph
from armc.transforms.compression.survey import Survey


def obstacle(job: Job) -> str | None:
    """Why armc gives up no accuracy for this model, if so."""
    if job.settings.target.family is None:
        return "it needs an Ethos-U target"
    if not job.is_real or len(job.division.calibration.held_out) < FEWEST_HELD_OUT:
        return f"it needs real samples to measure the loss on: give --calib at least {4 * FEWEST_HELD_OUT}"
    if len(job.division.parts) > 1 or not job.division.pieces:
        return "part of this model runs on the CPU"
    if job.division.pieces[0].route.own:
        return "this model is already quantized: give the float one"
    return None


def _dense(profile: Profile) -> Profile:
    """The cuts have made layers sparse where that pays, so the quantizer spends its allowance on other things."""
    entries = [entry for entry in profile.stages["quantize"] if entry.name != prune_weights.name]
    return replace(profile, stages=profile.stages | {"quantize": entries})


class Workshop:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.rewritten = rewrite(job.network, replace(job.settings, dump=None))
        self.anatomy = Anatomy(self.rewritten.network.graph)
        self.made: dict[Recipe, Candidate] = {}
        self._last: tuple[object, Graph, tuple[str, ...]] | None = None

    @cached_property
    @torch.no_grad()
    def survey(self) -> Survey:
        self.job.settings.progress("Measuring what each layer can spare")
        return Survey(self.anatomy, self.job.samples.training)

    @property
    def exact(self) -> Candidate:
        return self.make(Recipe())

    def make(self, recipe: Recipe) -> Candidate:
        """The result depends on the recipe alone, and not on what was made before."""
        if recipe not in self.made:
            self.made[recipe] = self._make(recipe, None)
        return self.made[recipe]

    def dumped(self, recipe: Recipe) -> Candidate:
        """The one that is chosen, whose graphs `--dump` asks for."""
        return self._make(recipe, self.job.settings.dump) if self.job.settings.dump else self.make(recipe)

    def _make(self, recipe: Recipe, dump: Path | None) -> Candidate:
        job, number = self.job, len(self.made) + 1
        settings = replace(
            job.settings,
            profile=job.settings.profile if recipe.quantization_sqnr is None else _dense(job.settings.profile),
            dump=dump,
            qat_steps=recipe.quantized_steps,
            progress=lambda step: job.settings.progress(f"Candidate {number}: {step}"),
        )
        graph, notes = self._float_graph(recipe.cuts, recipe.float_steps)
        network = self.rewritten.network
        if recipe.cuts:
            network = replace(network, graph=graph, reference=in_pytorch(as_module(graph)))
        route = copy.copy(job.division.pieces[0].route)
        route.graph, route.calibration, route.settings = graph, job.samples.searching, settings
        piece = prepare(replace(self.rewritten, network=network, imported=graph, settings=settings), route)
        # The division's own network stays, so that the candidate is judged against the model as the user gave it.
        division = replace(job.division, calibration=job.samples.searching, pieces=[piece])
        aims = {"min_sqnr": recipe.quantization_sqnr, "wide_tensors": None, "coarseness": None}
        attempt = attempt_with(division, aims, settings, job.backend)
        attempt = replace(attempt, notes=(*attempt.verdict.notes, *notes, *attempt.notes))
        return Candidate(job, attempt, assemble(division, attempt, job.history, settings, job.backend), recipe)

    def _float_graph(self, cuts: tuple[Cut, ...], steps: int) -> tuple[Graph, tuple[str, ...]]:
        """With notes. The last one is kept, since a search goes on to quantize it in other ways."""
        if not cuts:
            return self.anatomy.graph, ()
        for cut in cuts:
            if not self.anatomy.has(cut):
                raise InputError(
                    f"the profile cuts '{cut.layer}' ({cut}), which does not suit this model; remove its compression"
                )
        if self._last is None or self._last[0] != (cuts, steps):
            self.job.settings.progress("Refitting the layers")
            graph = cut_graph(self.survey, cuts)
            self._last = (cuts, steps), *(self._recovered(graph, steps) if steps else (graph, ()))
        return self._last[1:]

    def _recovered(self, cut: Graph, steps: int) -> tuple[Graph, tuple[str, ...]]:
        whole, job = self.anatomy.graph, self.job
        trained = recover(cut, whole, job.samples.training, self.survey.objective, steps, job.settings.progress)
        before, after = self._sqnr(cut), self._sqnr(trained)
        note = f"Distillation in float took the held-out samples from {before:.1f} to {after:.1f} dB"
        return (trained, (f"{note}.",)) if after > before else (cut, (f"{note}, so it was discarded.",))

    @torch.no_grad()
    def _sqnr(self, graph: Graph) -> float:
        whole, calibration = self.anatomy.graph, self.job.samples.searching
        judged, noise = calibration.judged(whole), torch.zeros(())
        for batch in calibration.batches(whole, judged):
            given = run(graph, batch)
            ours = dict(zip(results_of(whole), (given[y] for y in results_of(graph)), strict=True))
            noise = noise + self.survey.objective.noises(run(whole, batch), ours)
        return -10 * (noise.max() / len(judged)).log10().item()
