"""The parts of an output, each of which is judged on its own: scores count apart from pixel coordinates.

The graph says which elements come from different operators, and which share a channel. The samples say which
channels differ in scale.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from armc.graph.formulas import formula_of, lookup
from armc.graph.primitives import WEIGHTED, channel_axis, has, is_below_maximum
from armc.graph.symbol import aten, dtype_of, is_constant, is_float, shape_of

_BAND = 4.0  # the ratio of spreads that one part may span
_FEW_CHANNELS = 32  # more are split only at a gap, since a spectrum or an embedding has all sizes
_FEWEST_VALUES = 6  # that tell a channel's spread
_REDUCTIONS = (aten.sum.dim_IntList, aten.amax.default)


class Kind(enum.IntEnum):
    """What an element has been through. A later kind overrules an earlier one."""

    PLAIN = 0
    RECTIFIED = 1  # a quiet channel may just be inactive
    BOUNDED = 2  # the bounds set the scale, however quiet a channel is
    INDEX = 3  # it is right or wrong


class Labels(NamedTuple):
    """For each element."""

    piece: Tensor
    channel: Tensor
    kind: Tensor

    def each(self, function: Callable[[Tensor], Tensor]) -> Labels:
        return Labels(*map(function, self))


def labels_of(output: Node) -> Labels:
    wanted, pending = set(), [output]
    while pending:
        if (node := pending.pop()) not in wanted:
            wanted.add(node)
            pending += _followed(node)
    labels: dict[Node, Labels] = {}
    for number, node in enumerate(sorted(wanted)):
        labels[node] = _carried(node, labels) if _followed(node) else _fresh(node, number)
    return labels[output]


def _moves(node: Any) -> bool:
    if node.target is aten.where.self:  # a slice that is written in place
        return is_constant(node.args[0])
    is_view = getattr(node.target, "is_view", False) and dtype_of(node) is dtype_of(node.args[0])
    is_view = is_view and node.target is not aten.as_strided.default
    is_fixed = node.target is not aten.index_select.default or is_constant(node.args[1])
    return (has(node, "moves") and is_fixed) or is_view


def _followed(node: Any) -> list[Node]:
    """The operands whose labels the node's elements take on."""
    if node.op != "call_function" or dtype_of(node) is torch.bool:
        return []
    operands = [x for x in node.all_input_nodes if isinstance(x.meta["val"], Tensor)]
    if _moves(node):
        return (
            operands[:1]
            if node.target is aten.index_select.default
            else [x for x in operands if dtype_of(x) is not torch.bool]
        )
    if node.target in _REDUCTIONS and len(shape_of(node)) == len(shape_of(operands[0])):
        return operands
    if node.target is aten._to_copy.default and dtype_of(operands[0]) is torch.bool:
        return operands
    if node.target is lookup or has(node, "pointwise") or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        whole = [x for x in operands if shape_of(x) == shape_of(node) and not is_constant(x)]
        return sorted(x for x in whole if dtype_of(x) is not torch.bool)[-1:]
    return []


def _fresh(node: Node, number: int) -> Labels:
    shape, kind = shape_of(node), Kind.PLAIN
    if not is_float(node) and not node.meta["val"].is_complex():
        kind = Kind.INDEX
    elif node.target is aten.softmax.int:
        kind = Kind.BOUNDED
    channel = torch.zeros(shape, dtype=torch.int64)
    if axes := [axis for axis, length in enumerate(shape) if length > 1]:
        axis = 1 if len(shape) == 4 and 1 in axes else axes[-1]
        axis = channel_axis(node) if node.target in WEIGHTED else axis
        channel = channel + torch.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    return Labels(torch.full(shape, number), channel, torch.full(shape, kind))


def _carried(node: Any, labels: dict[Node, Labels]) -> Labels:
    followed = _followed(node)
    if _moves(node):
        moved = Labels(*(_moved(node, {x: labels[x][field] for x in followed}) for field in range(3)))
        operand = _moved(node, {x: torch.full(shape_of(x), number) for number, x in enumerate(followed)})
        return moved._replace(piece=_paired(moved.piece, operand))
    piece, channel, kind = labels[followed[0]]
    if node.target in _REDUCTIONS:
        piece, channel, kind = labels[followed[0]].each(lambda x: x.amax(node.args[1] or [], True))
    gains = [x.meta["val"] for x in node.all_input_nodes if is_constant(x) and node.target is aten.mul.Tensor]
    if gains and gains[0].numel() > 1:
        sizes, places = gains[0].abs().double().unique(return_inverse=True)
        piece = _paired(piece, bands_of(sizes)[places])
    if node.target is aten._to_copy.default or not is_float(node):
        return Labels(piece, channel, kind)
    return Labels(piece, channel, kind.where(kind != Kind.INDEX, Kind.PLAIN).clamp(min=_kind_after(node)))


