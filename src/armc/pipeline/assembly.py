"""Puts the lowered pieces and the CPU parts together as one build."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from armc import __version__
from armc.artifacts.build import Build, package, package_parts
from armc.artifacts.manifest import Manifest, Partition, Quantization, StateSpec, Stream, TensorSpec
from armc.backends.backend import Backend
from armc.backends.ethos_u.search import Goal
from armc.graph.network import Port
from armc.graph.symbol import inputs_of, origin_of, outputs_of
from armc.pipeline import budgets, checks, cliffs, describe
from armc.pipeline.division import Division
from armc.pipeline.fit import Attempt
from armc.pipeline.partition import undivided
from armc.pipeline.pieces import LoweredPiece
from armc.pipeline.settings import Settings
from armc.registry import Tally


class History(NamedTuple):
    """What happened to the whole network before it was divided."""

    notes: Sequence[str]
    tally: Tally
    stream: Stream | None


def assemble(division: Division, attempt: Attempt, history: History, settings: Settings, backend: Backend) -> Build:
    manifest = _manifest(division, attempt, settings)
    manifest.stream = history.stream
    settings.progress("Compiling with Vela" if settings.target.family else "Writing TOSA")
    goal = budgets.goal(settings, manifest, division.cpu_parts) if settings.target.family else Goal()
    chosen = backend.compile([piece.work() for piece in attempt.pieces], goal)
    tally = history.tally.copy()
    for piece, compilation in zip(attempt.pieces, chosen, strict=True):
        if compilation.program:
            describe.dump(piece.piece.settings, "5-npu", compilation.variant.graph)
        tally.add(compilation.variant.tally)
        shares = piece.quantized.noise_shares if piece.quantized else {}
        shares = {layer: share / len(chosen) for layer, share in shares.items()}
        layers = describe.layers(compilation, settings.target, shares)
        manifest.layers += cliffs.with_bounds(layers, piece.piece.network.graph, settings.target)
    manifest.passes = describe.passes(tally)
    routes = [note for piece in division.pieces for note in piece.route.notes()]  # some are known only by now
    manifest.notes = list(
        dict.fromkeys([*history.notes, *routes, *attempt.notes, *(note for each in chosen for note in each.notes)])
    )
    manifest.notes += cliffs.notes(chosen, [piece.piece.network.graph for piece in attempt.pieces], settings.target)
    graphs = [each.tosa.content for each in chosen]
    if not settings.target.family:
        return package(manifest, graphs[0], None)
    return package_parts(manifest, graphs, [each.program for each in chosen if each.program], division.cpu_parts)


def _manifest(division: Division, attempt: Attempt, settings: Settings) -> Manifest:
    target, tensors = settings.target, [_Tensors(piece) for piece in attempt.pieces]
    inputs, outputs = _boundary(division, [] if settings.io == "float" else tensors)
    held = {spec.name: spec for each in tensors for spec in each.state}
    sources = undivided(division.network).inputs
    state = [
        held.get(name) or describe.state_spec(describe.own_spec(name, sources[name]), initial)
        for name, initial in division.network.state.items()
    ]
    on_cpu = [[x for x in part.nodes if x.target is not operator.getitem] for part in division.parts if not part.on_npu]
    return Manifest(
        armc=__version__,
        target=target.name,
        profile=settings.profile.name,
        board=target.board,
        system_config=target.system_config,
        memory_mode=target.memory_mode,
        pte_in_sram=target.weights_in_sram,
        container=settings.container,
        io=settings.io,
        pictures=list(settings.pictures),
        sample_rate=settings.sample_rate,
        inputs=inputs,
        outputs=outputs,
        state=state,
        partitions=[each.partition for each in tensors],
        cpu_ops=[name for nodes in on_cpu for name in [origin_of(x).operator for x in nodes] or ["copy"]],
        passes=[],
        quantization=_quantization(attempt),
        errors=attempt.errors,
    )


class _Tensors:
    """How one piece stores what it takes and gives."""

    def __init__(self, piece: LoweredPiece) -> None:
        network, lowered = piece.network, piece.lowered
        held, count = list(map(Port, network.state)), len(network.outputs)
        given, returned = [*network.inputs, *held], [*network.outputs, *held]
        self.inputs = list(map(describe.stored_spec, given, inputs_of(network.graph), lowered.inputs, strict=True))
        self.outputs = list(
            map(describe.stored_spec, returned, outputs_of(network.graph), lowered.outputs, strict=True)
        )
        initials = map(checks.stored, network.state.values(), lowered.outputs[count:], strict=True)
        self.state: list[StateSpec] = list(map(describe.state_spec, self.outputs[count:], initials, strict=True))
        used = [self.inputs[place] for place in piece.variants[0].used]
        self.partition = Partition(tosa="model.tosa", vela={}, inputs=used, outputs=self.outputs)


def _boundary(division: Division, native: Sequence[_Tensors]) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """A tensor is stored as the NPU wants it if one piece alone touches it, and otherwise as the model's own."""
    network, whole = division.network, undivided(division.network)
    readers = [name for part in division.parts for name in part.inputs]
    stored_inputs = {x.name: x for each in native for x in each.inputs if readers.count(x.name) == 1}
    stored_outputs = {y.name: y for each in native for y in each.outputs}
    own_inputs = [describe.own_spec(port.name, whole.inputs[port.name]) for port in network.inputs]
    own_outputs = [describe.own_spec(port.name, whole.outputs[port.name]) for port in network.outputs]
    inputs = [stored_inputs.get(x.name, x) for x in own_inputs]
    outputs = [stored_outputs.get(y.name, y) for y in own_outputs]
    for state in network.states:  # the caller passes such an output straight back as an input
        place, output = state.input, state.output
        if (
            state.held_by == "caller"
            and inputs[place].model_copy(update={"name": outputs[output].name}) != outputs[output]
        ):
            inputs[place], outputs[output] = own_inputs[place], own_outputs[output]
    return inputs, outputs


def _quantization(attempt: Attempt) -> Quantization | None:
    records = [each.piece.route.summary(each.quantized, attempt.is_tuned) for each in attempt.pieces if each.quantized]
    if len(records) <= 1:
        return next(iter(records), None)
    wide = [name for record in records for name in record.wide_tensors]
    # The weights' coarseness and entropy are each piece's own.
    return records[0].model_copy(update={"wide_tensors": wide, "coarseness": None, "weight_bits": None})
