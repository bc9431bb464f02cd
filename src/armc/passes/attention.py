"""Attention, softmax and their masks."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from armc.graph.primitives import HUGE, MOVEMENT, VIEWS, views_above
from armc.graph.symbol import (
    arguments,
    aten,
    call_like,
    dtype_of,
    is_constant,
    is_float,
    scalar_of,
    shape_of,
    sole_user,
    tensor_of,
)
from armc.registry import decomposes, rewrites

_MASKING = -1e4  # the mildest value that models add to a logit to remove it


@decomposes(aten.scaled_dot_product_attention)
def decompose_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """scaled_dot_product_attention -> softmax(mask(q @ k.mT * scale)) @ v"""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    logits = (query @ key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(logits.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        logits = torch.where(mask, logits, -HUGE) if mask.dtype is torch.bool else logits + mask
    result = aten.dropout(logits.softmax(-1), dropout, True) @ value
    if mask is not None and (mask.dtype is torch.bool or is_constant(mask)):  # a row that sees nothing gives zeros
        return result * (mask if mask.dtype is torch.bool else mask > -torch.inf).any(-1, True)
    return result


@decomposes(aten._softmax, aten._safe_softmax)
def normalize_softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    """_softmax -> softmax"""
    return x.softmax(dim)


def _masks(node: Any) -> bool:
    """Whether a tensor gets values far below any logit from a constant."""
    if is_constant(node):
        return node.meta["val"].is_floating_point() and bool((node.meta["val"] <= _MASKING).any())
    passes_on = (*MOVEMENT, aten.where.self, aten.add.Tensor)
    if node.target is aten.mul.Tensor:
        return abs(scalar_of(node.args[1]) or 0) >= -_MASKING and _is_flags(node.args[0])
    return node.target in passes_on and any(map(_masks, node.all_input_nodes))


def _is_flags(node: Any) -> bool:
    """Whether a tensor comes from integers or bools by steps that keep it whole."""
    if node.target is aten._to_copy.default:
        return not is_float(node.args[0])
    is_whole = node.target in (aten.add.Tensor, aten.mul.Tensor) and scalar_of(node.args[1]) in (1, -1)
    return (is_whole or node.target in (*VIEWS, aten.expand.default, aten.slice.Tensor)) and _is_flags(node.args[0])


def _unmask(node: Any) -> tuple[Tensor, Tensor | None]:
    """A tensor without its masking values, and where it had none."""
    if not _masks(node):
        return tensor_of(node), None
    if is_constant(node):
        keep = node.meta["val"] > _MASKING
        return node.meta["val"].where(keep, 0), keep
    if node.target is aten.mul.Tensor:  # (1 - mask) * -huge
        return torch.zeros(shape_of(node)), tensor_of(node.args[0]).abs() < 0.5
    if node.target is aten.add.Tensor:
        (a, keep_a), (b, keep_b) = map(_unmask, node.args)
        return a + b, keep_b if keep_a is None else keep_a if keep_b is None else keep_a & keep_b
    if node.target is aten.where.self:
        condition, parts = tensor_of(node.args[0]), [*map(_unmask, node.args[1:])]
        keeps = [torch.tensor(True) if keep is None else keep for _, keep in parts]
        for side, chosen in ((0, ~condition), (1, condition)):
            if is_constant(keeps[side]) and not keeps[side].any():
                value, keep = parts[1 - side]
                return value.expand(shape_of(node)), chosen if keep is None else chosen & keep
        return torch.where(condition, parts[0][0], parts[1][0]), torch.where(condition, keeps[0], keeps[1])
    if node.target in (aten.cat.default, aten.constant_pad_nd.default):
        return tensor_of(node), None
    (value, keep), rest = _unmask(node.args[0]), arguments(node)[1:]
    source = shape_of(node.args[0])
    moved = [x if x is None else call_like(node, x.expand(source), *rest) for x in (value, keep)]
    return cast(Tensor, moved[0]), moved[1]


@rewrites("aten", aten.softmax.int)
def masks_to_ceilings(node: Any) -> Tensor | None:
    """softmax(x + mask), softmax(where(keep, x, -inf)) -> softmax(minimum(x, ceiling))"""
    # A ceiling shares the scale of the logits and saturates, whereas an added -inf would set the scale.
    x, keep = _unmask(node.args[0])
    if keep is None:
        return None
    return torch.minimum(x.expand(shape_of(node)), torch.where(keep, HUGE, -HUGE)).softmax(node.args[1])


@rewrites("aten", aten.bmm.default)
def split_heads(node: Any) -> Tensor | None:
    """softmax(q @ k) @ v for all heads -> one head at a time"""
    # Each head's q, k and v then come straight from their own layers, with no transpose, and only one head's
    # logits are in memory at once.
    (heads, rows, _), (weights, values) = shape_of(node), arguments(node)
    is_worthwhile = 1 < heads <= 16 and rows * values.shape[1] >= 1024 and values.shape[2] >= 16
    if not is_worthwhile or views_above(node.args[0])[0].target is not aten.softmax.int:
        return None
    results = [call_like(node, weights[head : head + 1], values[head : head + 1]) for head in range(heads)]
    return torch.cat(results, 2).reshape(rows, heads, -1).permute(1, 0, 2)


@rewrites("fuse", aten.softmax.int)
def decompose_softmax(node: Node) -> Tensor:
    """softmax(x) -> exp(x - max) / sum"""
    x, dim, _ = arguments(node)
    if x.dim() == 0 or x.shape[dim] == 1:
        return torch.ones(x.shape)
    x, dims = x.to(dtype_of(node)), [dim % x.dim()]
    powers = (x - x.amax(dims, True)).exp()
    return powers * powers.sum(dims, True).reciprocal()


@rewrites("fuse", aten.bmm.default)
def normalize_after_matmul(node: Node) -> Tensor | None:
    """(e * row factors) @ v -> (e @ v) * row factors"""
    # Every row of exp(x - max) peaks at 1 and so fills its 8 bits; probabilities would not. The product is smaller too.
    product, views = views_above(node.args[0])  # type: ignore[arg-type]
    if (
        product.target is not aten.mul.Tensor
        or not sole_user(product)
        or any(v.target is aten.permute.default for v in views)
    ):
        return None
    (powers, factors), (batch, rows, inner) = arguments(product), shape_of(node.args[0])  # type: ignore[arg-type]
    if is_constant(factors) or powers.shape[-1:] != (inner,) or factors.shape != (*powers.shape[:-1], 1) or inner == 1:
        return None
    return call_like(node, powers.reshape(batch, rows, inner), arguments(node)[1]) * factors.reshape(batch, rows, 1)
