"""Every convolution becomes conv2d, and every matrix product linear or bmm."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from armc.errors import CannotLowerError
from armc.graph.primitives import shrunk
from armc.graph.symbol import arguments, aten, is_constant, named_arguments, shape_of
from armc.registry import decomposes, rewrites

_MAX_EXTENT = 8192  # of a kernel and its padding, at TOSA's 8K level
_TRANSPOSED = (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)


@rewrites("aten", aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten._convolution, *_TRANSPOSED)
def convolutions_to_conv2d(node: Node) -> Tensor | None:
    """conv1d, conv3d, transposed and "same" convolutions -> conv2d"""
    op: Any = node.target
    given = named_arguments(node)
    x, weight, bias, groups = given["input"], given["weight"], given["bias"], given["groups"]
    rank, padding = weight.dim() - 2, given["padding"]
    stride, dilation = (list(given[key]) * (rank // len(given[key])) for key in ("stride", "dilation"))
    is_plain = op is aten.conv2d.default and x.dim() == 4 and is_constant(weight) and is_constant(bias)
    is_plain = is_plain and all(len(given[key]) == 2 for key in ("stride", "padding", "dilation"))
    if (
        is_plain
        and max(*padding, *(n * step for n, step in zip(weight.shape[2:], dilation, strict=True))) <= _MAX_EXTENT
    ):
        return None
    if not x.is_floating_point():
        raise CannotLowerError("it convolves integers; convert them to float first")
    x = x if x.dim() == weight.dim() else x[None]
    if padding == "same":
        totals = [(size - 1) * step for size, step in zip(weight.shape[2:], dilation, strict=True)]
        x = F.pad(x, [amount for total in reversed(totals) for amount in (total // 2, total - total // 2)])
    padding = [0] * rank if isinstance(padding, str) else list(padding) * (rank // len(padding))
    fixed_bias = bias if is_constant(bias) else None
    if op.overloadpacket in _TRANSPOSED or given.get("transposed"):
        y = _transposed(x, weight, fixed_bias, stride, padding, dilation, groups, shape_of(node)[-rank:])
    else:
        y = _convolve(x, weight, fixed_bias, stride, padding, dilation, groups)
    return (y if bias is fixed_bias else y + bias.reshape(-1, *[1] * rank)).reshape(shape_of(node))


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], pad: list[int], dilation: list[int], groups: int
) -> Tensor:
    if len(stride) == 1:
        return _convolve(x[:, :, None], weight[:, :, None], bias, [1, *stride], [0, *pad], [1, *dilation], groups)[
            :, :, 0
        ]
    bias = torch.zeros(len(weight)) if bias is None else bias
    if len(stride) == 3:  # the taps along the depth become channels, and the depth becomes the batch
        taps = _taps(F.pad(x, (0, 0, 0, 0, pad[0], pad[0])), 2, weight.shape[2], stride[0], dilation[0])
        planes = torch.cat([tap.unflatten(1, (groups, -1)) for tap in taps], 2).flatten(1, 2).transpose(1, 2)
        flat = weight.transpose(1, 2).flatten(1, 2)
        y = _convolve(planes.flatten(0, 1), flat, bias, stride[1:], pad[1:], dilation[1:], groups)
        return y.unflatten(0, (len(x), -1)).transpose(1, 2)
    if max(pad) > _MAX_EXTENT:
        x, pad = F.pad(x, (pad[1], pad[1], pad[0], pad[0])), [0, 0]
    for dim, step in zip((2, 3), dilation, strict=True):
        if weight.shape[dim] > 1 and weight.shape[dim] * step > _MAX_EXTENT:  # the sum of two half kernels
            x, (first, second) = F.pad(x, (pad[1], pad[1], pad[0], pad[0])), weight.chunk(2, dim)
            early, late = aten.slice(x, dim, 0, -second.shape[dim] * step), aten.slice(x, dim, first.shape[dim] * step)
            geometry = stride, [0, 0], dilation, groups
            return _convolve(early, first, bias, *geometry) + _convolve(late, second, None, *geometry)
    if is_constant(weight):
        dilation = [step if taps > 1 else 1 for step, taps in zip(dilation, weight.shape[2:], strict=True)]
        return aten.conv2d.default(x, weight, bias, stride, pad, dilation, groups)
    # The NPU reads weights only in its own compressed form, so weights that are computed need a matrix product.
    rows = _taps(F.pad(x, (pad[1], pad[1], pad[0], pad[0])), 2, weight.shape[2], stride[0], dilation[0])
    patches = torch.stack([tap for row in rows for tap in _taps(row, 3, weight.shape[3], stride[1], dilation[1])], 2)
    y = weight.reshape(groups, len(weight) // groups, -1) @ patches.reshape(len(x), groups, weight[0].numel(), -1)
    return y.reshape(len(x), -1, *patches.shape[3:]) + bias[:, None, None]


def _taps(x: Tensor, dim: int, size: int, stride: int, dilation: int) -> list[Tensor]:
    """What each position of a sliding window sees."""
    span = x.shape[dim] - (size - 1) * dilation
    return [aten.slice(x, dim, tap * dilation, tap * dilation + span, stride) for tap in range(size)]


def _transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    pad: list[int],
    dilation: list[int],
    groups: int,
    size: tuple[int, ...],
) -> Tensor:
    """Output q * stride + r sums x[q - j] * weight[j * stride + r]: one ordinary convolution for each phase r."""
    rank = len(stride)
    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    channels = len(weight)
    amounts: list[int] = []
    for axis in range(rank):
        taps = weight.movedim(2 + axis, -1)
        taps = F.pad(taps[..., None], (0, dilation[axis] - 1)).flatten(-2)[
            ..., : (taps.shape[-1] - 1) * dilation[axis] + 1
        ]
        taps = F.pad(taps, (0, -taps.shape[-1] % stride[axis])).unflatten(-1, (-1, stride[axis])).flip(-2)
        weight = taps.movedim(-1, 1).flatten(0, 1).movedim(-1, 2 + axis)
        first, last = pad[axis] // stride[axis], (pad[axis] + size[axis] - 1) // stride[axis]
        amounts = [weight.shape[2 + axis] - 1 - first, last + 1 - x.shape[2 + axis], *amounts]
    bias = None if bias is None else bias.repeat_interleave(math.prod(stride))
    y = _convolve(F.pad(x, amounts), weight, bias, [1] * rank, [0] * rank, [1] * rank, groups)
    interleaved = [dim for axis in range(rank) for dim in (2 + rank + axis, 2 + axis)]
    y = y.unflatten(1, (channels, *stride)).permute(0, 1, *interleaved)
    y = y.reshape(len(x), channels, *(y.shape[2 + 2 * axis] * stride[axis] for axis in range(rank)))
    for axis in range(rank):
        y = y.narrow(2 + axis, pad[axis] % stride[axis], size[axis])
    return y


@rewrites("fuse", aten.conv2d.default)
def one_window_to_linear(node: Node) -> Tensor | None:
    """a convolution over few channels that gives one position -> linear"""
    # The MAC array takes 8 or more channels at a time, so a single frame of sound would leave most of it idle.
    x, weight, bias, _, padding, dilation, groups = arguments(node)
    if shape_of(node)[2:] != (1, 1) or x.shape[1:] != weight.shape[1:] or x.shape[1] >= 8 or x.shape[2] > 1:
        return None
    is_plain = not any(padding) and max(*dilation, groups) == 1 and x.shape[3] > 16
    return aten.linear(x.flatten(1), weight.flatten(1), bias).reshape(shape_of(node)) if is_plain else None


@decomposes(aten.linear)
def normalize_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """linear -> linear with a constant matrix and bias, or matmul"""
    if not is_constant(weight) or weight.dim() != 2 or not x.is_floating_point():
        y = x @ weight.t()
    elif bias is not None and is_constant(bias) and bias.shape == weight.shape[:1]:
        return None
    else:
        y = aten.linear(x, weight, torch.zeros(len(weight)))
    return y if bias is None else y + bias


@decomposes(aten.addmm, aten.baddbmm, aten.addmv)
def decompose_addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """addmm, baddbmm -> matmul, add"""
    return (a @ b) * alpha + bias * beta


@rewrites("aten", aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot)
def decompose_matmul(node: Node) -> Tensor | None:
    """matmul -> linear if a factor is one constant matrix, else bmm"""
    (a, b), shape = arguments(node), shape_of(node)
    a, b = a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None]
    if not a.is_floating_point():
        return (a[..., None] * b[..., None, :, :]).sum(-2).reshape(shape)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if (matrix := _one_matrix(b)) is not None:
        return aten.linear(a, matrix.t()).expand(*batch, -1, -1).reshape(shape)
    if (matrix := _one_matrix(a)) is not None:
        return aten.linear(b.mT, matrix).mT.expand(*batch, -1, -1).reshape(shape)
    if node.target is aten.bmm.default:
        return None
    if math.prod(b.shape[:-2]) == 1:
        return torch.bmm(a.reshape(1, -1, a.shape[-1]), b.reshape(1, *b.shape[-2:])).reshape(shape)
    return torch.bmm(*(x.expand(*batch, -1, -1).reshape(-1, *x.shape[-2:]) for x in (a, b))).reshape(shape)


def _one_matrix(x: Tensor) -> Tensor | None:
    if not is_constant(x) or math.prod(shrunk(x).shape[:-2]) > 1:
        return None
    return x.reshape(-1, *x.shape[-2:])[0]
