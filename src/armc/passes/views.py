"""Chains of views, rewritten so that lowering moves the least data."""

import math
from typing import Any

import torch
from torch import Tensor

from armc.graph.primitives import POINTWISE, VIEWS, views_above
from armc.graph.symbol import arguments, aten, call_like, is_constant, shape_of, sole_user, tensor_of
from armc.registry import rewrites


@rewrites("aten", *POINTWISE)
def sink_expands(node: Any) -> Tensor | None:
    """op(expand(x), y) -> op(x, y), expanded if need be"""
    expanded = [x for x in node.all_input_nodes if x.target is aten.expand.default]
    if not expanded or any(len(shape_of(x.args[0])) != len(shape_of(x)) for x in expanded):
        return None
    operands = (
        tensor_of(arg.args[0]) if arg in expanded else x for arg, x in zip(node.args, arguments(node), strict=True)
    )
    return call_like(node, *operands).expand(shape_of(node))


def _axes(positions: Tensor, cuts: list[int]) -> list[tuple[int, int]] | None:
    """The lengths and strides, outermost first, of a view that reads these positions. No axis spans one of the cuts."""
    axes: list[tuple[int, int]] = []
    rest = positions
    while len(rest) > 1:
        stride = int(rest[1])
        breaks = (rest != torch.arange(len(rest)) * stride).nonzero()
        length = min([int(breaks[0]) if len(breaks) else len(rest), *(cut // stride for cut in cuts if cut > stride)])
        if length < 2 or len(rest) % length:
            return None
        axes, rest = [(length, stride), *axes], rest[::length]
    lengths, strides = zip(*axes, strict=True)
    if 1 + sum((length - 1) * stride for length, stride in axes) != len(positions):
        return None
    return axes if torch.equal(torch.arange(len(positions)).as_strided(lengths, strides).flatten(), positions) else None


@rewrites("fuse", *VIEWS)
def merge_views(node: Any) -> Tensor | None:
    """reshapes and permutes in a row -> a reshape that only splits axes, one permute, and a reshape"""
    # Splitting and permuting are free in any layout. Merging axes is what moves data, so it should happen once.
    source, above = views_above(node.args[0])
    views: list[Any] = [node, *above]
    user = sole_user(node)
    permutes = [view for view in views if view.target is aten.permute.default]
    if not permutes or len(views) < 2 or (user and user.target in VIEWS) or is_constant(source):
        return None
    shape = shape_of(source)
    positions = torch.arange(math.prod(shape)).reshape(shape)
    cuts = [stride for stride in positions.stride() if stride < positions.numel()]
    for view in reversed(views):
        positions = view.target(positions, view.args[1])
    if positions.numel() < 2 or (axes := _axes(positions.flatten(), cuts)) is None:
        return None
    if len(permutes) == 1 and set(cuts) <= set(torch.empty(shape_of(permutes[0].args[0]), device="meta").stride()):
        return None
    stored = sorted(axes, key=lambda axis: -axis[1])
    split = tensor_of(source).reshape([length for length, _ in stored])
    return split.permute([stored.index(axis) for axis in axes]).reshape(shape_of(node))
