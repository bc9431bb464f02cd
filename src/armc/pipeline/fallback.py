"""Compiles a model that the target refuses in part: each NPU part as a model of its own, the rest as kernel calls."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch.fx import Interpreter, Node

from armc.artifacts.build import Build
from armc.artifacts.containers.pte.wiring import CpuPart
from armc.artifacts.manifest import OutputError
from armc.backends.ethos_u.vela import Vela
from armc.errors import ArmcError, BudgetError, CannotLowerError, Refusal, UnsupportedError
from armc.frontend.data import LazySamples, Sample, spool
from armc.frontend.models import Model
from armc.graph.network import import_program
from armc.graph.symbol import as_module, dtype_of, is_float, origin_of, outputs_of, shape_of
from armc.pipeline import budgets, checks
from armc.pipeline.assembly import Piece, assemble, whole_manifest
from armc.pipeline.kernels import kernel_program, without_kernels
from armc.pipeline.partition import Part, ignore_strides, partition
from armc.pipeline.runner import Runner
from armc.pipeline.scores import Scorer
from armc.pipeline.settings import Settings
from armc.pipeline.stages import NOISE_SQNR
from armc.quantize.calibration import calibration_for
from armc.quantize.synthesis import Source, made_up_samples

_RETRIES = 3
_JUDGED_CALLS = 32


def compile_in_parts(model: Model, samples: Sequence[Sample] | None, settings: Settings) -> Build:
    with Vela(settings.target) as vela:
        return _Fallback(model, samples, settings, vela).compile()


class _Fallback:
    def __init__(self, model: Model, samples: Sequence[Sample] | None, settings: Settings, vela: Vela) -> None:
        self.model, self.settings, self.vela = model, settings, vela
        self.network = import_program(model.program, model.input_names)
        ignore_strides(self.network.graph)
        self.notes = [*settings.notes, *model.notes]
        self.data: Source = "calibration"
        if samples is None:
            made_up = made_up_samples(self.network.graph, model.example, model.input_names, model.example_is_real)
            samples, self.data, assumed = made_up
            self.notes += [*assumed, "Accuracy on real data was not measured; add --calib DATA."]
        self.calibration = calibration_for(self.network, samples)
        self.refused: set[Node] = set()
        self.module = as_module(self.network.graph)

    @torch.no_grad()
    def values(self, index: int) -> dict[Node, torch.Tensor]:
        """Every node's float result for one sample."""
        interpreter = Interpreter(self.module, garbage_collect_values=False)
        interpreter.run(*self.calibration.inputs(index))
        return dict(zip(self.network.graph.nodes, map(interpreter.env.get, self.module.graph.nodes), strict=True))

    def expected(self, index: int) -> list[torch.Tensor]:
        return self.network.eager([x.contiguous() for x in self.calibration.inputs(index)])

    def compile(self) -> Build:
        """Moves what the target refuses to the CPU until nothing is, which can take several rounds."""
        nodes, values = {f"{node.name}:0": node for node in self.network.graph.nodes}, self.values(0)
        expected = self.expected(0)
        checks.check_rewrites(expected, [values[y] for y in outputs_of(self.network.graph)], "importing")
        while True:
            self.settings.progress("Partitioning")
            parts = partition(self.network, self.model.input_names, self.refused)
            try:
                pieces = [
                    self.piece(part, index, values) for index, part in enumerate(part for part in parts if part.on_npu)
                ]
                for piece in pieces:
                    piece.check_support()
                return self.meet_accuracy(parts, pieces, self.cpu_parts(parts, values))
            except UnsupportedError as error:
                found = {nodes[r.origin.source] for r in error.refusals if r.origin.source in nodes}
                if found <= self.refused:
                    raise
                self.refused |= found

    def piece(self, part: Part, index: int, values: dict[Node, torch.Tensor]) -> Piece:
        names = [name for name in part.inputs if name not in part.state]
        example = tuple(values[part.inputs[name]] for name in names)
        model = Model(part.program(), example, True, names, [], [], None)
        profile, dump = self.settings.profile, self.settings.dump
        patterns = {
            pattern: bits
            for pattern, bits in profile.quantization.precision.items()
            if _matches(pattern, part.nodes) or not _matches(pattern, self.network.graph.nodes)
        }
        profile = replace(profile, quantization=profile.quantization.model_copy(update={"precision": patterns}))
        settings = replace(self.settings, io="native", profile=profile, dump=dump and dump / str(index))
        return Piece(model, settings, self.vela, self.network, self.data)

    def cpu_parts(self, parts: Sequence[Part], values: dict[Node, torch.Tensor]) -> list[CpuPart]:
        self.settings.progress("Finding CPU kernels")
        found, refusals = [], []
        for position, part in enumerate(parts):
            try:
                if not part.on_npu:
                    program, before = kernel_program(part, values), sum(p.on_npu for p in parts[:position])
                    found.append(CpuPart(program, list(part.inputs), list(part.outputs), before))
            except CannotLowerError as error:
                blamed = [*without_kernels(part, values)] or [(node, str(error)) for node in part.nodes]
                refusals += [Refusal(origin_of(node), f"the NPU cannot run it, and {why}") for node, why in blamed]
                if not blamed:
                    raise ArmcError(f"cannot copy {', '.join(part.inputs)} on the CPU") from error
        if refusals:
            raise UnsupportedError(self.settings.target.name, refusals)
        return found

    def meet_accuracy(self, parts: Sequence[Part], pieces: Sequence[Piece], cpu_parts: Sequence[CpuPart]) -> Build:
        """The pieces' errors add up, so each is asked for more until the whole reaches what is needed."""
        on_npu, count = [part for part in parts if part.on_npu], len(self.calibration.samples)
        columns = [[x for name, x in part.inputs.items() if name not in part.state] for part in on_npu]
        nodes = list(dict.fromkeys(x for column in columns for x in column))
        rows = ([values[x] for x in nodes] for values in map(self.values, range(count)))
        stored = spool(rows, [(shape_of(x), dtype_of(x)) for x in nodes])

        def samples(column: list[Node]) -> Sequence[Sample]:
            places = list(map(nodes.index, column))
            return LazySamples(count, lambda index: tuple(map(stored[index].__getitem__, places)) if places else ())

        asked = self.settings.min_sqnr
        asked = self.settings.profile.quantization.min_sqnr if asked is None else asked
        needed, best = NOISE_SQNR if asked is None else asked, -math.inf
        for _ in range(_RETRIES):
            try:
                for piece, column in zip(pieces, columns, strict=True):
                    piece.settings = replace(piece.settings, min_sqnr=asked)
                    piece.compile(samples(column))
            except BudgetError:
                if best == -math.inf:
                    raise
                break
            manifest = whole_manifest(
                self.settings, self.network, self.model.input_names, parts, pieces, self.calibration.pairs
            )
            places = (Refusal(origin_of(node), "runs on the CPU.") for node in sorted(self.refused))
            notes = [*self.notes, *(note for piece in pieces for note in piece.manifest.notes), *map(str, places)]
            manifest.notes = list(dict.fromkeys(notes))
            build = assemble(self.settings, self.vela, manifest, pieces, cpu_parts)
            reached = self.judge(build)
            if reached >= needed:
                budgets.check(self.settings, build.manifest)
                return build
            best, asked = max(best, reached), (asked or 20) + min(needed - reached, 6) + 1
        raise BudgetError(budgets.missed_accuracy(needed, best, None))

    def judge(self, build: Build) -> float:
        """Runs the .pte's own instructions. Gives the worst float output's SQNR; an index has no meaningful one."""
        calibration, graph = self.calibration, self.network.graph
        calls = range(min(len(calibration.samples), _JUDGED_CALLS)) if self.network.state else calibration.judged(graph)
        judged = [index for index in calls if index in calibration.held_out]
        runner, count = Runner(build), len(self.model.input_names)
        actual = {index: runner(*(x.numpy() for x in calibration.inputs(index)[:count])) for index in calls}
        scorers = list(map(Scorer, (spec.name for spec in build.manifest.outputs), outputs_of(graph), strict=False))
        for index in judged or calls:
            for scorer, floats, ours in zip(scorers, self.expected(index), actual[index], strict=False):
                scorer.add(floats, ours)
        errors = [OutputError(name=each.name, sqnr=round(each.score().worst_sqnr, 1)) for each in scorers]
        build.manifest.errors = errors
        if build.manifest.quantization:
            build.manifest.quantization.held_out = len(judged)
        return min((e.sqnr for e, y in zip(errors, outputs_of(graph), strict=False) if is_float(y)), default=math.inf)


def _matches(pattern: str, nodes: Iterable[Node]) -> bool:
    return any(fnmatchcase(origin_of(node).layer, each) for node in nodes for each in (pattern, f"{pattern}.*"))
