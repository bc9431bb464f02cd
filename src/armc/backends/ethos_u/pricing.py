"""Asks Vela for the cycles of single layers, which follow the MAC array's shape and not the count of MACs."""

from dataclasses import replace

import torch

from armc.backends.ethos_u.vela import Vela, VelaError
from armc.tosa.builder import Builder
from armc.tosa.convolution import Convolution
from armc.tosa.flatbuffer import serialize
from armc.tosa.ir import Encoding, Graph
from armc.transforms.compression.costs import LayerShape

_WIDEST = 64  # channels; beyond them the cycles simply grow in proportion
_LONGEST = 64  # and so they do with rows and columns
_INT8 = Encoding(torch.int8, 0.1, 0)


class LayerPrices:
    def __init__(self, vela: Vela) -> None:
        self.vela = vela
        self._known: dict[LayerShape, float] = {}

    def __call__(self, shape: LayerShape) -> float:
        small = replace(
            shape,
            inputs=min(shape.inputs, _WIDEST),
            outputs=min(shape.outputs, _WIDEST),
            size=(min(shape.size[0], _LONGEST), min(shape.size[1], _LONGEST)),
            stride=(min(shape.stride[0], 3), min(shape.stride[1], 3)),
        )
        if small not in self._known:
            self._known[small] = self._ask(small)
        return self._known[small] * _macs(shape) / _macs(small)

    def _ask(self, shape: LayerShape) -> float:
        """The weights are all alike, so that they take no time to fetch."""
        weight = torch.ones(shape.outputs, *shape.kernel, 1 if shape.is_depthwise else shape.inputs)
        if shape.is_sparse:
            weight[..., ::2] = 0
        g = Builder()
        size = ((n - 1) * step + k for n, step, k in zip(shape.size, shape.stride, shape.kernel, strict=True))
        x = g.input((1, *size, shape.inputs), _INT8)
        y = Convolution.exact(weight, x, _INT8, 0.01, stride=shape.stride, depthwise=shape.is_depthwise).build(g, x)
        try:
            return self.vela.submit(serialize(Graph([x], [y])).content, {}).result().cycles
        except VelaError:  # the NPU passes give such a layer another form
            return _macs(shape) / self.vela.target.macs


def _macs(shape: LayerShape) -> int:
    return shape.weights * shape.size[0] * shape.size[1]
