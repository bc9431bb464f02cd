"""Convolution, pooling and resizing of channels-first tensors, with the options that PyTorch's own lack."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.errors import CannotLowerError
from armc.frontend.foreign.rounding import finer, grid_of, rounded
from armc.graph.primitives import HUGE

Sizes = Sequence[int]
Pads = Sequence[Sequence[int]]  # before and after each of the last axes


def padded(x: Tensor, pads: Pads, mode: str = "constant", value: Any = 0) -> Tensor:
    if not any(map(any, pads)):
        return x
    if mode == "constant":
        return torch.constant_pad_nd(x, [amount for pair in reversed(pads) for amount in pair], value)
    for axis, pair in enumerate(pads, x.dim() - len(pads)):
        if any(pair):
            rows = x.movedim(axis, -1)
            x = F.pad(rows.reshape(1, -1, x.shape[axis]), pair, mode).reshape(*rows.shape[:-1], -1).movedim(-1, axis)
    return x


def spans(kernel: Sizes, dilation: Sizes) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]


def same_pads(sizes: Sizes, kernel: Sizes, stride: Sizes) -> list[tuple[int, int]]:
    """The padding that leaves size / stride positions, rounded up. An odd one goes to the end."""
    totals = [max(-(-n // s) * s - s + k - n, 0) for n, k, s in zip(sizes, kernel, stride, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def _kernel(name: str, x: Tensor) -> Callable[..., Tensor]:
    if not 3 <= x.dim() <= 5:
        raise CannotLowerError(f"it has {x.dim() - 2} spatial axes; 1 to 3 are supported")
    return getattr(F, f"{name}{x.dim() - 2}d")


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, pads: Pads, dilation: Sizes, groups: int
) -> Tensor:
    if all(before == after for before, after in pads):
        return _kernel("conv", x)(x, weight, bias, stride, [before for before, _ in pads], dilation, groups)
    return _kernel("conv", x)(padded(x, pads), weight, bias, stride, 0, dilation, groups)


def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, crops: Pads, dilation: Sizes, groups: int
) -> Tensor:
    """`crops` are cut from the full result, or added to it if they are negative."""
    own = [max(before, 0) for before, _ in crops]
    extra = [min(max(cut - after, 0), step - 1) for cut, (_, after), step in zip(own, crops, stride, strict=True)]
    rest = [(cut - before, cut - after - more) for cut, more, (before, after) in zip(own, extra, crops, strict=True)]
    if bias is not None and max(map(max, rest)) > 0:
        y = convolve_transposed(x, weight, None, stride, crops, dilation, groups)
        return y + bias.reshape(-1, *[1] * len(stride))
    return padded(_kernel("conv_transpose", x)(x, weight, bias, stride, own, extra, groups, dilation), rest)


def max_pool(x: Tensor, kernel: Sizes, stride: Sizes, pads: Pads, dilation: Sizes) -> Tensor:
    pool, own = _kernel("max_pool", x), [before for before, _ in pads]
    wanted = pool(padded(torch.empty(x.shape, device="meta"), pads), kernel, stride, 0, dilation).shape
    if all(2 * before <= size for before, size in zip(own, kernel, strict=True)):
        for ceil_mode in (False, True):
            if pool(torch.empty(x.shape, device="meta"), kernel, stride, own, dilation, ceil_mode).shape == wanted:
                return pool(x, kernel, stride, own, dilation, ceil_mode)
    lowest = -HUGE if x.is_floating_point() else torch.iinfo(x.dtype).min
    return pool(padded(x, pads, value=lowest), kernel, stride, 0, dilation)


def average_pool(x: Tensor, kernel: Sizes, stride: Sizes, pads: Pads, counted: Pads | None = None) -> Tensor:
    """Of the padding, only what is `counted` takes part in the averages."""
    pool, counted = _kernel("avg_pool", x), counted or [(0, 0)] * len(pads)
    others = [(before - a, after - b) for (before, after), (a, b) in zip(pads, counted, strict=True)]
    shares = pool(padded(padded(torch.ones(1, 1, *x.shape[2:]), counted, value=1), others), kernel, stride)
    averages = pool(padded(x, pads), kernel, stride)
    return averages if shares.min() > 1 - 1e-5 else finer(averages, x) / shares


def nearest(x: Tensor, sources: dict[int, Tensor]) -> Tensor:
    """Along each of some axes, the elements at these positions."""
    sources = {axis: source.long().clamp(0, x.shape[axis] - 1) for axis, source in sources.items()}
    factors = {axis: max(len(source) // x.shape[axis], 1) for axis, source in sources.items()}
    repeats = all(torch.equal(sources[a], torch.arange(x.shape[a]).repeat_interleave(factors[a])) for a in sources)
    if repeats and _is_planar(x, sources):
        return _interpolated(x, sources, "nearest")
    for axis, source in sources.items():
        x = x.index_select(axis, source)
    return x


def linear(x: Tensor, sources: dict[int, Tensor]) -> Tensor:
    """The same for positions between the elements."""
    is_whole = all(len(source) % x.shape[axis] == 0 for axis, source in sources.items())
    is_centred = all(torch.allclose(s, centres(len(s), len(s) / x.shape[a]), atol=1e-6) for a, s in sources.items())
    if is_whole and is_centred and _is_planar(x, sources):
        return _interpolated(x, sources, "bilinear")
    return filtered(x, sources, lambda distance: (1 - distance).clamp(min=0))


def filtered(x: Tensor, sources: dict[int, Tensor], weight: Callable[[Tensor], Tensor], edges: bool = True) -> Tensor:
    """Sums by a weight of the distance, which is zero from 2 on. Outside lie copies of the `edges`, or nothing."""
    grid = grid_of(x)
    for count, (axis, source) in enumerate(sources.items()):
        taps = source.floor()[:, None] + torch.arange(-1, 3)
        inside, weights = taps.clamp(0, x.shape[axis] - 1), weight((taps - source[:, None]).abs())
        weights = weights if edges else weights * (taps == inside)
        matrix = weights.new_zeros(len(source), x.shape[axis]).scatter_add(1, inside.long(), weights)
        rows = (rounded(x, grid) if count else x).movedim(axis, -1)
        x = F.linear(rows, (matrix / matrix.sum(1, True)).float()).movedim(-1, axis)
    return x


def centres(size: int, factor: float) -> Tensor:
    """Where the centres of the new pixels lie among the old."""
    return (torch.arange(size, dtype=torch.float64) + 0.5) / factor - 0.5


def _is_planar(x: Tensor, sources: dict[int, Tensor]) -> bool:
    return x.dim() == 4 and x.is_floating_point() and set(sources) <= {2, 3}


def _interpolated(x: Tensor, sources: dict[int, Tensor], mode: str) -> Tensor:
    return F.interpolate(x, [len(sources.get(axis, range(x.shape[axis]))) for axis in (2, 3)], mode=mode)
