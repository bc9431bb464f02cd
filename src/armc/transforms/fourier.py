"""Large Fourier transforms in two stages, recognised by their weights.

Cut a frame into blocks, and call a sample's place in its block its column. Down a column, every bin's sinusoid is one
of a few slow ones, which depends only on the bin's number modulo the blocks in a period. So a depthwise convolution
applies the window and each slow sinusoid, and a small layer for each residue turns the columns into its bins.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.primitives import WEIGHTED, channel_axis
from armc.graph.symbol import arguments, aten, placeholder, set_constant, shape_of, sole_user, tensor_of
from armc.graph.wide import wide_lookup
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware, elements
from armc.registry import transforms
from armc.transforms.editing import layer_under, replace_nodes

_FEWEST_POINTS = 128
_PERIODS = range(4, 33)  # in blocks
_EXACT = 5e-7  # of the largest weight, which is a few roundings of a float
_WORTH = 0.8  # of the dense layer's cycles; the tensor between the stages adds a rounding


@dataclass(frozen=True)
class Factors:
    """Bin k of part s has the weights `sum(slow[wave_of[k]][j] * fast[s, k, j] for j in (0, 1))`."""

    slow: list[Tensor]  # each [1 or 2, blocks, columns]: a cosine and, unless it is zero, a sine
    fast: Tensor  # [parts, bins, 2, columns]
    wave_of: Tensor
    groups: list[Tensor]  # of the bins that one layer computes, which have one slow wave

    @property
    def columns(self) -> int:
        return self.fast.shape[3]

    def wave(self, group: Tensor) -> int:
        return int(self.wave_of[group[0]])

    def weights(self, group: Tensor) -> Tensor:
        """[parts, its bins, sinusoids * columns]"""
        return self.fast[:, group, : len(self.slow[self.wave(group)])].flatten(2)


def _factored(kernels: Tensor, columns: int, period: int, in_order: bool) -> Factors | None:
    """`kernels` is [parts, bins, taps]. The squares of a cosine and a sine add up to that of the window.

    If the bins must stay `in_order`, the groups are their residues, which one transpose interleaves.
    """
    blocks = kernels.double().unflatten(2, (-1, columns))
    window = blocks.square().sum((0, 1)).sqrt()
    angles = 2 * math.pi / period * torch.outer(torch.arange(period // 2 + 1.0).double(), torch.arange(len(window)))
    waves = torch.stack([angles.cos(), angles.sin()], 1)[..., None] * window / window.max()
    waves = waves.where(waves.abs() > 1e-12, 0).nan_to_num(0)
    inverses = torch.linalg.pinv(waves.permute(0, 3, 2, 1), rtol=1e-9)
    fast, wave_of = torch.zeros(*kernels.shape[:2], 2, columns), torch.zeros(kernels.shape[1], dtype=torch.int64)
    for some in torch.arange(kernels.shape[1]).split(16):  # a few at a time, because most layers fail on the first
        fits = torch.einsum("qcjm,skmc->kqsjc", inverses, blocks[:, some])
        misses = torch.einsum("kqsjc,qjmc->qskmc", fits, waves) - blocks[:, some]
        errors, wave_of[some] = misses.abs().amax((1, 3, 4)).min(0)
        if errors.max() >= _EXACT * kernels.abs().max():
            return None
        fast[:, some] = fits[torch.arange(len(some)), wave_of[some]].transpose(0, 1).float()
    labels = torch.arange(len(wave_of)) % period if in_order else wave_of
    groups = [(labels == label).nonzero().flatten() for label in labels.unique()]
    if any(len(wave_of[group].unique()) > 1 for group in groups):
        return None
    return Factors([wave[wave.flatten(1).any(1)].float() for wave in waves], fast, wave_of, groups)


def _candidates(kernels: Tensor, hop: int, in_order: bool = True) -> Iterator[Factors]:
    _, bins, taps = kernels.shape
    kernels = F.pad(kernels, (0, -taps % hop))
    for points in sorted({taps, 2 * bins - 2}) if min(taps, 2 * bins) >= _FEWEST_POINTS else ():
        for period in (period for period in _PERIODS if points % period == 0 and 2 * period <= bins):
            columns = points // period
            fits = columns >= 8 and hop % columns == taps % columns == 0
            if fits and (factors := _factored(kernels, columns, period, in_order)):
                yield factors


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = torch.zeros(len(weight)) if bias is None else bias.clone()
    return aten.conv2d.default(x, weight.contiguous(), bias, [1, 1], [0, 0], [1, 1], x.shape[1] // weight.shape[1])


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), 1)


def _resized(x: Tensor, dim: int, length: int) -> Tensor:
    """Cut short, or with zeros after the end."""
    if length > x.shape[dim]:
        return aten.constant_pad_nd.default(x, [0, 0] * (x.dim() - 1 - dim) + [0, length - x.shape[dim]], 0)
    return x if length == x.shape[dim] else aten.slice.Tensor(x, dim, 0, length, 1)


def _like(y: Tensor, layer: Node) -> Tensor:
    """[batch, channels, frames, 1] in the shape of the layer's result."""
    return (y.permute(0, 2, 3, 1) if layer.target is aten.linear.default else y).reshape(shape_of(layer))


