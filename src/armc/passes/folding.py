"""Folding constant gains and offsets into the weights beside them, and computing nothing twice."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from armc.graph.primitives import VIEWS, WEIGHTED, channel_axis, shrunk, views_above
from armc.graph.symbol import arguments, aten, call_like, is_constant, is_float, shape_of, sole_user, tensor_of
from armc.registry import rewrites

MAX_COMPARED = 64  # readers of one tensor, among which duplicates are looked for
_AFFINE = (aten.mul.Tensor, aten.add.Tensor)


def _constant_operand(node: Any) -> Tensor | None:
    """The constant that `node` multiplies a whole float tensor by, or adds to it."""
    if node.target not in _AFFINE or node.kwargs or not is_float(node) or not is_constant(node.args[1]):
        return None
    x, constant = node.args
    return constant.meta["val"] if is_float(x) and not is_constant(x) and shape_of(x) == shape_of(node) else None


def _per_channel(constant: Tensor, axis: int) -> Tensor | None:
    small = shrunk(constant)
    if small.numel() != small.shape[axis] or not small.isfinite().all() or small.abs().max() >= 1e4:
        return None
    return small.flatten().expand(constant.shape[axis]).float()


def _replay(views: list[Node], x: Tensor) -> Tensor:
    for view in reversed(views):
        x = call_like(view, x, view.args[1])
    return x


@rewrites("aten", *_AFFINE)
def fold_into_producer(node: Any) -> Tensor | None:
    """conv or linear, then batch norm or another per-channel gain or offset -> conv or linear"""
    if (constant := _constant_operand(node)) is None:
        return None
    layer, views = views_above(node.args[0])
    if not sole_user(layer):
        return None
    if layer.target is aten.bmm.default and node.target is aten.mul.Tensor and constant.numel() == 1:
        a, b = arguments(layer)
        absorbs = views_above(layer.args[0])[0]  # type: ignore[arg-type]
        return (
            _replay(views, call_like(layer, a * constant.item(), b))
            if absorbs.target in WEIGHTED and sole_user(absorbs)
            else None
        )
    if layer.target not in WEIGHTED or not all(map(is_constant, layer.args[1:3])):
        return None
    constant = constant.expand(shape_of(node))
    for view in views:
        source, order = cast(Any, view.args)
        is_reshape = view.target is aten.reshape.default
        constant = constant.reshape(shape_of(source)) if is_reshape else constant.movedim([*range(len(order))], order)
    x, weight, bias, *rest = arguments(layer)
    if x.dim() < weight.dim() - 1 or (values := _per_channel(constant, channel_axis(layer))) is None:
        return None
    if node.target is aten.add.Tensor:
        return _replay(views, call_like(layer, x, weight, bias + values, *rest))
    return _replay(
        views, call_like(layer, x, weight * values.reshape(-1, *[1] * (weight.dim() - 1)), bias * values, *rest)
    )


def _feeds_only_weights(node: Node) -> bool:
    return all(user.target in WEIGHTED or (user.target in VIEWS and _feeds_only_weights(user)) for user in node.users)


@rewrites("aten", *WEIGHTED)
def fold_into_consumer(node: Any) -> Tensor | None:
    """a per-channel gain or offset, then conv or linear -> conv or linear"""
    source, views = node.args[0], []
    while source.target in VIEWS:
        views.append(source)
        source = source.args[0]
    constant = _constant_operand(source)
    if constant is None or not _feeds_only_weights(source) or not all(map(is_constant, node.args[1:3])):
        return None
    _, weight, bias, *rest = arguments(node)
    values = _per_channel(_replay(views, constant.expand(shape_of(source))), channel_axis(node))
    groups, padded = (rest[3], any(rest[1])) if rest else (1, False)
    if values is None or weight.dim() < 2 or (padded and source.target is aten.add.Tensor):
        return None
    columns = values.reshape(groups, 1, -1, *[1] * (weight.dim() - 2))
    product = (weight.unflatten(0, (groups, -1)) * columns).flatten(0, 1)
    x = _replay(views, tensor_of(source.args[0]))
    if source.target is aten.mul.Tensor:
        return call_like(node, x, product, bias, *rest)
    return call_like(node, x, weight, bias + product.flatten(1).sum(1), *rest)


@rewrites("fuse", aten.add.Tensor)
def affine_to_depthwise(node: Any) -> Tensor | None:
    """x * gain + offset per channel -> a 1x1 depthwise convolution"""
    # One pass with a scale and a 32-bit offset per channel, where MUL and ADD take two with 8-bit constants.
    offset, product = _constant_operand(node), node.args[0]
    if offset is None or product.target is not aten.mul.Tensor or not sole_user(product):
        return None
    if (gain := _constant_operand(product)) is None:
        return None
    gain, offset = torch.broadcast_tensors(gain, offset)
    axes = [axis for axis, length in enumerate(gain.shape) if length > 1]
    x = tensor_of(product.args[0])
    if len(axes) != 1 or gain.dim() != x.dim() or offset.abs().max() >= 1e4:
        return None
    channels, moved = gain.numel(), x.movedim(axes[0], 0)
    images = x if x.dim() == 4 and axes == [1] else moved.reshape(1, channels, 1, -1)
    y = aten.conv2d.default(images, gain.reshape(-1, 1, 1, 1), offset.flatten(), [1, 1], [0, 0], [1, 1], channels)
    return y if images is x else y.reshape(moved.shape).movedim(0, axes[0])


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple | list):
        return isinstance(b, tuple | list) and len(a) == len(b) and all(map(_same, a, b, strict=True))
    if isinstance(a, Node) and isinstance(b, Node) and is_constant(a) and is_constant(b):
        return a.meta["val"].dtype is b.meta["val"].dtype and torch.equal(a.meta["val"], b.meta["val"])
    return type(a) is type(b) and a == b


@rewrites("aten")
def merge_duplicates(node: Node) -> Tensor | None:
    """the same operator on the same inputs twice -> once"""
    source = next((operand for operand in node.all_input_nodes if not is_constant(operand)), None)
    if source is None or not isinstance(node.meta["val"], Tensor) or len(source.users) > MAX_COMPARED:
        return None
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return None
    for other in source.users:
        if (
            other.target is node.target
            and other < node
            and other.kwargs == node.kwargs
            and _same(other.args, node.args)
        ):
            return tensor_of(other)
    return None


@rewrites("aten", *WEIGHTED)
def fold_sums_into_weights(node: Any) -> Tensor | None:
    """conv(cat(a, a + b)) -> conv(cat(a, b)), with the weights of the sum added to those of a"""
    joined, axis = node.args[0], channel_axis(node)
    if joined.target is not aten.cat.default or joined.args[1] != axis or not sole_user(joined):
        return None
    pieces, (_, weight, *rest) = list(joined.args[0]), arguments(node)
    if not is_constant(weight) or weight.shape[1] != shape_of(joined)[axis]:
        return None
    for index, piece in enumerate(pieces):
        if piece.target is not aten.add.Tensor or piece.kwargs or not sole_user(piece) or pieces.count(piece) > 1:
            continue
        for twice, other in (piece.args, piece.args[::-1]):
            if twice in pieces and isinstance(other, Node) and shape_of(twice) == shape_of(other):
                columns = list(weight.split([shape_of(x)[axis] for x in pieces], 1))
                columns[pieces.index(twice)] = columns[pieces.index(twice)] + columns[index]
                pieces[index] = other
                return call_like(node, call_like(joined, [*map(tensor_of, pieces)], axis), torch.cat(columns, 1), *rest)
    return None
