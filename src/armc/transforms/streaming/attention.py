"""Attention whose mask admits a band of positions around each query."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from armc.errors import CannotLowerError
from armc.graph.primitives import HUGE, POINTWISE
from armc.graph.symbol import aten, is_constant, origin_of, shape_of
from armc.transforms.streaming.operators import LOOKS_AHEAD, Site
from armc.transforms.streaming.timeline import Stream


def _steps_from_logits(weights: Any) -> tuple[Any, list[Any]] | None:
    """The product of queries and keys, and the steps from there to the weights, if those hold a softmax."""
    steps: list[Any] = []
    while weights.target in (*POINTWISE, aten.softmax.int, aten.reshape.default):
        variables = [x for x in weights.all_input_nodes if not is_constant(x)]
        if len(variables) != 1 or shape_of(variables[0])[-2:] != shape_of(weights)[-2:]:
            return None
        steps.insert(0, weights)
        weights = variables[0]
    has_softmax = any(step.target is aten.softmax.int for step in steps)
    return (weights, steps) if has_softmax and weights.target is aten.bmm.default else None


def _replay(steps: list[Any], x: Tensor, cut: Callable[[Tensor], Tensor], mask: Callable[[Tensor], Tensor]) -> Tensor:
    for step in steps:
        if step.target is aten.reshape.default:
            x = x.reshape(*shape_of(step)[:-2], *x.shape[-2:])
            continue
        x = mask(x) if step.target is aten.softmax.int else x
        operands = (a if not isinstance(a, Node) else cut(a.meta["val"]) if is_constant(a) else x for a in step.args)
        x = step.target(*operands, **step.kwargs)
    return x


def attended(site: Site, value_of: Callable[[Node], Any]) -> Stream | None:
    """None unless the node is `softmax(queries @ keys) @ values`, with all three along time."""
    if (found := _steps_from_logits(site.node.args[0])) is None:
        return None
    logits, steps = found
    queries, keys, values = map(value_of, (*logits.args, site.node.args[1]))
    if [x.axis if isinstance(x, Stream) else None for x in (queries, keys, values)] != [1, 2, 1]:
        return None
    if len({(x.size, x.length) for x in (queries, keys, values)}) > 1:
        raise CannotLowerError("its queries and keys run at different rates, which cannot be streamed")
    time, size, length = site.time, queries.size, queries.length
    weights = _replay(steps, torch.zeros(shape_of(logits)), lambda constant: constant, lambda x: x)
    rows, columns = weights.any(0).nonzero().T
    past, ahead = int((rows - columns).max()), max(int((columns - rows).max()), 0)
    if ahead >= length - 1:
        raise CannotLowerError(LOOKS_AHEAD)
    if past >= length - 1:
        raise CannotLowerError("it attends to the whole past, which grows without bound; mask all but the latest")
    delay = max(queries.delay - ahead, keys.delay, values.delay, 0)
    distances = torch.arange(size)[:, None] + past - torch.arange(size + past + ahead)  # from each key to each query

    def cut(constant: Tensor) -> Tensor:
        if max(constant.shape[-2:], default=1) == 1:
            return constant
        whole = constant.expand(*constant.shape[:-2], length, length)
        if not torch.equal(whole[..., 1:, 1:], whole[..., :-1, :-1]):
            raise CannotLowerError("its mask or bias depends on the position in the window; use relative positions")
        return whole[..., distances.clamp(0, length - 1), (-distances).clamp(0, length - 1)]

    def mask(x: Tensor) -> Tensor:
        """Hides the keys from before the signal's start."""
        flags = time.shifted(torch.zeros(delay + past + ahead), torch.ones(size), 0)[: size + past + ahead]
        return torch.where(flags > 0.5, x, -HUGE)

    time.layer = origin_of(site.node).layer
    recent_keys, recent_values = (time.with_past(time.delayed(x, delay), past + ahead) for x in (keys, values))
    recent_weights = _replay(steps, torch.bmm(time.delayed(queries, delay + ahead).chunk, recent_keys), cut, mask)
    return site.stream(site.apply(recent_weights, recent_values), 1, delay + ahead)
