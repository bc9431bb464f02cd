"""grid_sample as matrix products, since the NPU has no quick way to fetch pixels one by one."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from armc.graph.symbol import aten, is_constant
from armc.registry import decomposes

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_SIDES = {_BILINEAR: 2, _NEAREST: 1, _BICUBIC: 4}  # of the square of pixels that one sample is made of
_TILE_WEIGHTS = 1 << 16
_MAX_WEIGHTS = 1 << 23
_MAX_TRIANGLES = 1 << 10  # pixels; each sample is a sum over all of them


def _taps(sample: Callable[[Tensor], Tensor], height: int, width: int, side: int) -> tuple[Tensor, Tensor]:
    """The weights of the pixels that each sample is made of, and their rows and columns.

    No sample takes two pixels that are `side` apart, so sampling such a lattice shows one weight for each.
    """
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    phases = itertools.product(range(side), repeat=2)
    lattices = torch.stack([(rows % side == row) & (columns % side == column) for row, column in phases]).double()
    weights = sample(lattices)
    places = torch.stack([sample(lattices * each) / weights for each in (rows, columns)]).round()
    is_used = weights.abs() > 1e-9
    return weights.where(is_used, 0).float(), places.where(is_used, 0).long()


def _window(weights: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The first row and column that some samples take, and how many of each."""
    used = places[:, weights != 0] if weights.any() else places.new_zeros(2, 1)
    return used.amin(1), used.amax(1) - used.amin(1) + 1


def _halves(weights: Tensor, places: Tensor) -> tuple[int, list[tuple[Tensor, Tensor]]]:
    """Samples whose matrix would be mostly zeros are cut in two along an axis."""
    axis = -2 if weights.shape[-2] >= weights.shape[-1] else -1
    if weights[0].numel() == 1 or weights[0].numel() * _window(weights, places)[1].prod() <= _TILE_WEIGHTS:
        return axis, []
    return axis, list(zip(weights.chunk(2, axis), places.chunk(2, axis), strict=True))


def _matrix_size(weights: Tensor, places: Tensor) -> int:
    _, halves = _halves(weights, places)
    return sum(itertools.starmap(_matrix_size, halves)) or weights[0].numel() * int(_window(weights, places)[1].prod())


def _by_matrices(image: Tensor, weights: Tensor, places: Tensor) -> Tensor:
    axis, halves = _halves(weights, places)
    if halves:
        return torch.cat([_by_matrices(image, *half) for half in halves], axis)
    (top, left), (height, width) = (each.tolist() for each in _window(weights, places))
    columns = ((places[0] - top) * width + places[1] - left).where(weights != 0, 0)
    matrix = torch.zeros(height * width, weights[0].numel()).scatter_add(0, columns.flatten(1), weights.flatten(1))
    pixels = image[..., top : top + height, left : left + width].flatten(2)
    return aten.linear(pixels, matrix.t().contiguous()).unflatten(2, weights.shape[1:])


def _by_gathers(image: Tensor, weights: Tensor, places: Tensor) -> Tensor:
    """Whole pixels, with all their channels."""
    positions = (places[0] * image.shape[3] + places[1]).flatten(1)
    terms = (image.flatten(2).index_select(2, at) * w for at, w in zip(positions, weights.flatten(1), strict=True))
    return sum(terms, torch.zeros(())).unflatten(2, weights.shape[1:])


def _on_constant_grid(image: Tensor, grid: Tensor, mode: int, *options: Any) -> Tensor:
    def sample(planes: Tensor) -> Tensor:
        dtype = torch.float32 if mode == _NEAREST else torch.float64  # its ties must fall as they do in float32
        return aten.grid_sampler_2d(planes[None].to(dtype), grid[None].to(dtype), mode, *options)[0].double()

    taps = _taps(sample, image.shape[2], image.shape[3], _SIDES[mode])
    return _by_matrices(image, *taps) if _matrix_size(*taps) <= _MAX_WEIGHTS else _by_gathers(image, *taps)


def _triangles(coordinates: Tensor, length: int, padding: int, align_corners: bool) -> Tensor:
    """For each sample, the weight of every row or of every column."""
    centres = torch.arange(length) - (length - 1) / 2
    places = coordinates * ((length - 1) / 2 if align_corners else length / 2)
    places = places.clamp(centres[0].item(), centres[-1].item()) if padding == _BORDER else places
    return 1 - (places - centres).clamp(-1, 1).abs()


@decomposes(aten.grid_sampler, aten.grid_sampler_2d)
def grid_sample_to_matrices(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor | None:
    """grid_sample -> linear layers if the grid is constant, or on a small image a product with triangles of weights"""
    if x.dim() != 4:
        return None
    batch, channels, height, width = x.shape
    if is_constant(grid):
        return torch.cat([_on_constant_grid(x[n : n + 1], grid[n], mode, padding, align_corners) for n in range(batch)])
    if mode != _BILINEAR or padding == _REFLECTION or height * width > _MAX_TRIANGLES:
        return None
    points = grid.flatten(1, 2)
    across = _triangles(points[..., :1], width, padding, align_corners)
    down = _triangles(points[..., 1:], height, padding, align_corners)
    rows = (across @ x.permute(0, 3, 2, 1).flatten(2)).unflatten(2, (height, channels))
    return (rows * down[..., None]).sum(2).mT.unflatten(2, grid.shape[1:3])
