"""Makes cuts. Layer by layer, the weights that remain are refitted to give what the whole model had there."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.driver import erase_unused
from armc.graph.evaluation import apply
from armc.graph.symbol import aten, call, copy_graph, inputs_of, is_constant, shape_of, sole_user, tensor_of
from armc.transforms.compression.cut import Cut
from armc.transforms.compression.heads import HeadGroups
from armc.transforms.compression.regression import covariance_of, directions, refitted, rows_of, two_of_four
from armc.transforms.compression.survey import Survey, taps_of, weight_of
from armc.transforms.editing import replace_node
from armc.transforms.thinning.groups import remove_channels, set_operand

Values = dict[Any, Tensor]


@dataclass(frozen=True)
class _Refit:
    weight: Tensor  # in the old shape, with zeros for the channels that go
    bias: Tensor
    factors: tuple[Tensor, Tensor] | None  # of the channels that stay


@torch.no_grad()
def cut_graph(survey: Survey, cuts: Collection[Cut]) -> Graph:
    """A smaller copy. The layers that a cut has reached are marked `meta["refitted"]`."""
    anatomy, operation = survey.anatomy, _Operation(survey, cuts)
    refits = operation.refits() if cuts else {}
    graph = copy_graph(anatomy.graph)
    twins: dict[Node, Any] = dict(zip(anatomy.graph.nodes, graph.nodes, strict=True))
    groups = HeadGroups(graph)
    for layer, refit in refits.items():
        for constant, value in zip(twins[layer].args[1:3], (refit.weight, refit.bias), strict=True):
            set_operand(twins[layer], constant, value)
    for layer in anatomy.free:
        if layer in operation.changed or not operation.kept_of(layer).all():
            twins[layer].meta["refitted"] = True
    remove_channels(groups, operation.kept)
    for total, shortcut in reversed(operation.shortcuts.items()):
        twins[total].replace_all_uses_with(twins[shortcut])
        erase_unused([twins[total]])
    for layer, refit in refits.items():
        if refit.factors:
            _factor(twins[layer], *refit.factors)
    return graph


def _factor(layer: Any, after: Tensor, before: Tensor) -> None:
    x, weight, bias, *geometry = layer.args
    ones = [1] * (len(shape_of(weight)) - 2)

    def build() -> Tensor:
        first = before.reshape(-1, *shape_of(weight)[1:])
        narrow = call(layer.graph, layer.target, tensor_of(x), first, torch.zeros(len(first)), *geometry)
        pointwise = ([1, 1], [0, 0], [1, 1], 1) if geometry else ()
        return call(layer.graph, layer.target, narrow, after.reshape(*after.shape, *ones), tensor_of(bias), *pointwise)

    second: Any = replace_node(layer, build)
    second.meta["refitted"] = second.args[0].meta["refitted"] = True


class _Operation:
    """Runs the whole graph and the cut one side by side. The cut one keeps its shapes, and has zeros for weights."""

    def __init__(self, survey: Survey, cuts: Collection[Cut]) -> None:
        self.survey, anatomy = survey, survey.anatomy
        self.kept = torch.ones(anatomy.groups.count, dtype=torch.bool)
        for cut in (cut for cut in cuts if cut.removes_channels):
            self.kept[survey.removed_groups(cut)] = False
        self.forms = {anatomy.layers[cut.layer]: cut for cut in cuts if cut.kind in ("sparse", "rank")}
        blocks = [block for name, block in anatomy.blocks.items() if Cut(kind="block", layer=name) in cuts]
        self.gone = {node for block in blocks for node in block.nodes if node is not block.total}
        self.shortcuts = {block.total: block.shortcut for block in blocks if block.total not in self.gone}
        self.changed: set[Node] = set()

    def kept_of(self, node: Node) -> Tensor:
        """A mask of its channels, or one that broadcasts."""
        track = self.survey.anatomy.groups.tracks.get(node)
        return self.kept[track.groups] if track else torch.ones(1, dtype=torch.bool)

    def refits(self) -> dict[Node, _Refit]:
        anatomy, refits = self.survey.anatomy, {}
        whole: Values = dict(zip(inputs_of(anatomy.graph), self.survey.samples, strict=True))
        whole |= {node: node.meta["val"] for node in anatomy.graph.nodes if is_constant(node)}
        cut = dict(whole)
        operators = [node for node in anatomy.graph.nodes if node.op == "call_function"]
        last_user = {x: node for node in operators for x in node.all_input_nodes}
        for node in operators:
            whole[node] = cut[node] = apply(node, whole)
            if node in self.shortcuts:
                cut[node] = cut[self.shortcuts[node]]
                self.changed.add(node)
            elif node not in self.gone and self._is_reached(node):
                constants = {}
                if node in self.survey.inputs:
                    refit = refits[node] = self._refit(node, whole, cut)
                    constants = {node.args[1]: refit.weight, node.args[2]: refit.bias}
                cut[node] = apply(node, cut | constants)
                self.changed.add(node)
            for x in node.all_input_nodes:
                if last_user[x] is node:
                    del whole[x], cut[x]
        return refits

    def _is_reached(self, node: Any) -> bool:
        loses_inputs = node in self.survey.inputs and not self._columns(node).all()
        return loses_inputs or node in self.forms or not self.changed.isdisjoint(node.all_input_nodes)

    def _columns(self, layer: Any) -> Tensor:
        if layer not in self.survey.anatomy.groups.readers:
            return torch.ones(weight_of(layer).shape[1], dtype=torch.bool)
        return self.kept_of(layer.args[0]).repeat_interleave(taps_of(layer))

    def _refit(self, layer: Any, whole: Values, cut: Values) -> _Refit:
        columns, old = self._columns(layer), weight_of(layer)
        outputs = self.kept_of(layer).expand(len(old))
        end, results = _aim(layer, whole, cut)
        x, total, *others = rows_of(layer, cut[layer.args[0]], results)
        x, total = x[:, columns], total[:, outputs]
        given = others[0][:, outputs] if others else 0
        mean, (low, high) = x.mean(0), _bounds(end)
        x -= mean

        def nearest(y: Tensor) -> Tensor:
            y = y + given
            return y.clamp(max=low).where(total <= low, y.clamp(min=high).where(total >= high, total)) - given

        weight, level = refitted(x, old[outputs][:, columns], total - given, nearest)
        form, factors = self.forms.get(layer), None
        if form and form.kind == "sparse":
            weight = two_of_four(weight, covariance_of(x), taps_of(layer))
        elif form and form.keep and form.keep < min(weight.shape):
            after, before, _ = directions(weight, covariance_of(x), self.survey.gains[layer][outputs])
            factors = _balanced(after[:, : form.keep], before[: form.keep], x)
            weight = factors[0] @ factors[1]
        full, bias = torch.zeros_like(old), layer.args[2].meta["val"].clone()
        full[outputs[:, None] & columns] = weight.flatten()
        bias[outputs] = level - weight @ mean
        return _Refit(full.reshape(shape_of(layer.args[1])), bias, factors)


def _balanced(after: Tensor, before: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The channels between the factors share one scale, and the weights of a second factor's row share one step."""
    middle = (x @ before.T).square().mean(0).sqrt()
    sizes = (middle + 1e-3 * middle.max() + 1e-30).sqrt()
    return after * sizes, before / sizes[:, None]


def _aim(layer: Node, whole: Values, cut: Values) -> tuple[Node, list[Tensor]]:
    """A layer that ends a residual branch is fitted to the sum, so that it also makes up for the shortcut's error.

    Gives the node, its values in the whole graph, and what the cut graph adds to the layer's result, if anything.
    """
    user = sole_user(layer)
    if user and user.target is aten.add.Tensor:
        for other in user.all_input_nodes:
            if other < layer and not is_constant(other) and shape_of(other) == shape_of(layer):
                return user, [whole[layer] + whole[other], cut[other]]
    return layer, [whole[layer]]


def _bounds(node: Node) -> tuple[float, float]:
    """Beyond which the value of a node does not matter."""
    user: Any = sole_user(node)
    low, high = user.args[1:3] if user and user.target is aten.clamp.default else (None, None)
    return -torch.inf if low is None else low, torch.inf if high is None else high
