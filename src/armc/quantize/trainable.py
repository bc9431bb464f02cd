"""A quantized graph as a module that can be trained."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e

from armc.errors import Origin
from armc.graph.primitives import WEIGHTED
from armc.graph.symbol import as_module, copy_graph, is_constant, origin_of
from armc.quantize.groups import find_groups
from armc.quantize.pt2e import Annotator


class Trainable:
    """`learned` has the names of the constants to train. Those with one value in it are one parameter."""

    def __init__(self, graph: Graph, learned: Mapping[str, Hashable], pairs: list[tuple[int, int]]) -> None:
        self.graph, self.paths = copy_graph(graph), _paths(graph)
        layers = [node for node in self.graph.nodes if node.target in WEIGHTED]
        for node in layers:
            node.args[2].meta["steps"] = _bias_steps(node)
            node.args[1].meta["val"] = _staggered(node.args[1])
        prepared = prepare_qat_pt2e(as_module(self.graph), Annotator())
        groups = {node.name: group for node, group in find_groups(graph, pairs).items()}
        shared: dict[Hashable, nn.Parameter] = {}
        self.parts: dict[str, Any] = {}
        for node in prepared.graph.nodes:
            if node.op == "call_module":
                name, part = node.args[0].name, prepared.get_submodule(node.target)
                node.target = self.paths[name] + "_rounding"
                if not part.scale.dim():  # tensors that share a scale go on sharing it
                    part.log_stretch = shared.setdefault(groups.get(name, node), nn.Parameter(torch.zeros(())))
                elif part.dtype is torch.int8 and name in learned:
                    stretch = nn.Parameter(torch.zeros_like(part.scale))
                    part.log_stretch = shared.setdefault((learned[name], "stretch"), stretch)
                self.parts[node.target] = part
            elif is_constant(node):
                data = getattr(prepared, node.target).clone()
                node.target = self.paths[node.name]
                is_learned = node.name in learned
                self.parts[node.target] = (
                    shared.setdefault(learned[node.name], nn.Parameter(data)) if is_learned else data
                )
            node.meta = {}
        for node in layers:
            x, weight, bias = (self.parts[self.paths[operand.name] + "_rounding"] for operand in node.args[:3])
            bias.follows = x, weight
        self.module = GraphModule(self.parts, prepared.graph)

    @torch.no_grad()
    def trained(self) -> Graph:
        """The graph with the module's present constants and scales."""
        graph = copy_graph(self.graph)
        for node in graph.nodes:
            path = self.paths.get(node.name, "")
            rounding = self.parts.get(path + "_rounding")
            if is_constant(node):
                node.meta["val"] = rounding(self.parts[path]) if rounding else self.parts[path].detach()
            if rounding and "encoding" in node.meta:
                node.meta["encoding"] = replace(node.meta["encoding"], scale=rounding.calculate_qparams()[0].item())
            elif rounding and node.meta["val"].dim() > 1:
                node.meta["steps"] = rounding.calculate_qparams()[0]
            elif rounding:  # lowering rounds a bias
                del node.meta["steps"]
        return graph


def _staggered(weight: Any) -> Tensor:
    """Weights that round as before. From the middle of their steps, Adam would flip them all at the same moment."""
    data, steps = weight.meta["val"], weight.meta["steps"]
    offsets = 0.9 * (torch.rand(data.shape, generator=torch.Generator().manual_seed(0)) - 0.5)
    steps = steps.view(-1, *[1] * (data.dim() - 1))
    return ((data / steps).round() + offsets) * steps


def _bias_steps(layer: Any) -> Tensor:
    """The accumulator's own, unless the bias of a 16-bit layer then needs more than the 32 bits that Q/DQ has."""
    x, weight, bias = layer.args[:3]
    units = weight.meta["steps"] * x.meta["encoding"].step
    return units * (bias.meta["val"].abs() / units / 2**29).log2().ceil().clamp(min=0).exp2()


def _paths(graph: Graph) -> dict[str, str]:
    """By node, a name made of the model's own module and operator, such as `layers.stem.0.conv2d_0.weight`."""
    paths: dict[str, str] = {}
    seen: Counter[str] = Counter()
    for node in graph.nodes:
        if not is_constant(node):
            origin = origin_of(node)
            stem = ".".join(filter(None, ("layers", origin.module, origin.operator or node.op)))
            prefix = f"{stem}_{seen[stem]}"
            seen[stem] += 1
            paths[node.name] = f"{prefix}.output"
            for index, operand in enumerate(node.all_input_nodes):
                role = ("input", "weight", "bias")[index] if node.target in WEIGHTED else f"operand_{index}"
                if is_constant(operand):
                    paths.setdefault(operand.name, f"{prefix}.{role}")
    return paths


def restore_origins(graph: Graph) -> None:
    """In the export of such a module, each rounding's name tells which layer the operators before it came from."""
    origin = None
    for node in reversed(graph.nodes):
        _, found, path = origin_of(node).module.partition("layers.")
        if found and path.endswith(".output_rounding"):
            module, _, operator = path.removesuffix(".output_rounding").rpartition(".")
            origin = Origin(module, operator.rpartition("_")[0])
        if origin and node.op != "placeholder":
            node.meta["origin"] = origin
