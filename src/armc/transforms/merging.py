"""Layers with no activation between them, in a row or side by side, as one layer."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import shared_layers
from armc.graph.driver import erase_unused
from armc.graph.primitives import WEIGHTED, is_depthwise
from armc.graph.symbol import aten, call_like, is_float, shape_of, sole_user, tensor_of
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware, elements
from armc.registry import transforms
from armc.transforms.editing import replace_node

_LEAST_GAIN = 1.2  # the model of the hardware is rough
_FLASH_CYCLES = 0.25  # what a weight counts for
# Rounding a row of weights adds noise as its peak squared over its mean square. A rise by this much costs about what
# the rounding of the tensor in between did. A skip connection beside small weights is a peak that can exceed it.
_MOST_CREST = 64.0


@dataclass(frozen=True)
class _Affine:
    """What some layers make of one tensor. A linear layer has a kernel of 1x1."""

    layers: tuple[Any, ...]
    x: Node  # which the first of them reads
    weight: Tensor
    bias: Tensor
    is_depthwise: bool
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)

    @staticmethod
    def of(layer: Any) -> _Affine:
        weight, bias = (constant.meta["val"] for constant in layer.args[1:3])
        kernel = weight if weight.dim() == 4 else weight[:, :, None, None]
        return _Affine((layer,), layer.args[0], kernel, bias, is_depthwise(layer), *map(tuple, layer.args[3:6]))

    @property
    def is_pointwise(self) -> bool:
        return self.weight.shape[2:] == self.stride == (1, 1) and not any(self.padding)

    @property
    def dense(self) -> Tensor:
        return self.weight * torch.eye(len(self.weight))[:, :, None, None] if self.is_depthwise else self.weight

    @property
    def crest(self) -> float:
        squares = self.weight.flatten(1).square()
        return (squares.amax(1).sum() / squares.mean(1).sum()).nan_to_num(1).item()

    def offsets(self, axis: int) -> Tensor:
        return torch.arange(self.weight.shape[2 + axis]) * self.dilation[axis] - self.padding[axis]

    def build(self) -> Tensor:
        layer, x = self.layers[-1], tensor_of(self.x)
        if layer.target is aten.linear.default:
            return call_like(layer, x, self.weight.flatten(1), self.bias)
        geometry = map(list, (self.stride, self.padding, self.dilation))
        return call_like(layer, x, self.weight, self.bias, *geometry, len(self.weight) if self.is_depthwise else 1)


def _in_a_row(first: _Affine, second: _Affine) -> _Affine | None:
    is_same_kind = first.layers[0].target is second.layers[0].target
    if not is_same_kind or shape_of(first.layers[-1]) != shape_of(second.x):
        return None
    if not second.is_pointwise and not (first.is_pointwise and not (any(second.padding) and first.bias.any())):
        return None  # padding would have to hold the first one's bias
    is_narrow = first.is_depthwise and second.is_depthwise
    if first.is_depthwise:
        weight = second.weight * (first.weight if is_narrow else first.weight.transpose(0, 1))
    elif second.is_depthwise:
        weight = second.weight * first.weight
    else:
        weight = torch.einsum("omyx,miyx->oiyx", second.weight, first.weight)
    sums = second.weight.sum((2, 3))
    bias = second.bias + (sums[:, 0] * first.bias if second.is_depthwise else sums @ first.bias)
    shaped = first if second.is_pointwise else second
    layers = (*first.layers, *second.layers)
    return replace(shaped, layers=layers, x=first.x, weight=weight, bias=bias, is_depthwise=is_narrow)


def _side_by_side(branches: list[_Affine]) -> _Affine | None:
    first, is_narrow = branches[0], all(each.is_depthwise for each in branches)
    if len({(each.stride, each.layers[0].target) for each in branches if each.layers}) > 1:
        return None
    offsets = [torch.cat([each.offsets(axis) for each in branches]) for axis in (0, 1)]
    padding = tuple(-int(each.min()) for each in offsets)
    dilation = tuple(math.gcd(*(each - each.min()).tolist()) or 1 for each in offsets)
    reach = [int(each.max() - each.min()) for each in offsets]
    if any(2 * padding[a] - reach[a] != 2 * first.padding[a] - int(first.offsets(a).diff().sum()) for a in (0, 1)):
        return None  # the kernels have no common centre
    sizes = (span // step + 1 for span, step in zip(reach, dilation, strict=True))
    weight = torch.zeros(*(first.weight if is_narrow else first.dense).shape[:2], *sizes)
    for each in branches:
        rows, columns = ((each.offsets(axis) + padding[axis]) // dilation[axis] for axis in (0, 1))
        weight[:, :, rows[:, None], columns] += each.weight if is_narrow else each.dense
    layers, bias = sum((each.layers for each in branches), ()), torch.stack([each.bias for each in branches]).sum(0)
    return _Affine(layers, first.x, weight, bias, is_narrow, first.stride, padding, dilation)


def _unshaped(node: Any) -> Any:
    """The tensor under reshapes that only add or drop axes of length 1, as around a 1-D convolution."""
    while node.target is aten.reshape.default and _long_axes(node) == _long_axes(node.args[0]):
        node = node.args[0]
    return node


def _long_axes(node: Node) -> list[int]:
    return [length for length in shape_of(node) if length > 1]


class _Merger:
    def __init__(self, graph: Graph, hardware: Hardware) -> None:
        self.hardware, self.shared = hardware, shared_layers(graph)

    def is_layer(self, node: Any) -> bool:
        is_plain = node.target in WEIGHTED and (node.args[6:] <= (1,) or is_depthwise(node))
        return is_plain and node not in self.shared and "fixed_encoding" not in node.meta

    def _private_layer(self, node: Any) -> Any:
        """The layer whose result `node` is, if nothing else reads that."""
        layer = _unshaped(node)
        while sole_user(node) and node is not layer:
            node = node.args[0]
        return layer if sole_user(node) and self.is_layer(layer) else None

    def _chain(self, layer: Any) -> _Affine:
        last, before = _Affine.of(layer), self._private_layer(layer.args[0])
        return (before and _in_a_row(self._chain(before), last)) or last

    def _pays(self, merged: _Affine, sums: list[Node]) -> bool:
        """Whether the merged layer is quicker than its layers and their sums, and no noisier."""
        if merged.crest > _MOST_CREST + max(_Affine.of(layer).crest for layer in merged.layers):
            return False
        with merged.x.graph.inserting_after(merged.x), torch.inference_mode():
            trial = merged.build().node  # type: ignore[attr-defined]
        cost = self._cost(trial)
        erase_unused([trial])
        return _LEAST_GAIN * cost < sum(map(self._cost, (*merged.layers, *sums)))

    def _cost(self, node: Any) -> float:
        weights = elements(node.args[1]) if node.target in WEIGHTED else 0
        return self.hardware.cycles(node, {}, False) + _FLASH_CYCLES * weights

    def merge_row(self, layer: Any) -> Node | None:
        before = self._private_layer(layer.args[0])
        merged = before and _in_a_row(_Affine.of(before), _Affine.of(layer))
        return replace_node(layer, merged.build) if merged and self._pays(merged, []) else None

    def merge_branches(self, total: Any) -> Node | None:
        sums, terms = _terms(total)
        branches: dict[Node, dict[Node, _Affine]] = defaultdict(dict)
        for term in terms:
            if layer := self._private_layer(term):
                chain = self._chain(layer)
                branches[_unshaped(chain.x)][term] = chain
        for source, found in branches.items():
            first = next(iter(found.values()))
            if any(shape_of(each.x) != shape_of(first.x) for each in found.values()):
                continue
            skips = [x for x in terms if _unshaped(x) is source and shape_of(first.x) == shape_of(first.layers[-1])]
            identity = _Affine((), first.x, torch.ones_like(first.bias)[:, None, None, None], 0 * first.bias, True)
            for taken in (skips if first.stride == (1, 1) else [], []):
                parts = [*found.values(), *[identity] * len(taken)]
                merged = _side_by_side(parts) if len(parts) > 1 else None
                if merged and self._pays(merged, sums[: len(parts) - 1]):
                    return _replace_sum(total, merged, [x for x in terms if x not in found and x not in taken])
        return None


def _terms(total: Any) -> tuple[list[Node], list[Node]]:
    """The sums that lead only to this one, and what they add."""
    sums = [total]
    terms: list[Node] = []
    for each in sums:
        for x in each.args:
            is_inner = _is_sum(x) and sole_user(x)
            (sums if is_inner else terms).append(x)
    return sums, terms


def _is_sum(node: Any) -> bool:
    is_whole = node.target is aten.add.Tensor and all(shape_of(x) == shape_of(node) for x in node.args)
    return is_whole and is_float(node) and node.args[0] is not node.args[1] and "fixed_encoding" not in node.meta


def _replace_sum(total: Node, merged: _Affine, others: list[Node]) -> Node:
    def build() -> Tensor:
        y = merged.build()
        y = y if y.shape == shape_of(total) else aten.reshape.default(y, shape_of(total))
        return reduce(torch.add, map(tensor_of, others), y)

    return replace_node(total, build)


@transforms(needs=("free weights", "no training"))
def merge_layers(graph: Graph, calibration: Calibration, hardware: Hardware) -> list[Node]:
    """layers in a row, or a sum of layers on one tensor -> one layer, where that is quicker and no noisier"""
    merger, changed = _Merger(graph, hardware), []
    for node in list(graph.nodes):
        if node.users and merger.is_layer(node):
            changed.append(merger.merge_row(node))
        elif node.users and _is_sum(node) and not _is_sum(sole_user(node) or node.graph.output_node()):
            changed.append(merger.merge_branches(node))
    return list(filter(None, changed))