def _analysis(x: Tensor, factors: Factors, layers: Sequence[Any], hop: int, in_order: bool) -> list[Tensor]:
    """What each of the layers gives. Unless `in_order`, its bins come group by group."""
    rows, bins = factors.slow[0].shape[1] * factors.columns // hop, factors.fast.shape[1]
    batch = 1
    if layers[0].target is aten.conv2d.default:
        # Padding whole blocks is several times faster than padding a row of single samples.
        batch, needed = len(x), (shape_of(layers[0])[3] + rows - 1) * hop // factors.columns
        x = _resized(x, 3, min(x.shape[3] // factors.columns, needed) * factors.columns)
        x = _resized(x.reshape(batch, -1, factors.columns), 1, needed)
    blocks = x.reshape(batch, -1, hop // factors.columns, factors.columns).permute(0, 3, 1, 2)
    columns = {
        wave: _joined([_convolved(blocks, w.T.reshape(factors.columns, 1, rows, -1)) for w in factors.slow[wave]])
        for wave in factors.wave_of.unique().tolist()
    }
    most, results = len(factors.groups[0]), []
    for part, layer in enumerate(layers):
        pieces = []
        for group in factors.groups:
            weight, bias = factors.weights(group)[part], layer.args[2].meta["val"][group]
            if in_order:
                weight, bias = _resized(weight, 0, most), _resized(bias, 0, most)
            pieces.append(_convolved(columns[factors.wave(group)], weight[..., None, None], bias))
        y = _joined(pieces)
        if in_order:
            y = y.reshape(batch, len(pieces), most, -1).permute(0, 2, 1, 3).reshape(y.shape)
        results.append(_like(_resized(y, 1, bins), layer))
    return results


def _synthesis(x: Tensor, factors: Factors, layer: Any) -> list[Tensor]:
    """The same two stages, transposed and in the other order."""
    parts, bins = factors.fast.shape[:2]
    period, most = len(factors.groups), len(factors.groups[0])
    hop = shape_of(layer)[channel_axis(layer)]
    if layer.target is aten.linear.default:
        x = x.reshape(1, -1, parts * bins).permute(0, 2, 1)
    batch, frames = len(x), x.shape[-1]
    grid = _resized(x.reshape(batch, parts, bins, frames), 2, most * period)
    grid = grid.reshape(batch, parts * most, period, frames).permute(0, 2, 1, 3).reshape(batch, -1, frames, 1)
    sinusoids, pieces = [], []
    for wave in factors.wave_of.unique().tolist():
        residues = [residue for residue, group in enumerate(factors.groups) if factors.wave(group) == wave]
        inputs = [aten.slice.Tensor(grid, 1, at * parts * most, (at + 1) * parts * most, 1) for at in residues]
        weight = torch.cat([_resized(factors.weights(factors.groups[at]), 1, most).flatten(0, 1) for at in residues])
        pieces.append(_convolved(_joined(inputs), weight.T[..., None, None]))
        sinusoids.append(factors.slow[wave])
    columns = _joined(pieces).reshape(batch, -1, factors.columns, frames).permute(0, 2, 3, 1)
    taps = torch.cat(sinusoids).unflatten(1, (-1, hop // factors.columns)).flip(1).permute(2, 3, 1, 0)
    biases = layer.args[2].meta["val"].reshape(len(taps), -1)
    return [_like(_joined([_convolved(columns, w[:, None], b) for w, b in zip(taps, biases, strict=True)]), layer)]


def _cycles(hardware: Hardware, nodes: Sequence[Node]) -> float:
    total = 0.0
    for node in (node for node in nodes if node.op == "call_function"):
        if node.target in WEIGHTED:
            total += hardware.cycles(node, {node.all_input_nodes[0]: True}, True)
        elif node.target is aten.permute.default and node.args[1] == [0, 2, 1, 3]:  # the others move no data
            total += 4 * elements(node) * hardware.pass_cycles
    return total


def _replace(
    layers: Sequence[Any], forms: Sequence[Callable[[Tensor], list[Tensor]]], hardware: Hardware
) -> int | None:
    """By the cheapest form, if that is worth it. Gives its index."""

    def price(form: Callable[[Tensor], list[Tensor]]) -> float:
        with torch.inference_mode():
            form(placeholder(trial := Graph(), "x", layers[0].args[0].meta["val"]))
        return _cycles(hardware, list(trial.nodes))

    prices = list(map(price, forms))
    if not prices or min(prices) > _WORTH * _cycles(hardware, layers):
        return None
    best = prices.index(min(prices))
    replace_nodes(layers, lambda: forms[best](tensor_of(layers[0].args[0])))
    return best


def _filter_after(layers: Sequence[Any]) -> Any:
    """The weights of the filter bank that alone reads these bins, which can take them in any order."""
    reader = layers[0]
    while reader is not None and reader.target is not wide_lookup:
        reader = sole_user(reader)
    if reader is None or reader.args[2] is None or reader.args[3]:
        return None
    parts = reader.args[0]
    is_whole = {layer_under(part) for part in parts} == {(layer, len(shape_of(parts[0])) - 1) for layer in layers}
    return reader.args[2] if is_whole else None


def _is_plain(layer: Any) -> bool:
    """Whether it is a linear layer, or a convolution along one axis with neither padding, gaps nor groups."""
    if layer.target is aten.conv2d.default:
        return shape_of(layer.args[0])[2] == 1 and [*layer.args[4], *layer.args[5], layer.args[6]] == [0, 0, 1, 1, 1]
    return layer.target is aten.linear.default


def _factor_analysis(layers: Sequence[Any], hardware: Hardware) -> bool:
    kernels = torch.stack([arguments(layer)[1] for layer in layers])
    if kernels.dim() > 3 and kernels.shape[2] > 1:
        return False
    hop = layers[0].args[3][1] if kernels.dim() > 3 else kernels.shape[2]
    bank = _filter_after(layers)
    options = list(_candidates(kernels.flatten(2), hop, in_order=bank is None))
    forms = [partial(_analysis, factors=each, layers=layers, hop=hop, in_order=bank is None) for each in options]
    best = _replace(layers, forms, hardware)
    if best is not None and bank is not None:
        set_constant(bank, bank.meta["val"][:, torch.cat(options[best].groups)])
    return best is not None


def _factor_synthesis(layer: Any, hardware: Hardware) -> bool:
    """The layer takes all real parts, then all imaginary ones, and gives a frame or one hop of overlapping frames."""
    weight = arguments(layer)[1]
    if weight.shape[1] % 2 or (weight.dim() > 2 and layer.args[3][1] > 1):
        return False
    kernels = weight.reshape(len(weight), 2, weight.shape[1] // 2, -1).flip(3).permute(1, 2, 3, 0).flatten(2)
    forms = [partial(_synthesis, factors=each, layer=layer) for each in _candidates(kernels, len(weight))]
    return _replace([layer], forms, hardware) is not None


@transforms(needs=("free weights", "no checkpoint"))
def factor_fourier_transforms(graph: Graph, calibration: Calibration, hardware: Hardware) -> list[Node]:
    """a large Fourier transform or its inverse -> depthwise convolutions and small layers, if that is faster"""
    alike: dict[tuple[Any, ...], list[Node]] = {}
    for layer in filter(_is_plain, graph.nodes):
        alike.setdefault((layer.args[0], shape_of(layer.args[1]), str(layer.args[3:])), []).append(layer)
    pairs = [layers for layers in alike.values() if len(layers) == 2]
    singles = [layers[0] for layers in alike.values() if len(layers) == 1]
    changed = [layers[0] for layers in pairs if _factor_analysis(layers, hardware)]
    return changed + [layer for layer in singles if _factor_synthesis(layer, hardware)]
