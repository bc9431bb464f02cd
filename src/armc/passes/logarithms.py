"""Logarithms that need not be taken of a rounded value."""

import math
from typing import Any

from torch import Tensor

from armc.graph.primitives import has
from armc.graph.symbol import arguments, aten, call_like, scalar_of
from armc.registry import rewrites

_TINY = 1e-3  # a guard against log(0) is below this


def _is_guard(node: Any) -> bool:
    if node.target is aten.clamp.default:
        return node.args[2] is None and 0 < node.args[1] < _TINY
    return node.target is aten.add.Tensor and not node.kwargs and 0 < (scalar_of(node.args[1]) or 0) < _TINY


@rewrites("aten", aten.log.default)
def log_of_softmax(node: Any) -> Tensor | None:
    """log(softmax(x)), also with a small floor or offset -> log_softmax(x)"""
    # Small probabilities round to zero even in 16 bits, whereas their logarithms are of ordinary size.
    guard = node.args[0] if _is_guard(node.args[0]) else None
    source, moves = (guard or node).args[0], []
    while has(source, "moves") and has(source, "linear") and source.all_input_nodes == [source.args[0]]:
        moves.append(source)
        source = source.args[0]
    if source.target is not aten.softmax.int:
        return None
    y = aten.log_softmax.int(*arguments(source))
    for move in reversed(moves):
        y = call_like(move, y, *move.args[1:])
    if guard is None:
        return y
    if guard.target is aten.clamp.default:
        return y.clamp(min=math.log(guard.args[1]))
    return (y.exp() + arguments(guard)[1]).log()  # one table
