"""Tensors that are known at compile time, and operators that no pass of armc's own takes."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from armc.errors import CannotLowerError
from armc.graph.primitives import PRIMITIVES
from armc.graph.symbol import arguments, aten, call, dtype_of, is_constant, shape_of, tensor_of
from armc.registry import decomposes, rewrites
from armc.torch_compat import (
    decomposition_table,
)

_RANDOM = "an NPU has no random numbers; pass them in as an input"
_FILLED_WITH = {
    **dict.fromkeys((aten.zeros_like, aten.new_zeros, aten.empty_like, aten.new_empty, aten.zero), 0),
    **dict.fromkeys((aten.ones_like, aten.new_ones), 1),
}


def _full(node: Node, value: Any) -> Tensor:
    return call(node.graph, aten.full.default, shape_of(node), value, dtype=dtype_of(node))


@rewrites("aten", aten.full_like, aten.new_full, aten.fill.Scalar, *_FILLED_WITH)
def full_like_to_full(node: Any) -> Tensor:
    """full_like, zeros_like, fill and their kin -> full"""
    return _full(node, _FILLED_WITH.get(node.target.overloadpacket, node.args[-1]))


@rewrites("aten", aten.scalar_tensor)
def scalar_tensor_to_full(node: Node) -> Tensor:
    """scalar_tensor(value) -> full((), value)"""
    return _full(node, node.args[0])


@decomposes(aten.fill.Tensor, aten.copy)
def decompose_copy(x: Tensor, source: Tensor, *_: Any) -> Tensor:
    """copy(x, source), fill(x, source) -> source, expanded"""
    return source.expand(x.shape)


def _keywords(node: Node) -> Any:
    return map_arg(node.kwargs, tensor_of)


@rewrites("aten")
def fold_constants(node: Any) -> Any:
    """an operator on constants -> its result"""
    if isinstance(node.meta["val"], Tensor) and node.meta["val"].numel() == 0:
        return torch.zeros(shape_of(node))
    if not all(map(is_constant, node.all_input_nodes)):
        return None
    # Attention and recurrent layers are tagged as random for a dropout that is usually off, so the generator decides.
    seed = torch.get_rng_state()
    result = node.target(*arguments(node), **_keywords(node))
    if "generator" in node.kwargs or not torch.equal(seed, torch.get_rng_state()):
        raise CannotLowerError(_RANDOM)
    return result


@rewrites("aten")
def decompose_with_torch(node: Node) -> Any:
    """any other operator -> torch's own decomposition"""
    op: Any = node.target
    if op in PRIMITIVES or "refusal" in node.meta or getattr(op, "namespace", None) != "aten":
        return None
    if all(map(is_constant, node.all_input_nodes)):
        return None
    following, seed = node.next, torch.get_rng_state()
    try:
        result = op.decompose(*arguments(node), **_keywords(node))
        if result is NotImplemented and op in decomposition_table:
            result = decomposition_table[op](*arguments(node), **_keywords(node))
    except RuntimeError, TypeError, NotImplementedError, AssertionError:  # it needs the data, or real storage
        return None
    if not torch.equal(seed, torch.get_rng_state()):
        raise CannotLowerError(_RANDOM)
    new = node.next
    while new is not following:
        if new.target is op or getattr(new.target, "namespace", "aten") != "aten":
            return None
        new = new.next
    return None if result is NotImplemented else result
