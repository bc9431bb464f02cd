"""What armc tells torchao's PT2E about a graph: the choices made for it, or which tensors to observe together."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torchao.quantization.pt2e import FakeQuantize, MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)

from armc.graph.given import OPS
from armc.graph.primitives import HUGE, WEIGHTED
from armc.graph.symbol import as_module, copy_graph, node_of
from armc.measure.hardware import Hardware
from armc.measure.score import usable
from armc.quantize.fake import Rounding
from armc.quantize.groups import Group, find_groups, is_ceiling
from armc.quantize.policy import Policy
from armc.quantize.ranges import CEILING, MASK_DEPTH, encoding_for
from armc.quantize.statistics import has_own_encoding
from armc.quantize.widths import fixed_widths, is_inside_a_norm
from armc.tosa.ir import Encoding

_TINY_SCALE = 1e-12


class Annotator(Quantizer):
    """Annotates the nodes that have an encoding or steps, and those that `leave_to_observers` has marked."""

    def annotate(self, model: GraphModule) -> GraphModule:
        mode = FakeTensorMode()
        leaders: dict[Group, Node] = {}
        for node in model.graph.nodes:
            if spec := _chosen_spec(node) or _observed_spec(node, leaders):
                node.meta["val"] = FakeTensor(mode, node.meta["val"].to("meta"), torch.device("cpu"))  # as PT2E expects
                node.meta["quantization_annotation"] = QuantizationAnnotation(output_qspec=spec, _annotated=True)
        return model

    def validate(self, model: GraphModule) -> None:
        """Lowering decides what is supported."""


def _chosen_spec(node: Node) -> QuantizationSpec | None:
    if "steps" in node.meta:
        rounding = Rounding.with_args(scale=node.meta["steps"], zero_point=0)
        dtype = torch.int8 if node.meta["val"].dim() > 1 else torch.int32  # a weight or a bias
        most = Encoding(dtype).limits[1]
        return QuantizationSpec(dtype, rounding, -most, most, torch.per_channel_symmetric, ch_axis=0)
    if (encoding := node.meta.get("encoding")) is None:
        return None
    rounding = Rounding.with_args(scale=torch.tensor(encoding.scale), zero_point=encoding.zero_point)
    return QuantizationSpec(encoding.dtype, rounding, *encoding.limits, torch.per_tensor_affine)


class MaskAwareObserver(MinMaxObserver):
    """A mask's huge values saturate, a little below the others."""

    def forward(self, x: Tensor) -> Tensor:
        if len(values := x.detach()[usable(x)]):
            super().forward(torch.cat([values, values.min()[None] - MASK_DEPTH]) if x.min() < -HUGE / 10 else values)
        return x


def _observed_spec(node: Node, leaders: dict[Group, Node]) -> Any:
    """Fake quantizers serve both calibration and training, of which PT2E does not say which follows."""
    match node.meta.get("observed"):
        case "weight":
            fake = FakeQuantize.with_args(observer=PerChannelMinMaxObserver, eps=_TINY_SCALE)
            return QuantizationSpec(torch.int8, fake, -127, 127, torch.per_channel_symmetric, ch_axis=0)
        case (Group() as group, torch.dtype() as dtype):
            if leaders.setdefault(group, node) is not node:
                return SharedQuantizationSpec(leaders[group])
            fake = FakeQuantize.with_args(observer=MaskAwareObserver, eps=_TINY_SCALE)
            scheme = torch.per_tensor_affine if dtype is torch.int8 else torch.per_tensor_symmetric
            return QuantizationSpec(dtype, fake, *Encoding(dtype).limits, scheme)
    return None


def leave_to_observers(graph: Graph, pairs: list[tuple[int, int]], policy: Policy, hardware: Hardware) -> None:
    """Marks what has to be observed. The other tensors of a group get their scales from those when compiled."""
    group_of = find_groups(graph, pairs)
    fixed = fixed_widths(graph, group_of, policy, hardware)
    wide = {group for group in group_of.values() if fixed.get(group, is_inside_a_norm(group))}
    for node, group in group_of.items():
        if is_ceiling(node):
            node.meta["encoding"] = encoding_for((-CEILING, CEILING), group in wide)
        elif node in group.leaves or node.op == "placeholder" or len(node.users) > 1:
            node.meta["observed"] = group, torch.int16 if group in wide else torch.int8
    for node in graph.nodes:
        if node.target in WEIGHTED:
            node.all_input_nodes[1].meta["observed"] = "weight"
        elif has_own_encoding(node, group_of):
            partners = {group_of.get(x) for user in node.users for x in user.all_input_nodes}
            node.meta["observed"] = Group([node]), torch.int16 if wide & partners else torch.int8


def to_qdq(graph: Graph) -> GraphModule:
    """The quantized model as a PyTorch module, as from `convert_pt2e`, which takes quadratic time."""
    graph = copy_graph(graph)
    for node in list(graph.nodes):
        with graph.inserting_before(node.next):
            if (steps := node.meta.get("steps")) is not None:
                operators: Any = OPS.quantize_per_channel.default, OPS.dequantize_per_channel.default
                grid: Any = (
                    node_of(graph, steps),
                    node_of(graph, torch.zeros_like(steps).long()),
                    0,
                    -128,
                    127,
                    torch.int8,
                )
            elif encoding := node.meta.get("encoding"):
                operators = OPS.quantize_per_tensor.default, OPS.dequantize_per_tensor.default
                grid = encoding.scale, encoding.zero_point, *encoding.limits, encoding.dtype
            else:
                continue
            readers = list(node.users)
            rounded = graph.call_function(operators[1], (graph.call_function(operators[0], (node, *grid)), *grid))
        for reader in readers:
            reader.replace_input_with(node, rounded)
    return as_module(graph)
