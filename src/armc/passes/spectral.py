"""Fourier transforms of a fixed size as layers with constant weights, and the framing around them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from armc.errors import CannotLowerError
from armc.graph.symbol import arguments, aten, is_constant, named_arguments, shape_of
from armc.passes.complex import Parts, is_zero, joined, parts_of
from armc.registry import decomposes, rewrites

MAX_POINTS = 4096


def _check_size(points: int) -> None:
    if points > MAX_POINTS:
        raise CannotLowerError(f"a transform of {points} points exceeds the limit of {MAX_POINTS}; use shorter frames")


def _named(node: Any) -> dict[str, Any]:
    given = named_arguments(node)
    if given["window"] is not None and (not is_constant(given["window"]) or given["window"].is_complex()):
        raise CannotLowerError("its window must be a real constant")
    _check_size(given["n_fft"])
    return given


def _window(given: dict[str, Any]) -> Tensor:
    """With zeros on both sides, as long as the transform."""
    size = given["n_fft"]
    window = torch.ones(given["win_length"] or size) if given["window"] is None else given["window"]
    before = (size - len(window)) // 2
    return F.pad(window.double(), (before, size - len(window) - before))


def _stacked(z: Parts, dim: int) -> Tensor:
    return z[0] if is_zero(z[1]) else torch.cat(z, dim)


def _impulses(points: int, is_complex: bool) -> Tensor:
    """One row for each real number of an input, in the order of `_stacked`. Their transforms are the weights."""
    eye = torch.eye(points, dtype=torch.float64)
    return torch.cat([eye + 0j, eye * 1j]) if is_complex else eye


def _along(z: Parts, dim: int, transform: Any) -> Parts:
    """`transform` is linear and acts on the last axis."""
    _check_size(z[0].shape[dim])
    responses = transform(_impulses(z[0].shape[dim], not is_zero(z[1])))
    x = _stacked(z, dim).movedim(dim, -1)
    real, imaginary = (part if is_zero(part) else F.linear(x, part.T.float()) for part in parts_of(responses))
    return real.movedim(-1, dim), imaginary if is_zero(imaginary) else imaginary.movedim(-1, dim)


@rewrites("aten", aten._fft_r2c, aten._fft_c2c, aten._fft_c2r)
def fft_to_linear(node: Node) -> Tensor:
    """fft, rfft, irfft and their kin -> a linear layer for each axis"""
    op: Any = node.target
    x, (*others, last), scaling, option = arguments(node)
    is_forward = option if op is aten._fft_c2c.default else op is aten._fft_r2c.default

    def complex_to_complex(rows: Tensor) -> Tensor:
        return aten._fft_c2c(rows + 0j, [1], scaling, is_forward)

    steps = [(dim, complex_to_complex) for dim in others]
    own = (last, complex_to_complex if op is aten._fft_c2c.default else lambda rows: op(rows, [1], scaling, option))
    z = parts_of(x)
    for dim, transform in [*steps, own] if op is aten._fft_c2r.default else [own, *steps]:
        z = _along(z, dim, transform)
    return z[0] if op is aten._fft_c2r.default else joined(*z, shape_of(node))


@rewrites("aten", aten.stft)
def stft_to_convolution(node: Node) -> Tensor:
    """stft -> a strided convolution for the real parts, and one for the imaginary parts"""
    given = _named(node)
    x, size, shape = given["self"], given["n_fft"], shape_of(node)
    if given.get("align_to_window"):
        raise CannotLowerError("align_to_window is not supported; pad the signal instead")
    signal = _stacked(tuple(p if is_zero(p) else p.reshape(-1, 1, x.shape[-1]) for p in parts_of(x)), 1)
    if given.get("center"):
        signal = F.pad(signal, (size // 2, size // 2), given["pad_mode"])
    is_onesided = not x.is_complex() if given["onesided"] is None else given["onesided"]
    rows = _impulses(size, x.is_complex()) * _window(given)
    responses = (torch.fft.rfft if is_onesided else torch.fft.fft)(rows, norm="ortho" if given["normalized"] else None)
    real, imaginary = (
        F.conv1d(signal, part.T.reshape(-1, signal.shape[1], size), stride=given["hop_length"] or size // 4)
        for part in parts_of(responses)
    )
    if node.meta["val"].is_complex():
        return joined(real.reshape(shape), imaginary.reshape(shape), shape)
    return torch.stack([real, imaginary], -1).reshape(shape)


@rewrites("aten", aten.istft)
def istft_to_convolution(node: Node) -> Tensor:
    """istft -> a transposed convolution, and a gain for the samples that fewer frames overlap"""
    given = _named(node)
    if given["return_complex"]:
        raise CannotLowerError("only a real signal can be put together; leave out return_complex")
    size, window, (bins, frames) = given["n_fft"], _window(given), given["self"].shape[-2:]
    hop, norm = given["hop_length"] or size // 4, "ortho" if given["normalized"] else None
    kernels = torch.fft.irfft(_impulses(bins, True)[:, : size // 2 + 1], size, norm=norm) * window
    # Away from the ends the squared windows add up to a pattern that repeats with each hop, which the weights undo.
    steady = F.pad(window**2, (0, -size % hop)).reshape(-1, hop).sum(0).repeat(frames + size // hop + 1)
    envelope = overlap_add((window**2).expand(frames, size), hop)
    start = size // 2 if given["center"] else 0
    length = min(shape_of(node)[-1], len(envelope) - start)
    if envelope[start : start + length].min() < 1e-11:
        raise CannotLowerError("its windows leave samples uncovered; use a shorter hop or center=True")
    spectrum = torch.cat([part.reshape(-1, bins, frames) for part in parts_of(given["self"])], 1)
    weights = (kernels / steady[:size]).nan_to_num(0, 0, 0)[:, None].float()
    signal = F.conv_transpose1d(spectrum, weights, stride=hop).narrow(-1, start, length)
    gains = (steady[: len(envelope)] / envelope)[start : start + length].float()
    return F.pad(signal * gains, (0, shape_of(node)[-1] - length)).reshape(shape_of(node))


def overlap_add(frames: Tensor, step: int) -> Tensor:
    """[..., count, size] -> [..., length], with the frames `step` apart."""
    count, size = frames.shape[-2:]
    pieces = F.pad(frames, (0, -size % step)).split(step, -1)
    shifted = [F.pad(piece, (0, 0, index, len(pieces) - 1 - index)) for index, piece in enumerate(pieces)]
    while len(shifted) > 1:  # in pairs, so that the rounding errors of a long chain do not pile up
        shifted = [sum(shifted[index + 1 : index + 2], shifted[index]) for index in range(0, len(shifted), 2)]
    return shifted[0].flatten(-2).narrow(-1, 0, (count - 1) * step + size)


@decomposes(aten.unfold_backward)
def decompose_overlap_add(frames: Tensor, shape: list[int], dim: int, size: int, step: int) -> Tensor:
    """unfold_backward -> shifted sums"""
    dim %= len(shape)
    signal = overlap_add(frames.movedim(dim, -2), step)
    return F.pad(signal, (0, shape[dim] - signal.shape[-1])).movedim(-1, dim)


def _pairs(*sizes: Sequence[int]) -> list[list[int]]:
    return [list(size) * (2 // len(size)) for size in sizes]


@decomposes(aten.im2col)
def decompose_im2col(x: Tensor, *geometry: list[int]) -> Tensor:
    """nn.Unfold -> unfold along both axes"""
    kernel, dilation, padding, stride = _pairs(*geometry)
    x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    for taps, gap, step in zip(kernel, dilation, stride, strict=True):
        x = aten.slice(x.unfold(-2, (taps - 1) * gap + 1, step), -1, 0, None, gap)
    return x.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2)


@decomposes(aten.col2im)
def decompose_col2im(columns: Tensor, *geometry: list[int]) -> Tensor:
    """nn.Fold -> shifted sums along both axes"""
    sizes, kernel, dilation, padding, stride = _pairs(*geometry)
    extents = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    counts = [(sizes[axis] + 2 * padding[axis] - extents[axis]) // stride[axis] + 1 for axis in (0, 1)]
    x = columns.reshape(math.prod(columns.shape[:-1]) // math.prod(kernel), *kernel, *counts)
    for axis in (0, 1):  # [batch, taps, ..., count, ...] -> [batch, ..., length]
        frames = x.movedim((3 - axis, 1), (-2, -1))
        frames = F.pad(frames[..., None], (0, dilation[axis] - 1)).flatten(-2)[..., : extents[axis]]
        x = overlap_add(frames, stride[axis])
        x = F.pad(x, (-padding[axis], sizes[axis] + padding[axis] - x.shape[-1]))
    return x.reshape(*columns.shape[:-2], -1, *sizes)
