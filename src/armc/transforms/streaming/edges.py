"""What is put before the signal along time: constants, or its own start mirrored or repeated."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from armc.errors import CannotLowerError
from armc.graph.primitives import has
from armc.graph.symbol import aten, is_constant, shape_of
from armc.transforms.streaming.operators import LOOKS_AHEAD, Site
from armc.transforms.streaming.timeline import Stream, padded

_UNKNOWN = -1


def extended(site: Site, x: Stream, before: Tensor, sources: Tensor) -> Stream:
    """`x` behind `before`, except where `sources` names the position of `x` that goes there.

    The chunk is held back until the call by which those positions have come. In that call they are put in place.
    """
    time, count, axis = site.time, len(sources), x.axis
    if x.delay <= 0 and (sources == _UNKNOWN).all():
        return site.stream(x.chunk, axis, x.delay - count)
    x = time.delayed(x, max(x.delay, 0))
    call = -(-(int(sources.max()) + 1 + x.delay) // x.size) - 1 if (sources != _UNKNOWN).any() else 0
    call = max(call, -(-x.delay // x.size) - 1)
    past = max(count + call * x.size - x.delay, 0)  # so that in this call the register reaches back to the start
    zero = past + x.delay - call * x.size  # where position zero of x then lies
    initial = padded(x.whole.narrow(axis, 0, 0), axis, max(past, 1), 0)
    is_now = (time.shifted(torch.eye(call + 1)[call], torch.zeros(1), 0)[:1] > 0.5).reshape([1] * x.chunk.dim())
    register = time.remember(initial)
    joined = torch.cat([register, x.chunk], axis)
    zero += initial.shape[axis] - past
    start = joined.index_select(axis, zero + sources) if (sources != _UNKNOWN).all() else before
    start = torch.where(is_now, start, joined.narrow(axis, zero - count, count))
    pieces = joined.narrow(axis, 0, zero - count), start, joined.narrow(axis, zero, joined.shape[axis] - zero)
    joined = torch.cat([piece for piece in pieces if piece.numel()], axis)
    time.update(register, joined.narrow(axis, x.size, initial.shape[axis]))
    return site.stream(joined.narrow(axis, 0, x.size), axis, x.delay + initial.shape[axis] - count)


def concatenated(site: Site, value_of: Callable[[Node], Any]) -> Stream | None:
    """None unless the node joins pieces along time. What follows the signal never comes, and is left out."""
    pieces, axis = site.node.args[0], site.node.args[1] % len(shape_of(site.node))
    variables = [piece for piece in pieces if not is_constant(piece)]
    signal = max(variables, key=lambda piece: shape_of(piece)[axis])
    x = value_of(signal)
    if not isinstance(x, Stream) or x.axis != axis:
        return None
    head, tail = pieces[: pieces.index(signal)], pieces[pieces.index(signal) + 1 :]
    for piece in tail:
        if not is_constant(piece):
            _positions(piece, signal, axis)
    if not head:
        return replace(x, whole=site.wholes[site.node])
    before = torch.cat([site.wholes[piece] for piece in head], axis)
    if all(map(is_constant, head)):
        return extended(site, x, before, torch.full((before.shape[axis],), _UNKNOWN))
    return _mirrored(site, x, torch.cat([_positions(piece, signal, axis) for piece in head]))


def gathered(site: Site, x: Stream, indices: Tensor) -> Stream:
    """Padding that is written as an index of all positions, with a few before and after."""
    first = next(
        (at for at in range(len(indices)) if torch.equal(indices[at : at + x.length], torch.arange(x.length))), None
    )
    if first is None:
        raise CannotLowerError(LOOKS_AHEAD)
    return _mirrored(site, x, indices[:first]) if first else replace(x, whole=site.wholes[site.node])


def _mirrored(site: Site, x: Stream, sources: Tensor) -> Stream:
    if sources.max() > len(sources):
        raise CannotLowerError(f"it pads the start with the end: {LOOKS_AHEAD}")
    return extended(site, x, x.whole.index_select(x.axis, sources), sources)


def _positions(piece: Any, signal: Node, axis: int) -> Tensor:
    """The positions of the signal that a piece is made of."""
    if piece is signal:
        return torch.arange(shape_of(signal)[axis])
    along_time = piece.target in (aten.slice.Tensor, aten.flip.default, aten.index_select.default, aten.expand.default)
    others = [length for at, length in enumerate(shape_of(piece)) if at != axis]
    if (
        not along_time
        or not has(piece, "moves")
        or others != [n for at, n in enumerate(shape_of(signal)) if at != axis]
    ):
        raise CannotLowerError("it joins different signals end to end, which cannot be streamed")
    ramp = _positions(piece.args[0], signal, axis)
    ramp = ramp.reshape(-1, *[1] * (len(shape_of(piece)) - axis - 1)).expand(shape_of(piece.args[0]))
    moved = piece.target(ramp, *map_arg(piece.args[1:], lambda x: x.meta["val"]))
    return moved.movedim(axis, -1).reshape(-1, shape_of(piece)[axis])[0]
