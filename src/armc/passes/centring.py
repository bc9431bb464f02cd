"""The subtraction of a mean, moved into the weights of the layers that make the tensor."""

import math
from typing import Any

from torch import Tensor
from torch.fx import Node

from armc.graph.channels import stream_of, transform
from armc.graph.driver import erase_unused
from armc.graph.symbol import aten, scalar_of, shape_of, sole_user, tensor_of
from armc.registry import rewrites


def _centred_axis(node: Any) -> int | None:
    """The axis on which `node` is x - mean(x)."""
    if node.target is not aten.sub.Tensor or node.args[1].target is not aten.mul.Tensor or not sole_user(node.args[1]):
        return None
    x, (total, factor) = node.args[0], node.args[1].args
    if total.target is not aten.sum.dim_IntList or total.args[0] is not x or not sole_user(total):
        return None
    axis, *others = total.args[1]
    return axis if not others and math.isclose((scalar_of(factor) or 0) * shape_of(x)[axis], 1, rel_tol=1e-6) else None


def _centrings(x: Node, axis: int) -> list[Any]:
    return [user for user in x.users if _centred_axis(user) == axis]


@rewrites("fuse", aten.sub.Tensor)
def centre_weights(node: Any) -> Tensor | None:
    """x - mean(x), where only such norms read a sum of layers -> x, with the mean taken out of the layers' weights"""

    def readers(x: Node, axis: int) -> list[Node]:
        return [part for norm in _centrings(x, axis) for part in (norm, norm.args[1].args[0])]

    if (axis := _centred_axis(node)) is None or (stream := stream_of(node.args[0], axis, readers)) is None:
        return None
    transform(stream, lambda rows: rows - rows.mean(-1, True))
    others = [norm for member in stream.items() for norm in _centrings(*member) if norm is not node]
    for norm in others:
        norm.replace_all_uses_with(norm.args[0])
    erase_unused(others)
    return tensor_of(node.args[0])
