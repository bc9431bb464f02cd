"""Puts separately compiled NPU pieces and CPU parts together as one build."""

import operator
from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from armc.artifacts.build import Build, package_parts
from armc.artifacts.containers.pte.wiring import CpuPart
from armc.artifacts.manifest import Manifest, Quantization, StateSpec, TensorSpec
from armc.backends.ethos_u.search import Candidate, Goal, search
from armc.backends.ethos_u.vela import Vela
from armc.frontend.data import Sample
from armc.frontend.models import Model
from armc.graph.network import Network
from armc.graph.symbol import dtype_of, inputs_of, origin_of, outputs_of, shape_of
from armc.pipeline import budgets, describe
from armc.pipeline.partition import Part
from armc.pipeline.routes import Route
from armc.pipeline.settings import Settings
from armc.pipeline.stages import Compilation, Form
from armc.quantize.post_training import Quantized
from armc.quantize.prequantized import OwnScales
from armc.quantize.synthesis import Source
from armc.registry import Tally


class Piece(Compilation):
    """An NPU part. It stops before Vela's search, because the budgets are those of the whole program."""

    def __init__(self, model: Model, settings: Settings, vela: Vela, whole: Network, data: Source) -> None:
        super().__init__(model, settings, vela)
        self.whole, self.data = whole, data

    def route(self, samples: Sequence[Sample] | None) -> Route:
        """The samples are as real as the whole model's, and only its program has the scales of quantized weights."""
        route = super().route(samples)
        route.data, route.source = self.data, "none" if route.source == "none" else self.data
        if route.own:
            route.own.steps = OwnScales(self.whole).steps
        return route

    def finish(self, manifest: Manifest, forms: list[Form], quantized: Quantized | None) -> Build:
        self.manifest, self.finished = manifest, forms
        self.noise_shares = quantized.noise_shares if quantized else {}
        return Build(manifest, None, [])


def whole_manifest(
    settings: Settings,
    network: Network,
    names: Sequence[str],
    parts: Sequence[Part],
    pieces: Sequence[Piece],
    pairs: Sequence[tuple[int, int]],
) -> Manifest:
    """A tensor is stored as the NPU wants it if one piece alone touches it, and otherwise as the model's own."""
    partitions, stored_inputs, stored_outputs = [], dict[str, TensorSpec](), dict[str, TensorSpec]()
    stored_state = {x.name: x for piece in pieces for x in piece.manifest.state}
    for part, piece in zip((part for part in parts if part.on_npu), pieces, strict=True):
        (partition,) = piece.manifest.partitions
        results = [y.model_copy(update={"name": name}) for name, y in zip(part.outputs, partition.outputs, strict=True)]
        partitions.append(partition.model_copy(update={"outputs": results}))
        if settings.io == "native":
            stored_outputs |= {y.name: y for y in results}
            stored_inputs |= {x.name: x for x in piece.manifest.inputs if sum(x.name in p.inputs for p in parts) == 1}

    given, finals = inputs_of(network.graph), outputs_of(network.graph)
    own_inputs = list(map(_own, [*names, *network.state], given, strict=True))
    own_outputs = [_own(f"output_{index}", y) for index, y in enumerate(finals[: len(finals) - len(network.state)])]
    inputs = [stored_inputs.get(x.name, x) for x in own_inputs[: len(names)]]
    outputs = [stored_outputs.get(y.name, y) for y in own_outputs]
    for place, output in pairs:  # the caller passes such an output straight back as an input
        if place < len(names) and inputs[place].model_copy(update={"name": outputs[output].name}) != outputs[output]:
            inputs[place], outputs[output] = own_inputs[place], own_outputs[output]
    state = [
        stored_state.get(x.name) or StateSpec(**x.model_dump(), initial=[v + 0 for v in initial.flatten().tolist()])
        for x, initial in zip(own_inputs[len(names) :], network.state.values(), strict=True)
    ]
    on_cpu = [[x for x in part.nodes if x.target is not operator.getitem] for part in parts if not part.on_npu]
    return describe.blank_manifest(
        settings,
        inputs=inputs,
        outputs=outputs,
        state=state,
        partitions=partitions,
        cpu_ops=[name for nodes in on_cpu for name in [origin_of(x).operator for x in nodes] or ["copy"]],
        quantization=_merged([q for piece in pieces if (q := piece.manifest.quantization)]),
    )


def assemble(
    settings: Settings, vela: Vela, manifest: Manifest, pieces: Sequence[Piece], cpu_parts: Sequence[CpuPart]
) -> Build:
    settings.progress("Compiling with Vela")
    chosen, tally = _schedules(pieces, vela, budgets.goal(settings, manifest, cpu_parts)), Tally()
    noise = [sum(10 ** (-max(error.sqnr, 0) / 10) for error in piece.manifest.errors) for piece in pieces]
    for piece, candidate, own_noise in zip(pieces, chosen, noise, strict=True):
        form = piece.finished[candidate.form]
        piece.dump("5-npu", form.graph)
        for key, layers in form.tally.layers.items():
            tally.layers[key] += layers
        shares = {layer: share * own_noise / (sum(noise) or 1) for layer, share in piece.noise_shares.items()}
        manifest.layers += describe.layers(candidate, settings.target, shares)
    manifest.passes = describe.passes(tally)
    return package_parts(manifest, [c.tosa.content for c in chosen], [c.compiled for c in chosen], cpu_parts)


def _schedules(pieces: Sequence[Piece], vela: Vela, goal: Goal) -> list[Candidate]:
    """The pieces take turns in one scratch area, but their cycles and flash add up."""
    forms = [[form.graph for form in piece.finished] for piece in pieces]
    chosen = [search(graphs, vela, goal) for graphs in forms]
    for index, graphs in enumerate(forms):
        others = [*chosen[:index], *chosen[index + 1 :]]
        flash, own = sum(c.flash for c in others), chosen[index]
        left = replace(
            goal,
            max_sram=goal.max_sram - flash * vela.target.weights_in_sram,
            max_flash=goal.max_flash - flash,
            max_cycles=goal.max_cycles - sum(c.cycles for c in others),
        )
        sram = own.sram + own.flash * vela.target.weights_in_sram
        if others and (sram > left.max_sram or own.flash > left.max_flash or own.cycles > left.max_cycles):
            chosen[index] = search(graphs, vela, left)
    return chosen


def _own(name: str, node: Node) -> TensorSpec:
    shape, dtype = list(shape_of(node)), str(dtype_of(node)).removeprefix("torch.")
    axes = list(range(len(shape)))
    return TensorSpec(
        name=name, shape=shape, dtype=dtype, scale=None, zero_point=None, permutation=axes, model_dtype=dtype
    )


def _merged(records: Sequence[Quantization]) -> Quantization | None:
    """The weights' coarseness and entropy are each piece's own."""
    wide = [name for record in records for name in record.wide_tensors]
    return (
        records[0].model_copy(update={"wide_tensors": wide, "coarseness": None, "weight_bits": None})
        if records
        else None
    )
