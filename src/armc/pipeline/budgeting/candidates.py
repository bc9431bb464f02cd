"""One compile up to the point of quantizing, and the builds that can be made from there."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from armc.artifacts.build import Build
from armc.artifacts.compression import Figures, Recipe
from armc.artifacts.manifest import Manifest
from armc.backends.backend import Backend
from armc.errors import InputError
from armc.graph.network import Network
from armc.graph.symbol import outputs_of
from armc.measure.judging import answers
from armc.pipeline import budgets
from armc.pipeline.assembly import History, assemble
from armc.pipeline.budgeting.samples import Split, split
from armc.pipeline.division import Division
from armc.pipeline.fit import Attempt, fit
from armc.pipeline.settings import Settings
from armc.pipeline.verification import is_classifier, labels_for


@dataclass(frozen=True)
class Job:
    network: Network  # before any pass
    division: Division
    history: History
    is_real: bool  # whether the samples are the user's
    settings: Settings
    backend: Backend

    @cached_property
    def samples(self) -> Split:
        return split(self.division.calibration, self.division.network.graph)

    @cached_property
    def classifier(self) -> int | None:
        """The place of the first output that has a score for each class."""
        results = outputs_of(self.division.network.graph)[: len(self.network.outputs)]
        return next((place for place, y in enumerate(results) if is_classifier(y)), None)

    @cached_property
    def labels(self) -> np.ndarray | None:
        """A row for each sample."""
        if self.settings.labels is None:
            return None
        if self.history.stream:
            raise InputError("--labels are for whole samples, which --stream cuts into calls; use --min-sqnr")
        results = outputs_of(self.division.network.graph)
        classifiers = [] if self.classifier is None else [results[self.classifier]]
        return labels_for(self.settings.labels, len(self.division.calibration.samples), classifiers)

    def usual(self) -> Candidate:
        """What the quantizer makes of the whole model. It may miss the budgets."""
        attempt = fit(self.division, self.is_real, self.settings, self.backend)
        build = assemble(self.division, attempt, self.history, self.settings, self.backend)
        return Candidate(self, attempt, build, None)


@dataclass(frozen=True)
class Classes:
    """Percentages of the held-out answers."""

    count: int
    agreement: float
    top1: float | None
    float_top1: float | None
    changed: int  # answers that count for or against the drop

    @property
    def drop(self) -> float:
        """Without labels, every answer that differs from float's is lost."""
        return 100 - self.agreement if self.top1 is None or self.float_top1 is None else self.float_top1 - self.top1

    @property
    def uncertainty(self) -> float:
        """The standard error of the drop."""
        return 100 * self.changed**0.5 / self.count


@dataclass(frozen=True, eq=False)
class Candidate:
    job: Job = field(repr=False)
    attempt: Attempt
    build: Build
    recipe: Recipe | None  # None for the usual build

    @property
    def used(self) -> np.ndarray:
        """SRAM, flash and cycles."""
        return np.array(budgets.used(self.job.settings, self.build.manifest), float)

    @property
    def fits(self) -> bool:
        return self.build.manifest.estimate is None or bool((self.used <= budgets.limits(self.job.settings)).all())

    @property
    def sqnr(self) -> float:
        """Infinite if no output has one."""
        return self.attempt.reached

    @property
    def matches(self) -> float | None:
        found = (output.worst_matches for output in self.attempt.verdict.outputs)
        return min((matches for matches in found if matches is not None), default=None)

    @property
    def is_measured(self) -> bool:
        """Whether each output varies on the samples. Any damage to one that does not would go unseen."""
        outputs = self.attempt.verdict.outputs
        return all(output.worst_sqnr is not None or output.worst_matches is not None for output in outputs)

    @property
    def accuracy(self) -> tuple[float, float]:
        """For ranking."""
        return self.sqnr, self.matches or 0

    @cached_property
    def classes(self) -> Classes | None:
        job, counts = self.job, Counter[str]()
        if job.classifier is None or not job.samples.searching.held_out:
            return None
        division, held_out = job.division, job.samples.searching.held_out
        step = division.joined(self.attempt.pieces)
        job.settings.progress("Classifying the held-out samples")
        for index, expected, actual in answers(division.network, division.calibration, step, held_out):
            floats, ours = (y[job.classifier].squeeze().argmax(-1).flatten().numpy() for y in (expected, actual))
            truth = floats if job.labels is None else job.labels[index]
            hits = {"all": floats == floats, "same": ours == floats, "ours": ours == truth, "float": floats == truth}
            hits["changed"] = hits["ours"] != hits["float"]
            counts.update({name: int(each.sum()) for name, each in hits.items()})
        same, top1, float_top1 = (round(100 * counts[name] / counts["all"], 2) for name in ("same", "ours", "float"))
        if job.labels is None:
            return Classes(counts["all"], same, None, None, counts["changed"])
        return Classes(counts["all"], same, top1, float_top1, counts["changed"])

    def figures(self) -> Figures:
        """Top-1 is only given where the user has said that the outputs are classes."""
        settings = self.job.settings
        figures = figures_of(self.build.manifest, settings)
        if (settings.labels is not None or settings.max_top1_drop is not None) and (classes := self.classes):
            figures.classified = classes.count
            figures.agreement = classes.agreement
            figures.top1, figures.float_top1 = classes.top1, classes.float_top1
        return figures


def figures_of(manifest: Manifest, settings: Settings) -> Figures:
    sram, flash, cycles = budgets.used(settings, manifest)
    quantization = manifest.quantization
    return Figures(
        sram=sram,
        flash=flash,
        cycles=cycles,
        sqnr=min((error.sqnr for error in manifest.errors if error.sqnr is not None), default=None),
        matches=min((error.matches for error in manifest.errors if error.matches is not None), default=None),
        weight_bits=quantization.weight_bits if quantization else None,
        wide_tensors=len(quantization.wide_tensors) if quantization else 0,
    )
