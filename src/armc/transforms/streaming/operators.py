"""How each operator runs on chunks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.errors import CannotLowerError
from armc.graph.primitives import HUGE, POINTWISE
from armc.graph.symbol import aten, call, is_constant, shape_of
from armc.transforms.streaming.timeline import StepError, Stream, Timeline, padded

LOOKS_AHEAD = "it looks ahead without bound, so it cannot be streamed; make it causal"
RECURRENT = (aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input)


class NeedsWindowError(Exception):
    """The operator sums up time. It runs on the latest window, and gives one answer a call."""


@dataclass(frozen=True)
class Site:
    """One node of the whole window's graph."""

    time: Timeline
    node: Any
    wholes: dict[Node, Any]

    def apply(self, *args: Any) -> Any:
        return call(self.time.graph, self.node.target, *args, **self.node.kwargs)

    def stream(self, chunk: Tensor, axis: int, delay: int) -> Stream:
        return Stream(chunk, axis, delay, self.wholes[self.node])

    def resized(self, axis: int, size: int) -> list[int]:
        shape = list(shape_of(self.node))
        shape[axis] = size
        return shape


RULES: dict[Any, Callable[..., Any]] = {}


def streams(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def _aligned(site: Site, operands: Sequence[Any]) -> tuple[list[Any], Stream]:
    """Chunks of the same positions, and a stream that says which."""
    rank, flowing = len(shape_of(site.node)), [x for x in operands if isinstance(x, Stream)]
    if len({(x.axis - x.chunk.dim(), x.size, x.length) for x in flowing}) > 1:
        raise CannotLowerError(f"it relates positions that lie apart: {LOOKS_AHEAD}")
    like = site.time.delayed(flowing[0], max(x.delay for x in flowing))
    axis = like.axis - like.chunk.dim()

    def chunk(x: Any) -> Any:
        if isinstance(x, Stream):
            return site.time.delayed(x, like.delay).chunk
        if not isinstance(x, Tensor) or x.dim() < -axis or x.shape[axis] == 1:
            return x
        if not is_constant(x):
            raise CannotLowerError("another input runs along time too; stack them as channels of the first input")
        return site.time.constant(x, like)

    return list(map(chunk, operands)), replace(like, axis=rank + axis)


@streams(*POINTWISE)
def pointwise(site: Site, *operands: Any) -> Stream:
    chunks, like = _aligned(site, operands)
    return site.stream(site.apply(*chunks), like.axis, like.delay)


def _across_time(site: Site, x: Stream, *rest: Any) -> Stream:
    """For an operator that leaves the time axis where it is."""
    return site.stream(site.apply(x.chunk, *rest), x.axis, x.delay)


@streams(aten.linear.default)
def linear(site: Site, x: Stream, *rest: Any) -> Stream:
    if x.axis != x.chunk.dim() - 1:
        return _across_time(site, x, *rest)
    if shape_of(site.node)[-1] == x.length:
        raise CannotLowerError(f"it mixes all positions: {LOOKS_AHEAD}")
    raise NeedsWindowError


@streams(aten.softmax.int, aten.flip.default, aten.index_select.default)
def along_axes(site: Site, x: Any, axes: Any, *rest: Any) -> Stream:
    if rest and isinstance(rest[0], Stream):  # an embedding
        if isinstance(x, Stream):
            raise CannotLowerError(LOOKS_AHEAD)
        return site.stream(site.apply(x, axes, rest[0].chunk), axes % x.dim(), rest[0].delay)
    if x.axis not in [axis % x.chunk.dim() for axis in (axes if isinstance(axes, list | tuple) else [axes])]:
        return _across_time(site, x, axes, *rest)
    if site.node.target is aten.softmax.int:  # as in attentive pooling
        raise NeedsWindowError
    raise CannotLowerError(LOOKS_AHEAD)


@streams(aten.sum.dim_IntList, aten.amax.default, aten.argmax.default)
def reduction(site: Site, x: Stream, axes: Any, keeps: bool) -> Stream:
    rank = x.chunk.dim()
    reduced = [axis % rank for axis in ([axes] if isinstance(axes, int) else axes or range(rank))]
    if x.axis in reduced:
        raise NeedsWindowError
    axis = x.axis if keeps else x.axis - sum(each < x.axis for each in reduced)
    return site.stream(site.apply(x.chunk, axes, keeps), axis, x.delay)


@streams(aten.bmm.default)
def product(site: Site, a: Any, b: Any) -> Stream:
    if all(x.axis == 0 for x in (a, b) if isinstance(x, Stream)):
        return pointwise(site, a, b)
    if any(isinstance(x, Stream) and x.axis == summed for x, summed in ((a, 2), (b, 1))):
        raise NeedsWindowError
    if isinstance(a, Stream) and isinstance(b, Stream):
        raise CannotLowerError(
            f"it relates every position to every other: {LOOKS_AHEAD}, with a mask for a bounded past"
        )
    x = a if isinstance(a, Stream) else b
    return site.stream(site.apply(*(x.chunk if each is x else each for each in (a, b))), x.axis, x.delay)


@streams(aten.permute.default)
def permute(site: Site, x: Stream, order: list[int]) -> Stream:
    return site.stream(site.apply(x.chunk, order), order.index(x.axis), x.delay)


@streams(aten.expand.default)
def expand(site: Site, x: Stream, _: list[int]) -> Stream:
    axis = x.axis + len(shape_of(site.node)) - x.chunk.dim()
    return site.stream(x.chunk.expand(site.resized(axis, x.size)), axis, x.delay)


@streams(aten.reshape.default)
def reshape(site: Site, x: Stream, _: list[int]) -> Stream:
    """Time has to stay the slowest part of an axis, which then runs faster or slower."""
    shape, before = shape_of(site.node), math.prod(x.whole.shape[: x.axis])
    axis = next((at for at, length in enumerate(shape) if length > 1 and math.prod(shape[:at]) == before), None)
    if axis is None:
        raise NeedsWindowError
    common = math.gcd(x.length, shape[axis])
    old, new = x.length // common, shape[axis] // common
    if x.size % old:
        raise StepError(old // math.gcd(old, x.size))
    x = site.time.delayed(x, x.delay + -x.delay % old)
    return site.stream(x.chunk.reshape(site.resized(axis, x.size // old * new)), axis, x.delay // old * new)


def _with_padding(site: Site, x: Stream, before: int, after: int, value: float) -> Stream:
    """The padding at the end never comes. Negative amounts crop."""
    if before == after == 0:  # layers that read the same stream then share its past
        return x
    if after > 0 and site.time.arrived(x) > x.length:
        raise CannotLowerError("it pads where the signal was cut off before, which a stream has no place for")
    x = site.time.filled(x, value) if before > 0 else x
    return Stream(x.chunk, x.axis, x.delay - before, padded(x.whole, x.axis, before, after, value))


def _under_kernel(site: Site, x: Stream, span: int, stride: int) -> tuple[Tensor, int]:
    """What a sliding window has to see to give one chunk, and that chunk's delay."""
    if x.size % stride:
        raise StepError(stride // math.gcd(stride, x.size))
    delay = -(-(x.delay + span - stride) // stride)
    past = delay * stride - x.delay
    seen = site.time.with_past(x, max(past, 0))
    return seen.narrow(x.axis, max(-past, 0), x.size + span - stride), delay


def _replaced(values: Sequence[int], index: int, value: int) -> list[int]:
    return [value if at == index else each for at, each in enumerate(values)]


@streams(aten.constant_pad_nd.default)
def pad(site: Site, x: Stream, amounts: list[int], value: float) -> Stream:
    at, amounts = 2 * (x.chunk.dim() - 1 - x.axis), [*amounts, *[0] * (2 * x.chunk.dim() - len(amounts))]
    x = _with_padding(site, x, amounts[at], amounts[at + 1], value)
    amounts[at : at + 2] = 0, 0
    return site.stream(site.apply(x.chunk, amounts, value) if any(amounts) else x.chunk, x.axis, x.delay)


@streams(aten.slice.Tensor)
def cut(site: Site, x: Stream, axis: int, start: int | None, stop: int | None, step: int) -> Stream:
    if axis % x.chunk.dim() != x.axis:
        return _across_time(site, x, axis, start, stop, step)
    x = _with_padding(site, x, -range(x.length)[start:stop].start, 0, 0)
    seen, delay = _under_kernel(site, x, 1, step)
    return site.stream(aten.slice(seen, x.axis, 0, None, step), x.axis, delay)


@streams(aten.conv2d.default)
def convolution(site: Site, x: Stream, weight: Tensor, bias: Tensor, *geometry: Any) -> Stream:
    stride, padding, dilation, groups = geometry
    if x.axis == 0:
        return _across_time(site, x, weight, bias, *geometry)
    if x.axis == 1:
        raise CannotLowerError(f"it takes the positions as channels: {LOOKS_AHEAD}")
    side = x.axis - 2
    x = _with_padding(site, x, padding[side], padding[side], 0)
    seen, delay = _under_kernel(site, x, (weight.shape[x.axis] - 1) * dilation[side] + 1, stride[side])
    return site.stream(
        site.apply(seen, weight, bias, stride, _replaced(padding, side, 0), dilation, groups), x.axis, delay
    )


@streams(aten.max_pool2d.default)
def max_pool(site: Site, x: Stream, kernel: list[int], stride: list[int], padding: list[int], *rest: Any) -> Stream:
    if x.axis < 2:
        return _across_time(site, x, kernel, stride, padding, *rest)
    side = x.axis - 2
    x = _with_padding(site, x, padding[side], padding[side], -HUGE)
    seen, delay = _under_kernel(site, x, kernel[side], stride[side])
    return site.stream(site.apply(seen, kernel, stride, _replaced(padding, side, 0), *rest), x.axis, delay)


@streams(aten.upsample_nearest2d.default, aten.upsample_bilinear2d.default)
def resize(site: Site, x: Stream, size: list[int], *rest: Any) -> Stream:
    factor, left = divmod(shape_of(site.node)[x.axis], x.length)
    if left or (factor > 1 and site.node.target is aten.upsample_bilinear2d.default):
        raise CannotLowerError("it interpolates along time; use nearest neighbours and a whole factor")
    return site.stream(site.apply(x.chunk, site.resized(x.axis, x.size * factor)[2:], *rest), x.axis, x.delay * factor)


@streams(aten.cat.default)
def concatenate(site: Site, pieces: list[Any], axis: int) -> Stream:
    """Along any axis but time, for which see `edges`."""
    chunks, like = _aligned(site, pieces)
    return site.stream(site.apply(chunks, axis), like.axis, like.delay)


@streams(*RECURRENT)
def recurrent(site: Site, x: Stream, initial: Any, *rest: Any) -> list[Any]:
    *_, is_bidirectional, batch_first = rest
    starts = list(initial) if isinstance(initial, list | tuple) else [initial]
    if x.axis == (0 if batch_first else 1):  # each position is a sequence of its own, as in a dual-path model
        starts = [each.narrow(1, 0, 1).expand(-1, x.size, -1).contiguous() for each in starts]
        y, *finals = _run(site, x.chunk, starts, rest)
        whole, *whole_finals = site.wholes[site.node]
        return [
            Stream(y, x.axis, x.delay, whole),
            *(Stream(a, 1, x.delay, b) for a, b in zip(finals, whole_finals, strict=True)),
        ]
    if is_bidirectional or x.axis == 2:
        raise CannotLowerError(LOOKS_AHEAD)
    if not all(map(is_constant, starts)):
        raise CannotLowerError("its first state is not constant; leave it out, since a stream keeps its own")
    x = site.time.delayed(x, max(x.delay, 0))
    flags = site.time.has_begun(x.size, x.delay) if x.delay else None
    state = remembered = [site.time.remember(each) for each in starts]
    outputs, boundary = [], x.delay % x.size
    for start, stop in ((0, boundary), (boundary, x.size)) if boundary else ((0, x.size),):
        y, *state = _run(site, x.chunk.narrow(x.axis, start, stop - start), state, rest)
        outputs.append(y)
        if flags is not None:  # steps before the signal's first leave no trace
            state = [first + (each - first) * flags[stop - 1 : stop] for first, each in zip(starts, state, strict=True)]
    for old, new in zip(remembered, state, strict=True):
        site.time.update(old, new)
    return [Stream(torch.cat(outputs, x.axis), x.axis, x.delay, site.wholes[site.node][0]), *state]


def _run(site: Site, x: Tensor, state: list[Tensor], rest: Sequence[Any]) -> Any:
    initial = state if site.node.target is aten.lstm.input else state[0]
    return call(site.time.graph, site.node.target, x, initial, *rest)
