"""armc's quantizer for torchao's PT2E."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torchao.quantization.pt2e import ObserverBase
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

from armc.graph.symbol import as_module, copy_graph, node_of
from armc.tosa.ir import Encoding

OPS = torch.ops.quantized_decomposed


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
