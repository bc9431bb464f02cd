"""The stages of a compile, in order."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph

from armc.artifacts.build import Build, package
from armc.artifacts.manifest import Manifest
from armc.backends.ethos_u.forms import alternatives
from armc.backends.ethos_u.passes import limits
from armc.backends.ethos_u.search import Goal, search
from armc.backends.ethos_u.vela import Vela
from armc.errors import BudgetError, InputError, UnsupportedError
from armc.frontend.models import Model
from armc.graph.driver import run_passes
from armc.graph.evaluation import evaluate
from armc.graph.network import Network, import_program
from armc.graph.symbol import copy_graph
from armc.lowering.context import RULES
from armc.lowering.graph import Lowered, lower
from armc.pipeline import budgets, checks, describe
from armc.pipeline.routes import QAT_FORMAT_KEY, Route, check_between_points
from armc.pipeline.settings import Settings
from armc.quantize.calibration import Sample
from armc.quantize.distillation import distill
from armc.quantize.plan import Wishes
from armc.quantize.points import loosen_points, mark_points, point, with_given, without_points
from armc.quantize.post_training import Quantized, assume_encodings
from armc.quantize.prequantized import is_quantized
from armc.quantize.pt2e import from_qdq, to_qdq
from armc.quantize.trainable import restore_origins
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
        if is_quantized(model.program):
            self._keep_quantization()
        self.imported = copy_graph(self.network.graph)
        self.dump("0-imported", self.network.graph)
        run_passes(self.network.graph, self.profile.passes("aten"), self.tally)
        loosen_points(self.network.graph)
        self.dump("1-aten", self.network.graph)
        # A stage also runs the passes of the one before, so that its own can emit anything.
        run_passes(self.network.graph, [*self.profile.passes("aten"), *self.profile.passes("fuse")], self.tally)
        self.dump("2-fuse", self.network.graph)

    def _keep_quantization(self) -> None:
        if not self.target.integer:
            raise InputError(f"the model is quantized and {self.target.name} is for float; use tosa-int or an NPU")
        if QAT_FORMAT_KEY in self.model.program.state_dict:
            restore_origins(self.network.graph)
        if refusals := mark_points(self.network.graph):
            raise UnsupportedError(self.target.name, refusals)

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
        graph = self.network.graph
        if self.target.integer:
            graph = with_given(assume_encodings(without_points(graph), self.is_wide))
        forms = self.forms(self.lower(graph), self.tally)
        if self.vela:
            search([forms[-1].graph], self.vela, Goal(), rounds=0)

    def compile(self, samples: Sequence[Sample] | None) -> Build:
        if {node.target for node in self.network.graph.nodes if node.op == "call_function"} - {*RULES, point}:
            self.check_support()
        route = self.route(samples)
        sample = route.calibration.inputs(0)
        if route.own:
            check_between_points(self.imported, self.network.graph, sample)
        else:
            rewritten = [y[0] for y in evaluate(self.network.graph, [x[None] for x in sample])]
            checks.check_rewrites(self.network.eager(sample), rewritten, "the ATen passes")

        wishes, best = route.wishes, -math.inf
        needed = NOISE_SQNR if route.data == "calibration" else -math.inf
        needed = needed if wishes.min_sqnr is None else wishes.min_sqnr
        for _ in range(_RETRIES if route.source != "none" else 1):
            manifest, forms, quantized = self.attempt(route, wishes)
            reached = _worst(manifest)
            if reached >= needed or quantized is None:
                manifest.notes = [*self.settings.notes, *self.model.notes, *route.notes(), *manifest.notes]
                return self.finish(manifest, forms, quantized)
            best = max(best, reached)
            wishes = replace(wishes, min_sqnr=(wishes.min_sqnr or 20) + min(needed - reached, 6) + 1)
        raise BudgetError(budgets.missed_accuracy(needed, best, quantized))

    def route(self, samples: Sequence[Sample] | None) -> Route:
        return Route(self.model, self.network, self.imported, samples, self.settings)

    def attempt(self, route: Route, wishes: Wishes) -> tuple[Manifest, list[Form], Quantized | None]:
        """Quantize, and keep a fine-tuned graph only if it does better on the held-out samples."""
        tally = self.tally.copy()
        if not self.target.integer:
            return *self.checked(route, None, tally), None
        self.settings.progress("Quantizing")
        quantized = route.quantize(wishes, tally, for_training=self.settings.qat_steps > 0)
        manifest, forms = self.checked(route, quantized, tally)
        manifest.quantization = route.summary(quantized, is_tuned=False)
        if steps := self.settings.qat_steps:
            graph = distill(quantized.graph, self.network.graph, route.calibration, steps, self.settings.progress)
            tuned = replace(quantized, graph=graph)
            theirs, their_forms = self.checked(route, tuned, tally)
            note = f"Fine-tuning took the held-out samples from {_worst(manifest):.1f} to {_worst(theirs):.1f} dB"
            if _worst(theirs) > _worst(manifest):
                theirs.quantization, theirs.notes = route.summary(tuned, is_tuned=True), [f"{note}."]
                return theirs, their_forms, tuned
            manifest.notes = [f"{note}, so it was discarded."]
        return manifest, forms, quantized

    def checked(self, route: Route, quantized: Quantized | None, tally: Tally) -> tuple[Manifest, list[Form]]:
        """The finished TOSA graphs, each checked against the stage before."""
        graph, calibration, sample = self.network.graph, route.calibration, route.calibration.inputs(0)
        if quantized:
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
        names = self.model.input_names
        return describe.manifest(self.settings, self.network, names, lowered, forms[0].used, errors), forms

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


def _worst(manifest: Manifest) -> float:
    return min((error.sqnr for error in manifest.errors), default=math.inf)


@contextlib.contextmanager
def open_compilation(model: Model, settings: Settings) -> Iterator[Compilation]:
    with Vela(settings.target) if settings.target.family else contextlib.nullcontext() as vela:
        yield Compilation(model, settings, vela)


def compile_model(model: Model, samples: Sequence[Sample] | None, settings: Settings) -> Build:
    with open_compilation(model, settings) as compilation:
        return compilation.compile(samples)


def check_model(model: Model, settings: Settings) -> None:
    with open_compilation(model, settings) as compilation:
        compilation.check_support()
