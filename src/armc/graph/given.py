"""What a quantized model says about its constants, which the graph holds as plain floats."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.ao.quantization.fx._decomposed  # registers the quantized_decomposed operators
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from armc.graph.symbol import aten, inputs_of
from armc.torch_compat import (
    OpOverload,
    schema_of,
)

OPS = torch.ops.quantized_decomposed
QAT_FORMAT_KEY = "armc_qat_format"  # a buffer of every module from prepare_qat, and so of its export


class Grid(NamedTuple):
    """The values `(q - zero_point) * scale`, for whole q from low to high."""

    scale: float
    zero_point: int
    low: int
    high: int


@dataclass
class Given:
    scales: list[Tensor] = field(default_factory=list)  # every one at which a constant is dequantized
    grids: list[Grid] = field(default_factory=list)  # of the constants that have one scale
    is_from_prepare_qat: bool = False


def given_by(program: ExportedProgram) -> Given | None:
    """None for a float model."""
    if not any(getattr(node.target, "namespace", None) == "quantized_decomposed" for node in program.graph.nodes):
        return None
    stored, specs = program.state_dict | program.constants, program.graph_signature.input_specs
    known: dict[Node, Any] = {
        node: stored[str(spec.target)].detach()
        for node, spec in zip(inputs_of(program.graph), specs, strict=True)
        if spec.target in stored
    }
    given = Given(is_from_prepare_qat=QAT_FORMAT_KEY in program.state_dict)
    for node in program.graph.nodes:
        if isinstance(node.target, OpOverload) and all(x in known for x in node.all_input_nodes):
            if schema_of(node.target).is_mutable and node.target is not aten.detach_.default:
                continue
            args: Any = map_arg(node.args, known.__getitem__)
            known[node] = node.target(*args, **map_arg(node.kwargs, known.__getitem__))
            if node.target.overloadpacket in (OPS.dequantize_per_channel, OPS.dequantize_per_tensor):
                given.scales.append(torch.as_tensor(args[1]).float().flatten())
            if node.target.overloadpacket is OPS.dequantize_per_tensor:
                given.grids.append(Grid(float(args[1]), *map(int, args[2:5])))
    return given
