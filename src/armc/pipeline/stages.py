"""The stages of a compile, in order."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph

from armc.artifacts.build import Build, package
from armc.artifacts.manifest import Manifest, Quantization
from armc.backends.ethos_u import limits
from armc.backends.ethos_u.forms import alternatives
from armc.backends.ethos_u.search import Goal, search
from armc.backends.ethos_u.targets import Target
from armc.backends.ethos_u.vela import Vela
from armc.errors import BudgetError, UnsupportedError
from armc.frontend.models import Model
from armc.lowering.context import RULES
from armc.lowering.graph import Lowered, lower
from armc.passes.driver import run_passes
from armc.passes.evaluation import evaluate
from armc.passes.network import Network, import_program
from armc.pipeline import budgets, checks, describe
from armc.pipeline.settings import Settings
from armc.quantize.calibration import Calibration, Sample, calibration_for
from armc.quantize.hardware import Hardware
from armc.quantize.plan import Wishes
from armc.quantize.post_training import Quantized, assume_encodings, quantize
from armc.quantize.pt2e import from_qdq, to_qdq
from armc.quantize.synthesis import random_samples
from armc.registry import Tally
from armc.tosa import ir
from armc.tosa.driver import Rewriter
from armc.tosa.flatbuffer import serialize

NOISE_SQNR = 6.0  # below it an output is more error than answer
_RETRIES = 3


@dataclass
class Form:
    """A finished TOSA graph, and the passes that led to it."""

    graph: ir.Graph
    used: list[int]  # the places of its inputs among the network's
    tally: Tally


class Compilation:
    def __init__(self, model: Model, settings: Settings, vela: Vela | None) -> None:
        self.model, self.settings, self.vela = model, settings, vela
        self.target, self.profile, self.tally = settings.target, settings.profile, Tally()
        self.is_wide = self.profile.quantization.activations == 16
        settings.progress("Rewriting the graph")
        self.network: Network = import_program(model.program, model.input_names)
        self.dump("0-imported", self.network.graph)
        run_passes(self.network.graph, self.profile.passes("aten"), self.tally)
        self.dump("1-aten", self.network.graph)
        # A stage also runs the passes of the one before, so that its own can emit anything.
        run_passes(self.network.graph, [*self.profile.passes("aten"), *self.profile.passes("fuse")], self.tally)
        self.dump("2-fuse", self.network.graph)

    def dump(self, name: str, graph: Graph | ir.Graph) -> None:
        if self.settings.dump:
            describe.dump(self.settings.dump, name, graph)

    def lower(self, graph: Graph, pairs: Sequence[tuple[int, int]] = ()) -> Lowered:
        return lower(graph, pairs, torch.float16 if self.is_wide and not self.target.integer else torch.float32)

    def forms(self, lowered: Lowered, tally: Tally) -> list[Form]:
        """The TOSA and NPU stages. Raises with everything that the target cannot run."""
        if lowered.refusals and not self.vela:
            raise UnsupportedError(self.target.name, lowered.refusals)
        graph, tally = lowered.graph.copy(), tally.copy()
        Rewriter(graph).run(self.profile.passes("tosa"), tally)
        self.dump("4-tosa", graph)
        if not self.vela:
            return [_finished(graph, tally)]
        forms = alternatives(graph, self.vela, [*self.profile.passes("npu"), *self.profile.passes("tosa")], tally)
        if refusals := [*lowered.refusals, *limits.refusals(forms[0][0], self.target)]:
            raise UnsupportedError(self.target.name, refusals)
        return [_finished(*form) for form in forms]

    def check_support(self) -> None:
        graph = assume_encodings(self.network.graph, self.is_wide) if self.target.integer else self.network.graph
        forms = self.forms(self.lower(graph), self.tally)
        if self.vela:
            search([forms[-1].graph], self.vela, Goal(), rounds=0)

    def compile(self, samples: Sequence[Sample] | None) -> Build:
        if any(node.op == "call_function" and node.target not in RULES for node in self.network.graph.nodes):
            self.check_support()
        notes, data = [*self.settings.notes, *self.model.notes], "calibration"
        if samples is None:
            samples, assumed = random_samples(self.model.example, self.model.input_names, self.model.example_is_real)
            data = "random" if assumed else "none"
            notes += [*assumed, "Accuracy on real data was not measured; add --calib DATA."] * (
                self.target.integer and bool(assumed)
            )
        calibration = calibration_for(self.network, samples)
        sample = calibration.inputs(0)
        with torch.no_grad():
            rewritten = [y[0] for y in evaluate(self.network.graph, [x[None] for x in sample])]
        checks.check_rewrites(self.network.eager(sample), rewritten, "the ATen passes")

        wishes = Wishes(**self.profile.quantization.model_dump())
        wishes = replace(wishes, min_sqnr=wishes.min_sqnr if self.settings.min_sqnr is None else self.settings.min_sqnr)
        needed = wishes.min_sqnr if wishes.min_sqnr is not None else NOISE_SQNR if data == "calibration" else -math.inf
        best = -math.inf
        for _ in range(_RETRIES):
            manifest, forms, quantized = self.attempt(calibration, wishes, data)
            reached = min((error.sqnr for error in manifest.errors), default=math.inf)
            if reached >= needed or quantized is None:
                manifest.notes = notes
                return self.finish(manifest, forms, quantized)
            best = max(best, reached)
            wishes = replace(wishes, min_sqnr=(wishes.min_sqnr or 20) + min(needed - reached, 6) + 1)
        raise BudgetError(budgets.missed_accuracy(needed, best, quantized))

    def attempt(
        self, calibration: Calibration, wishes: Wishes, data: str
    ) -> tuple[Manifest, list[Form], Quantized | None]:
        """Everything up to the finished TOSA graphs, each checked against the stage before."""
        graph, tally, quantized, sample = self.network.graph, self.tally.copy(), None, calibration.inputs(0)
        if self.target.integer:
            self.settings.progress("Quantizing")
            quantized = quantize(
                graph, calibration, hardware_of(self.target), wishes, self.profile.passes("quantize"), tally
            )
            module = to_qdq(quantized.graph)
            graph = from_qdq(module)
            self.dump("3-quantize", module.graph)
        self.settings.progress("Lowering to TOSA")
        lowered = self.lower(graph, calibration.pairs)
        forms = self.forms(lowered, tally)
        self.settings.progress("Checking the result")
        if quantized:
            expected = checks.check_lowering(module, lowered, sample)
            for form in forms:
                checks.check_identical(expected, checks.run_stored(form.graph, form.used, lowered, [sample])[0])
        judged = [calibration.inputs(index) for index in calibration.judged(self.network.graph)]
        errors = checks.output_errors(self.network, forms[0].graph, forms[0].used, lowered, judged, exact=not quantized)
        manifest = describe.manifest(
            self.settings, self.network, self.model.input_names, lowered, forms[0].used, errors
        )
        if quantized:
            manifest.quantization = Quantization(
                route="ptq",
                data=data,  # type: ignore[arg-type]
                samples=len(calibration.fitted),
                held_out=len(judged) if calibration.held_out else 0,
                wide_tensors=quantized.wide_tensors,
                coarseness=quantized.coarseness,
                weight_bits=quantized.weight_bits,
            )
        return manifest, forms, quantized

    def finish(self, manifest: Manifest, forms: list[Form], quantized: Quantized | None) -> Build:
        if not self.vela:
            manifest.passes = describe.passes(forms[0].tally)
            return package(manifest, serialize(forms[0].graph).content, None)
        self.settings.progress("Compiling with Vela")
        chosen = search([form.graph for form in forms], self.vela, budgets.goal(self.settings, manifest))
        self.dump("5-npu", forms[chosen.form].graph)
        manifest.passes = describe.passes(forms[chosen.form].tally)
        manifest.layers = describe.layers(chosen, self.target, quantized.noise_shares if quantized else {})
        build = package(manifest, chosen.tosa.content, chosen.compiled)
        budgets.check(self.settings, build.manifest)
        return build


def _finished(graph: ir.Graph, tally: Tally) -> Form:
    """Vela drops an unused input, which would shift the runtime's arguments, and each output needs its own writer."""
    read = graph.readers()
    used = [place for place, x in enumerate(graph.inputs) if read[x]]
    outputs: list[ir.Value] = []
    for y in graph.outputs:
        is_taken = not y.inputs or y in outputs
        outputs.append(ir.Value("IDENTITY", (y,), y.shape, y.encoding, {}, y.origin) if is_taken else y)
    return Form(ir.Graph([graph.inputs[place] for place in used], outputs), used, tally)


def hardware_of(target: Target) -> Hardware:
    if target.family is None:
        return Hardware()
    is_u85 = target.family == "u85"
    return Hardware(target.macs, (64 if is_u85 else 96) / target.macs, target.weight_bytes_per_cycle, is_u85)


@contextlib.contextmanager
def _compilation(model: Model, settings: Settings) -> Iterator[Compilation]:
    with Vela(settings.target) if settings.target.family else contextlib.nullcontext() as vela:
        yield Compilation(model, settings, vela)


def compile_model(model: Model, samples: Sequence[Sample] | None, settings: Settings) -> Build:
    with _compilation(model, settings) as compilation:
        return compilation.compile(samples)


def check_model(model: Model, settings: Settings) -> None:
    with _compilation(model, settings) as compilation:
        compilation.check_support()
