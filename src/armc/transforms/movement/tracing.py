"""Where each element of a tensor comes from, if operators that only move data made it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from armc.graph.primitives import VIEWS
from armc.graph.symbol import aten, is_constant, is_float, shape_of

_MAX_MOVES = 256


def is_move(node: Any) -> bool:
    """Whether a node rearranges variable tensors in a fixed way."""
    if not is_float(node) or "fixed_encoding" in node.meta:
        return False
    if node.target is aten.index_select.default:
        return is_constant(node.args[2])
    moves = (*VIEWS, aten.slice.Tensor, aten.cat.default, aten.flip.default)
    return node.target in moves and not any(map(is_constant, node.all_input_nodes))


@dataclass(frozen=True)
class Trace:
    moves: list[Node]
    sources: list[Node]  # in the graph's order
    positions: Tensor  # of each element, among those of all the sources in a row


def trace(end: Node) -> Trace | None:
    found, pending = {end}, [end]
    while pending and len(found) <= _MAX_MOVES:
        if is_move(node := pending.pop()):
            pending += (new := [x for x in node.all_input_nodes if x not in found and not is_constant(x)])
            found.update(new)
    if pending:
        return None
    moves: list[Any] = sorted(filter(is_move, found))
    sources = sorted(found.difference(moves))
    sizes = [math.prod(shape_of(x)) for x in sources]
    numbers = torch.arange(sum(sizes), dtype=torch.int32).split(sizes)
    positions = {x: each.reshape(shape_of(x)) for x, each in zip(sources, numbers, strict=True)}
    for move in moves:
        positions[move] = move.target(*map_arg(move.args, lambda x: positions.get(x, x.meta["val"])))
    return Trace(moves, sources, positions[end])
