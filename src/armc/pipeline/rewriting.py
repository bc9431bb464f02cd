"""The float stages of one NPU part, and the check that they keep its function."""

import bisect
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch.fx import Graph

from armc.errors import ArmcError, InputError, Origin, UnsupportedError
from armc.graph.driver import run_passes
from armc.graph.given import Given
from armc.graph.network import Network
from armc.graph.symbol import copy_graph
from armc.pipeline import describe
from armc.pipeline.checks import ADVICE
from armc.pipeline.settings import Settings
from armc.quantize.points import loosen_points, mark_points
from armc.quantize.trainable import restore_origins
from armc.registry import Pass, Tally


@dataclass(frozen=True)
class Rewritten:
    network: Network  # of primitives, as far as the passes reach
    imported: Graph  # before any pass
    settings: Settings
    tally: Tally
    stages: Sequence[Sequence[Pass]]


def rewrite(network: Network, settings: Settings, stages: Sequence[Sequence[Pass]] = ()) -> Rewritten:
    """By the profile's stages `aten` and `fuse`, unless others are given."""
    # A stage also runs the passes of the one before, so that its own can emit anything.
    first = settings.profile.passes("aten")
    stages = stages or (first, [*first, *settings.profile.passes("fuse")])
    settings.progress("Rewriting the graph")
    imported = copy_graph(network.graph)
    if network.given:
        _keep_quantization(imported, network.given, settings)
    describe.dump(settings, "0-imported", imported)
    graph, tally = copy_graph(imported), Tally()
    _run_rules(graph, stages, settings, tally)
    return Rewritten(replace(network, graph=graph), imported, settings, tally, stages)


def _keep_quantization(graph: Graph, given: Given, settings: Settings) -> None:
    if not settings.target.integer:
        raise InputError(f"the model is quantized and {settings.target.name} is for float; use tosa-int or an NPU")
    if given.is_from_prepare_qat:
        restore_origins(graph)
    if refusals := mark_points(graph):
        raise UnsupportedError(settings.target.name, refusals)


def _run_rules(graph: Graph, stages: Sequence[Sequence[Pass]], settings: Settings, tally: Tally) -> None:
    for name, passes in zip(("1-aten", "2-fuse"), stages, strict=False):
        run_passes(graph, passes, tally)
        if passes is stages[0]:
            loosen_points(graph)
        describe.dump(settings, name, graph)


def check_rules(rewritten: Rewritten, fault_in: Callable[[Graph], str | None]) -> None:
    """On a fault, the passes run again and stop early, until the one rewrite that brings it in is found."""
    if (fault := fault_in(rewritten.network.graph)) is None:
        return
    settings = replace(rewritten.settings, dump=None)

    def stopped_after(count: int) -> tuple[Graph, Sequence[str]]:
        graph, tally = copy_graph(rewritten.imported), _Countdown(count)
        with contextlib.suppress(_Enough):
            _run_rules(graph, rewritten.stages, settings, tally)
        return graph, tally.steps

    counts = range(1, sum(map(len, rewritten.tally.layers.values())) + 1)
    if not counts or fault_in(rewritten.imported):
        raise changed("importing the model", fault)
    first = bisect.bisect_left(counts, True, key=lambda count: fault_in(stopped_after(count)[0]) is not None)
    raise changed(stopped_after(first + 1)[1][-1], fault)


def changed(culprit: str, fault: str) -> ArmcError:
    return ArmcError(f"{culprit} changed {fault}. {ADVICE}")


class _Enough(Exception):
    pass


class _Countdown(Tally):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.steps: list[str] = []

    def record(self, applied: Pass, origin: Origin) -> None:
        self.steps.append(f"the pass {applied.name}, on {origin.layer},")
        if len(self.steps) == self.count:
            raise _Enough
