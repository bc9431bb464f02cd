"""Moves the gain and offset of an input or output into the layers beside it, so that no tensor has the raw values."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from armc.graph.driver import erase_unused
from armc.graph.formulas import lookup
from armc.graph.primitives import VIEWS, WEIGHTED, channel_axis, shrunk
from armc.graph.symbol import (
    arguments,
    aten,
    call_like,
    is_constant,
    node_of,
    origin_of,
    shape_of,
    sole_user,
    tensor_of,
)
from armc.measure.equivalence import decides


class Affine(NamedTuple):
    """The model's tensor is `gain * stored + offset`. Both are in float64, and broadcast against it."""

    gain: Tensor
    offset: Tensor

    def moved(self, function: Any, shape: tuple[int, ...]) -> Affine:
        return Affine(*(shrunk(function(part.expand(shape))) for part in self))


_UNCHANGED = Affine(torch.ones((), dtype=torch.float64), torch.zeros((), dtype=torch.float64))


def ill_conditioning(affine: Affine) -> float:
    """How many times finer the steps of the quietest feature are than those of one scale for all."""
    return ((affine.gain.abs() + affine.offset.abs()).max() / affine.gain.abs().min()).item()


def _own_affine(node: Any) -> Affine | None:
    """What a node does to its first operand, if it only scales and shifts it."""
    if node.target is lookup and all(name in ("mul", "add") for name, _ in node.args[1]):
        start, first, second = lookup(torch.arange(3, dtype=torch.float64), node.args[1])
        return Affine(first - start, start) if torch.isclose(second - first, first - start) else None
    if node.target not in (aten.mul.Tensor, aten.add.Tensor) or not is_constant(node.args[1]) or node.kwargs:
        return None
    if shape_of(node.args[0]) != shape_of(node):
        return None
    constant = node.args[1].meta["val"].double()
    return (
        _UNCHANGED._replace(gain=constant) if node.target is aten.mul.Tensor else _UNCHANGED._replace(offset=constant)
    )


def _per_channel(affine: Affine, layer: Any, shape: tuple[int, ...]) -> Affine | None:
    parts, axis = [shrunk(part.expand(shape)) for part in affine], channel_axis(layer)
    if any(part.numel() != part.shape[axis] for part in parts):
        return None
    return Affine(*(part.flatten().expand(shape[axis]) for part in parts))


def _carried(user: Any, operand: Node, affine: Affine) -> Affine | None:
    """The affine of a user's result, if it only moves, scales or shifts its operand."""
    if user.target in (*VIEWS, aten.slice.Tensor):
        return affine.moved(lambda part: user.target(part, *user.args[1:]), shape_of(user.args[0]))
    if user.target is aten.cat.default:
        pieces = [(shape_of(x), affine if x is operand else _UNCHANGED) for x in user.args[0]]
        gains, offsets = zip(*([part.expand(shape) for part in each] for shape, each in pieces), strict=True)
        return Affine(shrunk(torch.cat(gains, user.args[1])), shrunk(torch.cat(offsets, user.args[1])))
    own = _own_affine(user)
    return own and Affine(affine.gain * own.gain, affine.offset * own.gain + own.offset)


def _columns(user: Any, affine: Affine) -> Affine | None:
    """The affine as a layer can take it into its weights and bias."""
    if user.target not in WEIGHTED or not affine.gain.all():
        return None
    return _per_channel(affine, user, shape_of(user.args[0]))


def _is_padded(layer: Any) -> bool:
    return layer.target is aten.conv2d.default and any(layer.args[4])


def _restorations(node: Node, affine: Affine) -> Iterator[tuple[Node, Affine]]:
    """The operators that need the model's own values."""
    for user in node.users:
        if carried := _carried(user, node, affine):
            yield from _restorations(user, carried)
        elif not _columns(user, affine):
            yield user, affine
        elif _is_padded(user):
            yield user, _UNCHANGED._replace(offset=affine.offset / affine.gain)


