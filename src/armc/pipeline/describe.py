"""What a compile writes down about itself: the manifest's parts, and the graph after each stage."""

import math
from collections import defaultdict

from torch import Tensor
from torch.fx import Graph, Node

from armc.artifacts.manifest import Layer, PassCount, StateSpec, TensorSpec
from armc.artifacts.tensors import through_port
from armc.backends.backend import Compilation
from armc.backends.ethos_u.targets import Target
from armc.backends.ethos_u.vela import Operation
from armc.errors import InputError
from armc.graph.network import Port
from armc.graph.symbol import dtype_of, shape_of
from armc.lowering.view import View
from armc.pipeline.settings import Settings
from armc.registry import STAGES, Tally
from armc.tosa import ir


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def stored_spec(port: Port, node: Node, view: View) -> TensorSpec:
    encoding = view.encoding
    spec = TensorSpec(
        name=port.name,
        shape=list(view.stored_shape),
        dtype=_name(encoding.dtype),
        scale=encoding.scale,
        zero_point=None if encoding.scale is None else encoding.zero_point,
        permutation=list(view.order),
        model_dtype=_name(dtype_of(node)),
    )
    return (
        spec if port.gain is None or port.offset is None else through_port(spec, port.gain.numpy(), port.offset.numpy())
    )


def own_spec(name: str, node: Node) -> TensorSpec:
    """Of a tensor that is stored as the model has it."""
    shape, dtype = list(shape_of(node)), _name(dtype_of(node))
    axes = list(range(len(shape)))
    return TensorSpec(
        name=name, shape=shape, dtype=dtype, scale=None, zero_point=None, permutation=axes, model_dtype=dtype
    )


def state_spec(spec: TensorSpec, initial: Tensor) -> StateSpec:
    return StateSpec(**spec.model_dump(), initial=[value + 0 for value in initial.flatten().tolist()])


def passes(tally: Tally) -> list[PassCount]:
    return [
        PassCount(name=name, stage=stage, count=len(layers), layers=list(dict.fromkeys(layers)))
        for (name, stage), layers in sorted(tally.layers.items(), key=lambda item: STAGES.index(item[0][1]))
    ]


def layers(chosen: Compilation, target: Target, noise_shares: dict[str, float]) -> list[Layer]:
    """Vela's operations, added up by the module that they come from."""
    operations: dict[str, list[Operation]] = defaultdict(list)
    bits: dict[str, int] = defaultdict(lambda: 8)
    for operation in chosen.program.operations if chosen.program else ():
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


def dump(settings: Settings, name: str, graph: Graph | ir.Graph) -> None:
    if (folder := settings.dump) is None:
        return
    text = str(graph) if isinstance(graph, ir.Graph) else graph.python_code("self", verbose=True).src
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.txt").write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
