"""One NPU part, from its rewritten float graph to finished TOSA graphs. An ordinary model is one such piece."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.artifacts.containers import container_named
from armc.backends.backend import Backend, Variant, Work
from armc.graph.network import Network, Port
from armc.graph.symbol import inputs_of, outputs_of
from armc.lowering.context import RULES
from armc.lowering.graph import Lowered, lower
from armc.lowering.view import View
from armc.measure.equivalence import Equivalence
from armc.pipeline import checks, describe
from armc.pipeline.conditioning import condition
from armc.pipeline.pictures import pixel_passes
from armc.pipeline.rewriting import Rewritten, check_rules
from armc.pipeline.routes import Route, hardware_of
from armc.pipeline.settings import Settings
from armc.quantize.points import point, with_given, without_points
from armc.quantize.post_training import Quantized, assume_encodings
from armc.quantize.prequantized import OwnScales
from armc.quantize.pt2e import to_qdq
from armc.registry import Tally
from armc.tosa.driver import Rewriter
from armc.tosa.executor import Executor

_CHECKED_SAMPLES = 3


@dataclass(frozen=True)
class Piece:
    """Ready to be quantized, in as many ways as it takes."""

    network: Network
    route: Route
    settings: Settings
    tally: Tally


@dataclass(frozen=True)
class LoweredPiece:
    piece: Piece
    quantized: Quantized | None  # None for a float target
    lowered: Lowered
    variants: list[Variant]

    @cached_property
    def _executor(self) -> Executor:
        return Executor(self.variants[0].graph)

    @cached_property
    def network(self) -> Network:
        """With the ports as the manifest states them."""
        network = self.piece.network
        inputs = map(_on_whole_steps, network.inputs, inputs_of(network.graph), self.lowered.inputs, strict=False)
        outputs = map(_on_whole_steps, network.outputs, outputs_of(network.graph), self.lowered.outputs, strict=False)
        return replace(network, inputs=list(inputs), outputs=list(outputs))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The integer graph's answer, from and to the model's own tensors. State is last in both."""
        network = self.network
        given = [port.inward(x) for port, x in zip(network.inputs, inputs, strict=False)]
        stored = checks.stored_inputs(self.variants[0], self.lowered, [*given, *inputs[len(given) :]])
        pairs = zip(self._executor(*stored), self.lowered.outputs, strict=True)
        results = [checks.logical(view.encoding.decode(q), view) for q, view in pairs]
        returned = [port.outward(y) for port, y in zip(network.outputs, results, strict=False)]
        return [*returned, *results[len(returned) :]]

    def work(self) -> Work:
        samples = _spread_samples(self.piece.route, 2)
        return Work(self.variants, [checks.stored_inputs(self.variants[0], self.lowered, each) for each in samples])


def _on_whole_steps(port: Port, node: Node, view: View) -> Port:
    """A zero point is whole. An offset is a hundred steps or more, so the gain has to move very little for that."""
    if port.gain is None or port.offset is None or "fixed_encoding" in node.meta:
        return port
    steps = (port.offset / port.gain / view.encoding.step).round()
    gain = torch.where(steps == 0, port.gain, port.offset / steps / view.encoding.step)
    return Port(port.name, gain, port.offset.where(steps != 0, 0))


def has_only_primitives(rewritten: Rewritten) -> bool:
    return {node.target for node in rewritten.network.graph.nodes if node.op == "call_function"} <= {*RULES, point}


def check_support(rewritten: Rewritten, backend: Backend) -> None:
    """Raises with everything that the target cannot run. Any scales will do for that."""
    graph, settings = rewritten.network.graph, rewritten.settings
    if settings.target.integer:
        graph = with_given(assume_encodings(without_points(graph), _is_wide(settings)))
    backend.check(_variants(_lower(graph, (), settings), settings, rewritten.tally, backend))


def prepare(rewritten: Rewritten, route: Route) -> Piece:
    """Checks the rules, and runs the transforms, whose graph the route then quantizes."""
    network, settings = rewritten.network, rewritten.settings
    samples = _spread_samples(route, _CHECKED_SAMPLES)
    tally = rewritten.tally.copy()
    hardware, pixels = hardware_of(settings.target), pixel_passes(settings)
    if route.own:
        check_rules(rewritten, partial(checks.fault_between_points, rewritten.imported, samples[0]))
        if pixels and (given := network.given):  # its roundings would flip in a float check
            network, route.calibration = condition(
                network, route.calibration, None, pixels, settings.profile, hardware, tally
            )
            route.graph, route.own = network.graph, OwnScales(network, given)
        return Piece(network, route, settings, tally)
    equivalence = Equivalence(network.reference, samples, rewritten.imported)
    check_rules(rewritten, equivalence.fault_in)
    if settings.target.integer:
        passes = route.passes("transform", "adapter") if _may_scale_features(settings) else route.passes("transform")
        network, route.calibration = condition(
            network, route.calibration, equivalence, [*pixels, *passes], settings.profile, hardware, tally
        )
        route.graph = network.graph
    return Piece(network, route, settings, tally)


def lower_piece(piece: Piece, quantized: Quantized | None, tally: Tally, backend: Backend) -> LoweredPiece:
    """Each step is checked against the one before."""
    graph, settings, sample = piece.network.graph, piece.settings, piece.route.calibration.inputs(0)
    if quantized:
        module = to_qdq(quantized.graph)
        graph = quantized.graph
        describe.dump(settings, "3-quantize", module.graph)
    settings.progress("Lowering to TOSA")
    lowered = _lower(graph, piece.network.pairs, settings)
    result = LoweredPiece(piece, quantized, lowered, _variants(lowered, settings, tally, backend))
    settings.progress("Checking the result")
    if not quantized:
        checks.check_close(piece.network.reference(sample), result(sample), "lowering")
        return result
    expected = checks.check_lowering(module, lowered, sample)
    for variant in (result.variants[0], *result.variants[1:][-1:]):  # a backend holds the one it chooses to the last
        checks.check_identical(expected, Executor(variant.graph)(*checks.stored_inputs(variant, lowered, sample)))
    return result


def _spread_samples(route: Route, count: int) -> list[list[Tensor]]:
    return [route.calibration.inputs(index) for index in route.calibration.spread(count)]


def _may_scale_features(settings: Settings) -> bool:
    return container_named(settings.container).feature_scales and not settings.trains_later


def _is_wide(settings: Settings) -> bool:
    return settings.profile.quantization.activations == 16


def _lower(graph: Graph, pairs: Sequence[tuple[int, int]], settings: Settings) -> Lowered:
    is_half = _is_wide(settings) and not settings.target.integer
    return lower(graph, pairs, torch.float16 if is_half else torch.float32)


def _variants(lowered: Lowered, settings: Settings, tally: Tally, backend: Backend) -> list[Variant]:
    """The TOSA and NPU stages."""
    graph, tally, profile = lowered.graph.copy(), tally.copy(), settings.profile
    Rewriter(graph).run(profile.passes("tosa"), tally)
    describe.dump(settings, "4-tosa", graph)
    return backend.variants(graph, lowered.refusals, [*profile.passes("npu"), *profile.passes("tosa")], tally)