def is_absorbed(node: Node, affine: Affine, worst: float) -> bool:
    """Whether what remains of an input's affine is mild. A comparison, as with a code for "missing", needs it exact."""
    restored = _restorations(node, affine)
    return all(ill_conditioning(left) <= max(worst, 4) and not decides(user) for user, left in restored)


def substitute(node: Any, affine: Affine, stored: Tensor | None = None) -> None:
    """Makes the users of `node` compute the same from `stored`; for an input, that is the input itself from now on."""
    if stored is None:  # a stand-in takes the old users, so that they can be told from the new ones
        stored = tensor_of(node)
        with node.graph.inserting_after(node):
            stand_in = node.graph.call_function(aten.alias.default)
        stand_in.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(stand_in)
        node = stand_in
    # A concatenation that reads the node by two ways is built twice.
    while user := next(iter(node.users), None):
        before = user.prev
        with node.graph.inserting_before(user), torch.inference_mode():
            carried, result = _carried(user, node, affine), stored
            if user.target is aten.cat.default:
                result = call_like(user, [stored if x is node else tensor_of(x) for x in user.args[0]], user.args[1])
            elif carried and not _own_affine(user):
                result = call_like(user, stored, *user.args[1:])
            elif columns := _columns(user, affine):
                user.replace_all_uses_with(node_of(node.graph, _reading(user, stored, columns)))
            elif not carried:
                user.replace_input_with(node, node_of(node.graph, stored * affine.gain.float() + affine.offset.float()))
        while (before := before.next) is not user:
            before.meta.setdefault("origin", origin_of(user))
        if carried:
            substitute(user, carried, result)
        erase_unused([user])
    erase_unused([node])


def _reading(layer: Any, stored: Tensor, columns: Affine) -> Tensor:
    _, weight, bias, *geometry = arguments(layer)
    groups = geometry[3] if geometry else 1

    def times(values: Tensor) -> Tensor:
        factors = values.reshape(groups, 1, -1, *[1] * (weight.dim() - 2))
        return (weight.unflatten(0, (groups, -1)) * factors).flatten(0, 1)

    if _is_padded(layer):  # in the bias, the offset would count at the padding too
        stored = stored + (columns.offset / columns.gain).float()[:, None, None]
    else:
        bias = bias + times(columns.offset).flatten(1).sum(1)
    return call_like(layer, stored, times(columns.gain).float(), bias.float(), *geometry)


def normalized(node: Any, affine: Affine, is_private: bool = True) -> Tensor:
    """`(node - offset) / gain`, worked into the operators that only this output needs."""
    shape, is_private = shape_of(node), is_private and bool(sole_user(node))
    source: Any = node.args[0] if node.args else None
    if node.target is aten.reshape.default:
        inner = affine.moved(lambda part: part.reshape(shape_of(source)), shape)
        return call_like(node, normalized(source, inner, is_private), *node.args[1:])
    if node.target is aten.permute.default:
        inner = affine.moved(lambda part: part.movedim([*range(len(shape))], node.args[1]), shape)
        return call_like(node, normalized(source, inner, is_private), *node.args[1:])
    if node.target is aten.cat.default:
        pieces, start, axis = [], 0, node.args[1]
        for piece in source:
            length = shape_of(piece)[axis]
            inner = Affine(*(shrunk(part.expand(shape).narrow(axis, start, length)) for part in affine))
            pieces.append(normalized(piece, inner, is_private))
            start += length
        return call_like(node, pieces, axis)
    if (own := _own_affine(node)) and own.gain.all():
        return normalized(source, Affine(affine.gain / own.gain, (affine.offset - own.offset) / own.gain), is_private)
    if node.target in WEIGHTED and is_private and (rows := _per_channel(affine, node, shape)):
        x, weight, bias, *geometry = arguments(node)
        weight = weight / rows.gain.reshape(-1, *[1] * (weight.dim() - 1))
        return call_like(node, x, weight.float(), ((bias - rows.offset) / rows.gain).float(), *geometry)
    return tensor_of(node) * (1 / affine.gain).float() + (-affine.offset / affine.gain).float()
