"""What a compile writes down about itself: the manifest's parts, and the graph after each stage."""

import math
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch.fx import Graph, Node

from armc.artifacts.manifest import Layer, Manifest, OutputError, Partition, PassCount, StateSpec, TensorSpec
from armc.backends.ethos_u.search import Candidate
from armc.backends.ethos_u.targets import Target
from armc.backends.ethos_u.vela import Operation
from armc.errors import InputError
from armc.graph.network import Network
from armc.graph.symbol import dtype_of, inputs_of, outputs_of
from armc.lowering.graph import Lowered
from armc.lowering.view import View
from armc.pipeline.checks import stored
from armc.pipeline.settings import Settings
from armc.registry import STAGES, Tally
from armc.tosa import ir


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _stored(name: str, node: Node, view: View) -> TensorSpec:
    return TensorSpec(
        name=name,
        shape=list(view.stored_shape),
        dtype=_name(view.encoding.dtype),
        scale=view.encoding.scale,
        zero_point=None if view.encoding.scale is None else view.encoding.zero_point,
        permutation=list(view.order),
        model_dtype=_name(dtype_of(node)),
    )


def _own(spec: TensorSpec) -> TensorSpec:
    axes = range(len(spec.shape))
    shape = [spec.shape[spec.permutation.index(axis)] for axis in axes]
    plain = {"shape": shape, "dtype": spec.model_dtype, "scale": None, "zero_point": None, "permutation": list(axes)}
    return spec.model_copy(update=plain)


def blank_manifest(settings: Settings, **fields: Any) -> Manifest:
    """With what the settings say, and these fields."""
    target = settings.target
    return Manifest(
        armc=version("armc"),
        target=target.name,
        profile=settings.profile.name,
        board=target.board,
        system_config=target.system_config,
        memory_mode=target.memory_mode,
        pte_in_sram=target.weights_in_sram,
        io=settings.io,
        passes=[],
        **fields,
    )


def manifest(
    settings: Settings,
    network: Network,
    names: Sequence[str],
    lowered: Lowered,
    used: Sequence[int],
    errors: Sequence[float],
) -> Manifest:
    graph, count = network.graph, len(lowered.outputs) - len(network.state)
    output_names = [f"output_{index}" for index in range(count)]
    inputs = list(map(_stored, [*names, *network.state], inputs_of(graph), lowered.inputs, strict=True))
    outputs = list(map(_stored, [*output_names, *network.state], outputs_of(graph), lowered.outputs, strict=True))
    state = [
        StateSpec(**spec.model_dump(), initial=[x + 0 for x in stored(initial, view).flatten().tolist()])
        for spec, view, initial in zip(outputs[count:], lowered.outputs[count:], network.state.values(), strict=True)
    ]
    outside = _own if settings.io == "float" else lambda spec: spec
    return blank_manifest(
        settings,
        inputs=list(map(outside, inputs[: len(names)])),
        outputs=list(map(outside, outputs[:count])),
        state=state,
        partitions=[Partition(tosa="model.tosa", vela={}, inputs=[inputs[place] for place in used], outputs=outputs)],
        errors=[OutputError(name=name, sqnr=round(sqnr, 1)) for name, sqnr in zip(output_names, errors, strict=False)],
    )


def passes(tally: Tally) -> list[PassCount]:
    return [
        PassCount(name=name, stage=stage, count=len(layers), layers=list(dict.fromkeys(layers)))
        for (name, stage), layers in sorted(tally.layers.items(), key=lambda item: STAGES.index(item[0][1]))
    ]


def layers(chosen: Candidate, target: Target, noise_shares: dict[str, float]) -> list[Layer]:
    """Vela's operations, added up by the module that they come from."""
    operations: dict[str, list[Operation]] = defaultdict(list)
    bits: dict[str, int] = defaultdict(lambda: 8)
    for operation in chosen.compiled.operations:
        value = None if operation.index is None else chosen.tosa.operators[operation.index]
        operations[value.origin.layer if value else "(copies)"].append(operation)
    for value in filter(None, chosen.tosa.operators):
        if value.dtype.itemsize == 2:
            bits[value.origin.layer] = 16
    return [
        Layer(
            module=module,
            cycles=(cycles := sum(operation.cycles for operation in group)),
            mac_use=round(min(sum(operation.macs for operation in group) / (cycles * target.macs or math.inf), 1), 3),
            sram=max(operation.sram for operation in group),
            weight_bytes=sum(operation.weight_bytes for operation in group),
            activation_bits=bits[module],
            noise_share=round(noise_shares.get(module, 0.0), 3),
        )
        for module, group in operations.items()
    ]


def dump(folder: Path, name: str, graph: Graph | ir.Graph) -> None:
    text = str(graph) if isinstance(graph, ir.Graph) else graph.python_code("self", verbose=True).src
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.txt").write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
