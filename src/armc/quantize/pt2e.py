"""armc's quantizer for torchao's PT2E, and the way back from a Q/DQ module to a graph with encodings."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torchao.quantization.pt2e import ObserverBase
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

from armc.graph.symbol import as_module, is_constant
from armc.tosa.ir import Encoding

OPS = torch.ops.quantized_decomposed
QUANTIZE = (OPS.quantize_per_tensor.default, OPS.quantize_per_channel.default)
DEQUANTIZE = (OPS.dequantize_per_tensor.default, OPS.dequantize_per_channel.default)


class Chosen(ObserverBase):
    """An observer whose parameters were chosen for the graph as a whole."""

    def __init__(self, scale: Tensor, zero_point: int, dtype: torch.dtype, qscheme: torch.qscheme, **spec: Any) -> None:
        super().__init__(dtype)
        self.scale, self.zero_point, self.qscheme = scale, torch.full(scale.shape, zero_point), qscheme
        self.quant_min, self.quant_max, self.ch_axis = spec["quant_min"], spec["quant_max"], 0

    def forward(self, x: Tensor) -> Tensor:
        return x

    def calculate_qparams(self, **_: Any) -> tuple[Tensor, Tensor]:
        return self.scale, self.zero_point


class ArmcQuantizer(Quantizer):
    """Annotates the nodes that have an encoding, and the weights that have steps."""

    def __init__(self, observer: Any = Chosen) -> None:
        super().__init__()
        self.observer = observer

    def _spec(self, node: Node) -> QuantizationSpec | None:
        if "steps" in node.meta:
            observer = self.observer.with_args(scale=node.meta["steps"], zero_point=0)
            dtype = torch.int8 if node.meta["val"].dim() > 1 else torch.int32  # a weight or a bias
            return QuantizationSpec(dtype, observer, *Encoding(dtype).limits, torch.per_channel_symmetric, ch_axis=0)
        if (encoding := node.meta.get("encoding")) is None:
            return None
        observer = self.observer.with_args(scale=torch.tensor(encoding.scale), zero_point=encoding.zero_point)
        return QuantizationSpec(encoding.dtype, observer, *encoding.limits, torch.per_tensor_affine)

    def annotate(self, model: GraphModule) -> GraphModule:
        mode = FakeTensorMode()
        for node in model.graph.nodes:
            if spec := self._spec(node):
                node.meta["val"] = FakeTensor(mode, node.meta["val"].to("meta"), torch.device("cpu"))  # as PT2E expects
                node.meta["quantization_annotation"] = QuantizationAnnotation(output_qspec=spec, _annotated=True)
        return model

    def validate(self, model: GraphModule) -> None:
        """Lowering decides what is supported."""


def to_qdq(graph: Graph) -> GraphModule:
    """The quantized model as a PyTorch module."""
    return convert_pt2e(prepare_pt2e(as_module(graph), ArmcQuantizer()), fold_quantize=False)


def from_qdq(module: GraphModule) -> Graph:
    """The graph that lowering takes: Q/DQ pairs become the encodings of the nodes that they follow."""
    graph = Graph()
    twins: dict[Any, Node] = {}
    for node in module.graph.nodes:
        if node.target in (*QUANTIZE, *DEQUANTIZE):
            twins[node] = twins[node.args[0]]
            if node.target in QUANTIZE:
                _encode(module, node, twins[node])
        elif not is_constant(node) or any(
            user.target not in (*QUANTIZE, *DEQUANTIZE) or user.args[0] is node for user in node.users
        ):
            twin = twins[node] = graph.node_copy(node, twins.__getitem__)
            if is_constant(node):
                twin.meta["val"] = getattr(module, node.target).detach()
            elif isinstance(val := node.meta.get("val"), Tensor):
                twin.meta["val"] = torch.empty(val.shape, dtype=val.dtype, device="meta")
    return graph


def _encode(module: GraphModule, quantize: Any, node: Node) -> None:
    _, scale, zero_point, *_, dtype = quantize.args
    if isinstance(scale, Node):
        node.meta["steps"] = getattr(module, str(scale.target))
    else:
        node.meta["encoding"] = Encoding(dtype, scale, zero_point)
