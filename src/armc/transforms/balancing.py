"""Gives each piece of a concatenation its own scale, where only weights read the whole."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import mixes_channels, weight_users
from armc.graph.driver import erase_unused
from armc.graph.evaluation import evaluate
from armc.graph.primitives import HUGE, WEIGHTED
from armc.graph.symbol import (
    arguments,
    aten,
    call,
    call_like,
    is_constant,
    node_of,
    origin_of,
    shape_of,
    sole_user,
    tensor_of,
)
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware
from armc.registry import transforms

_SAMPLES = 8
_MOST = 32.0  # a piece that is all but silent on the samples may not be on other data


def _families(graph: Graph) -> list[list[Any]]:
    """The concatenations that feed only weights. Those that feed the same ones, at each time step, go together."""
    sharing = {node: users for users in weight_users(graph) for node in users}
    families: list[list[Any]] = []
    seen: set[Node] = set()
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        family = [] if node in seen else [node]
        for member in family:
            others = dict.fromkeys(layer.args[0] for user in member.users for layer in sharing.get(user, ()))
            family += [other for other in others if other not in family]
        seen.update(family)
        if family and all(_widths(member) == _widths(node) is not None for member in family):
            families.append(family)
    return families


def _widths(node: Any) -> list[int] | None:
    """Of the pieces, if they are channels that nothing reads but dense layers."""
    if node.target is not aten.cat.default:
        return None
    pieces, axis = node.args
    is_dense = all(mixes_channels(user, axis) for user in node.users)
    return [shape_of(piece)[axis] for piece in pieces] if is_dense else None


def _times(x: Node, factor: Tensor) -> Tensor:
    """Ahead of any resizing or clamp, where the factor is free."""
    if x.target in (aten.upsample_nearest2d.default, aten.upsample_bilinear2d.default) and sole_user(x):
        return call_like(x, _times(x.all_input_nodes[0], factor), *x.args[1:])
    layer: Any = x.args[0] if x.target is aten.clamp.default and sole_user(x) else x
    if layer is not x and layer.target in WEIGHTED and sole_user(layer):  # after a clamp it would take a pass
        source, weight, bias, *rest = arguments(layer)
        bounds = (bound and bound * factor.item() for bound in arguments(x)[1:])
        return call_like(x, call_like(layer, source, weight * factor, bias * factor, *rest), *bounds)
    return tensor_of(x) * factor if is_constant(x) else call(x.graph, aten.mul.Tensor, tensor_of(x), factor)


def _scale(joined: Any, factors: Tensor) -> None:
    pieces, columns = joined.args[0], factors.repeat_interleave(torch.tensor(_widths(joined)))
    for layer in joined.users:
        weight = layer.args[1].meta["val"]
        layer.args[1].meta["val"] = weight / columns.reshape(-1, *[1] * (weight.dim() - 2))
    with joined.graph.inserting_before(joined):
        products = [
            _times(x, factor) if factor > 1 else tensor_of(x) for x, factor in zip(pieces, factors, strict=True)
        ]
        joined.update_arg(0, [node_of(joined.graph, product) for product in products])
    for piece in joined.args[0]:
        for new in (piece, *piece.all_input_nodes):
            new.meta.setdefault("origin", origin_of(joined))


@transforms(needs=("free weights", "no training"))
def balance_concatenations(
    graph: Graph, calibration: Calibration, hardware: Hardware, *, ratio: float = 1.8
) -> list[Node]:
    """conv(cat(a, b)) with ranges more than `ratio` apart -> conv(cat(a * k, b * l)), with the weights divided"""
    # A factor is free: it becomes part of the piece's own scale, or of the copy that CONCAT makes of it.
    families = _families(graph)
    peaks = {piece: 0.0 for family in families for node in family for piece in node.args[0]}

    def observe(node: Node, batch: Tensor) -> None:
        if node in peaks:
            peaks[node] = max(peaks[node], batch.abs().max().item())

    for batch in calibration.batches(graph, calibration.spread(_SAMPLES) if families else []):
        evaluate(graph, batch, observe)
    changed = []
    for family in families:
        reached = torch.tensor([[peaks[piece] for piece in node.args[0]] for node in family]).amax(0)
        factors = (reached.max() / reached).nan_to_num(1, 1).clamp(max=_MOST)
        if factors.max() > ratio and reached.max() < HUGE / 10:
            for node in family:
                _scale(node, factors)
            changed += family
    erase_unused(graph.nodes)
    return changed
