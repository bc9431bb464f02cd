"""Predicts what a graph costs after some cuts, from the prices of single layers."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.fx import Node

from armc.graph.primitives import WEIGHTED, channel_axis, is_depthwise
from armc.graph.symbol import aten, is_constant, origin_of, shape_of
from armc.measure.hardware import Hardware, elements
from armc.transforms.compression.anatomy import Anatomy
from armc.transforms.compression.cut import Cut

Place = tuple[str, str]
Cuts = Mapping[Place, Cut]

_PEAK = 8  # the sum of this power of each operator's bytes stands for their maximum
_OVERLAP = 3  # and that of this power for the longer of fetching and computing
_CHANNEL_BYTES = 10  # of bias and scale
_LAYER_BYTES = 150  # of commands
_SPARSE_BYTES = 0.7  # times those of dense weights


@dataclass(frozen=True)
class LayerShape:
    """All that the cycles of a layer depend on, if its weights arrive in time."""

    inputs: int
    outputs: int
    size: tuple[int, int]  # of the result
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    is_depthwise: bool = False
    is_sparse: bool = False

    @property
    def weights(self) -> int:
        return self.outputs * math.prod(self.kernel) * (1 if self.is_depthwise else self.inputs)


class CostModel:
    """Sums are of SRAM, flash and cycles. `built` has the cycles of each module in a build of the whole graph."""

    def __init__(
        self,
        anatomy: Anatomy,
        hardware: Hardware,
        cycles_of: Callable[[LayerShape], float],
        bits: float,
        built: Mapping[str, int],
    ) -> None:
        self.anatomy, self.hardware, self.cycles_of, self.bits = anatomy, hardware, cycles_of, bits
        nodes = [node for node in anatomy.graph.nodes if node.op == "call_function"]
        self._places: dict[Node, set[Place]] = {node: set() for node in nodes}
        for name, each in anatomy.sets.items():
            for node in (*each.tensors, *each.readers):
                self._places[node].add(("channels", name))
        for name, layer in anatomy.layers.items():
            self._places[layer].add(("weights", name))
        for name, block in anatomy.blocks.items():
            for node in block.nodes:
                self._places[node].add(("block", name))
        self._nodes: dict[Place, list[Node]] = defaultdict(list)
        for node, places in self._places.items():
            for place in places:
                self._nodes[place].append(node)
        self._near = {
            place: sorted({near for node in reached for near in self._places[node]})
            for place, reached in self._nodes.items()
        }
        self._known: dict[object, np.ndarray] = {}
        # A build has other forms and widths than a layer on its own.
        plain, predicted = {node: self._plain(node, {}) for node in nodes}, defaultdict[str, float](float)
        for node, sums in plain.items():
            predicted[origin_of(node).layer] += sums[2]
        ratios = {name: np.clip(built.get(name, cycles) / (cycles + 1), 0.3, 3) for name, cycles in predicted.items()}
        self._corrections = {node: np.array([1, 1, ratios[origin_of(node).layer]]) for node in nodes}
        self.whole = sum((plain[node] * self._corrections[node] for node in nodes), np.full(3, 1e-9))

    def shares(self, sums: np.ndarray) -> np.ndarray:
        """Of the whole graph's SRAM, flash and cycles."""
        return np.maximum(sums / self.whole, 1e-30) ** (1 / _PEAK, 1, 1)

    def around(self, place: Place, cuts: Cuts) -> np.ndarray:
        """The sums over the operators that a cut in this place changes."""
        if (key := (place, *map(cuts.get, self._near[place]))) not in self._known:
            costs = [self._plain(node, cuts) * self._corrections[node] for node in self._nodes[place]]
            self._known[key] = np.sum(costs, 0)
        return self._known[key]

    def _share(self, x: Node, cuts: list[Cut]) -> float:
        """Of a tensor's channels that remain."""
        thinned = [cut for cut in cuts if cut.removes_channels and x in self.anatomy.sets[cut.layer].tensors]
        lost = sum(((cut.of or 0) - (cut.keep or 0)) * self.anatomy.sets[cut.layer].tensors[x] for cut in thinned)
        return 1 - lost / len(self.anatomy.groups.tracks[x].groups) if lost else 1.0

    def _plain(self, node: Any, all_cuts: Cuts) -> np.ndarray:
        cuts = [all_cuts[place] for place in self._places[node] if place in all_cuts]
        if any(cut.kind == "block" for cut in cuts):
            return np.zeros(3)
        tensors = [x for x in (node, *node.all_input_nodes) if not is_constant(x)]
        cycles, flash = self.hardware.cycles(node, {}, False), 0.0
        live = sum(elements(x) * self._share(x, cuts) for x in tensors) if cycles else 0
        if node.target in WEIGHTED and (node.args[6:] in ((), (1,)) or is_depthwise(node)):
            flash, cycles = np.sum([self._layer(shape) for shape in self._shapes(node, cuts)], 0)
        elif node.target in WEIGHTED:
            flash = elements(node.args[1]) * self.bits / 8
        else:
            cycles *= self._share(node, cuts)
        return np.array([float(live) ** _PEAK, flash, cycles])

    def _shapes(self, layer: Any, cuts: list[Cut]) -> list[LayerShape]:
        x, axis = layer.args[0], channel_axis(layer)
        inputs, outputs = (round(shape_of(each)[axis] * self._share(each, cuts)) for each in (x, layer))
        places = elements(layer) // shape_of(layer)[axis]
        if layer.target is aten.conv2d.default:
            width, (*_, rows, columns) = shape_of(layer)[3], shape_of(layer.args[1])
            stride = layer.args[3][0], layer.args[3][-1]
            shape = LayerShape(inputs, outputs, (places // width, width), (rows, columns), stride, is_depthwise(layer))
        else:
            shape = LayerShape(inputs, outputs, (math.isqrt(places), math.ceil(places / math.isqrt(places))))
        for cut in cuts:
            if cut.kind == "sparse":
                return [replace(shape, is_sparse=True)]
            if cut.kind == "rank" and cut.keep and cut.keep < min(outputs, shape.weights // outputs):
                return [replace(shape, outputs=cut.keep), LayerShape(cut.keep, outputs, shape.size)]
        return [shape]

    def _layer(self, shape: LayerShape) -> tuple[float, float]:
        """Its flash and cycles."""
        flash = shape.weights * self.bits / 8 * (_SPARSE_BYTES if shape.is_sparse else 1)
        flash += _CHANNEL_BYTES * shape.outputs
        fetching = flash / self.hardware.weight_bytes_per_cycle
        return flash + _LAYER_BYTES, (self.cycles_of(shape) ** _OVERLAP + fetching**_OVERLAP) ** (1 / _OVERLAP)
