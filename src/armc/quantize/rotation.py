"""Spreads the few huge channels of a transformer's residual stream over all, so that 8 bits can hold it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.passes.graph import aten, shape_of
from armc.passes.streams import mixes_channels, stream_of, transform
from armc.quantize.plan import Plan
from armc.registry import rewrites


def _length_axis(node: Any) -> int | None:
    """The axis along which `node` squares a tensor only to add the squares up. A rotation keeps that sum."""
    if node.target is not aten.mul.Tensor or node.args[0] is not node.args[1] or len(node.users) != 1:
        return None
    (total,) = node.users
    return total.args[1][0] if total.target is aten.sum.dim_IntList and len(total.args[1]) == 1 else None


def _readers(x: Node, axis: int) -> list[Node]:
    return [user for user in x.users if _length_axis(user) == axis or mixes_channels(user, axis)]


def _rotation(size: int) -> Tensor:
    """The DCT-IV, whose entries are all small, after random signs."""
    halves = torch.arange(size, dtype=torch.float64) + 0.5
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (signs * (torch.outer(halves, halves) * math.pi / size).cos() * math.sqrt(2 / size)).float()


@rewrites("quantize")
def rotate_streams(plan: Plan) -> list[Node]:
    """a residual stream that only RMS norms and layers read -> the same rotated, by those layers' weights"""
    shared = {node for users in plan.weight_users if len(users) > 1 for node in users}
    seen: set[Node] = set()
    changed: list[Node] = []
    for node in plan.graph.nodes:
        if (axis := _length_axis(node)) is None or node.args[0] in seen:
            continue
        stream = stream_of(node.args[0], axis, _readers) or {}
        seen.update(stream)
        layers: list[Any] = [u for x, place in stream.items() for u in x.users if mixes_channels(u, place)]
        if stream and not shared & {*stream, *layers}:
            rotation = _rotation(shape_of(node)[axis])
            transform(stream, rotation.__rmatmul__)
            for weight in (layer.args[1] for layer in layers):
                weight.meta["val"] = (weight.meta["val"].movedim(1, -1) @ rotation).movedim(-1, 1).contiguous()
            changed += layers
    plan.forget(values=True)
    return changed