def _paired(first: Tensor, second: Tensor) -> Tensor:
    """A number for each pair of numbers, counted from zero."""
    return (first * (second.max() + 1) + second).unique(return_inverse=True)[1]


def _moved(node: Any, labels: dict[Node, Tensor]) -> Tensor:
    if node.target is aten.constant_pad_nd.default:
        return node.target(labels[node.args[0]], node.args[1], 0)
    # Resizing takes only floats.
    return node.target(
        *map_arg(node.args, lambda x: labels[x].contiguous().double() if x in labels else x.meta["val"])
    ).long()


def _kind_after(node: Any) -> Kind:
    if node.target is aten.clamp.default:
        return Kind.RECTIFIED if None in node.args[1:] or len(node.args) < 3 else Kind.BOUNDED
    if (formula := formula_of(node)) is None:
        return Kind.RECTIFIED if node.target is aten.relu.default else Kind.PLAIN
    if is_below_maximum(node.args[0]):
        return Kind.BOUNDED  # the powers of a softmax
    far = lookup(torch.tensor([[-2e4, -1e4], [1e4, 2e4]]), formula)
    flat_sides = int(torch.isclose(far[:, 0], far[:, 1], atol=1e-6).sum())
    return (Kind.PLAIN, Kind.RECTIFIED, Kind.BOUNDED)[flat_sides]


def logits_of(output: Node) -> Node | None:
    """What a final softmax, sigmoid or the like squashes."""
    node = output
    while len(followed := _followed(node)) == 1:
        if formula_of(node) and _kind_after(node) is Kind.BOUNDED:
            return followed[0].all_input_nodes[0] if is_below_maximum(followed[0]) else followed[0]
        node = followed[0]
    return None


def bands_of(sizes: Tensor) -> Tensor:
    """For each size, the number of its band, counted from the largest."""
    ordered, order = sizes.sort(descending=True, stable=True)
    numbers, number, top, last = [], 0, 0.0, 0.0
    for size in ordered.tolist():
        is_apart = last > _BAND * size if len(sizes) > _FEW_CHANNELS else top > _BAND * size
        if is_apart and size > 0:
            number += 1
            top = 0.0
        top, last = max(top, size), size
        numbers.append(number)
    return torch.tensor(numbers, dtype=torch.int64)[order.argsort()]


def parts_of(labels: Labels, mean: Tensor, variance: Tensor, samples: int) -> Tensor:
    """For each element, the number of its part."""
    piece, channel, kind = labels.each(torch.flatten)
    piece = _paired(piece, kind)
    width = int(channel.max()) + 1
    keys, members = (piece * width + channel).unique(return_inverse=True)
    counts = members.bincount()
    spread = (members.bincount(variance.flatten()) / counts).sqrt()
    level = members.bincount(mean.flatten().abs()) / counts
    kinds = torch.zeros_like(keys).scatter_(0, members, kind)
    has_own_scale = (kinds == Kind.PLAIN) | ((kinds == Kind.RECTIFIED) & (level > spread))
    has_own_scale &= counts * samples >= _FEWEST_VALUES
    bands = torch.zeros_like(keys)
    for number in (keys[has_own_scale] // width).unique():
        within = keys // width == number
        bands[within] = bands_of(spread[within].where(has_own_scale[within], spread[within].max()))
    return _paired(piece, bands[members]).reshape(labels.piece.shape)


def place_of(members: Tensor) -> str:
    """Such as [:, 4:7] or [:, 2:15:3]. Where the elements are not evenly spaced, the span that holds them."""
    spans = []
    for length, indices in zip(members.shape, members.nonzero().T, strict=True):
        indices = indices.unique().tolist()
        step = math.gcd(*(index - indices[0] for index in indices))
        span = f"{indices[0]}:{indices[-1] + 1}" + (f":{step}" if step > 1 else "")
        spans.append(":" if len(indices) == length else span)
    return f"[{', '.join(spans)}]"
