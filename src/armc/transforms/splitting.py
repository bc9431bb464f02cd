"""Gives a layer's loud and quiet channels separate scales, where a table keeps weights from evening them out."""

import itertools
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.channels import channelwise_operands, mixes_channels, shared_layers, stream_of, transform
from armc.graph.driver import erase_unused
from armc.graph.formulas import is_homogeneous, lookup
from armc.graph.primitives import WEIGHTED, channel_axis, is_depthwise
from armc.graph.symbol import arguments, aten, call_like, node_of, origin_of, shape_of, sole_user
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware, elements
from armc.measure.objective import objective_on
from armc.measure.score import noise_of
from armc.measure.sensitivity import probe
from armc.registry import transforms

_SAMPLES = 8
_BRICK = 16  # channels, which the NPU computes and stores together
_SMALLEST_PART = 2048  # elements; below it an operator's start-up outweighs its work
_LEAST_GAIN = 3.0
_WEIGHT_SHARE = 0.7  # weights start with less noise than activations, because their rounding is compensated


def _chain(layer: Any) -> list[Any]:
    """A layer, and the tables, clamps and depthwise convolutions that follow it alone. Empty if none is a table."""
    chain = [layer]
    while (user := sole_user(chain[-1])) and (
        user.target in (lookup, aten.clamp.default) or (is_depthwise(user) and channel_axis(layer) == 1)
    ):
        chain.append(user)
    return chain if any(map(_is_table, chain)) else []


def _is_table(node: Any) -> bool:
    return node.target is lookup and not is_homogeneous(node.args[1])


def _readers(x: Node, axis: int) -> list[Any]:
    return [user for user in x.users if mixes_channels(user, axis)]


def _measure(graph: Graph, calibration: Calibration, axes: dict[Node, int]) -> dict[Node, Tensor]:
    """For each channel, its peak, the output noise that errors of variance 1 in it cause, and its energy."""

    def record(node: Node, values: dict[Node, Tensor], gradient: Tensor) -> Tensor:
        x = values[node]
        others = [dim for dim in range(x.dim()) if dim != axes[node] + 1]
        peaks = x.amax(others).maximum(-x.amin(others)).nan_to_num(0, 0)
        return torch.stack([peaks, gradient.square().sum(others), x.square().sum(others)])

    samples = calibration.spread(_SAMPLES)
    records = probe(graph, calibration, samples, objective_on(graph, calibration, samples), axes, record)
    found = {node: torch.stack(records[node] or [torch.zeros(3, shape_of(node)[axis])]) for node, axis in axes.items()}
    return {node: torch.cat([rows[:, :1].amax(0), rows[:, 1:].sum(0)]) for node, rows in found.items()}


def _partition(tables: Tensor, order: Tensor, unit: int, price: float) -> tuple[float, float, list[Tensor]]:
    """The least sum of noise and price over the ways to cut `order`, the noise without a cut, and the best parts."""
    units = order.split(unit)
    peaks = torch.stack([tables[:, 0, part].amax(1) for part in units])
    gains = torch.stack([tables[:, 1, part].sum(1) for part in units])
    best: list[tuple[float, list[int]]] = [(0.0, [0])]
    for end in range(1, len(units) + 1):
        # Of the run from each start to this end. A table rounds its input and its output.
        steps = peaks[:end].flip(0).cummax(0).values / 255
        noises = (2 * steps**2 / 12 * gains[:end].flip(0).cumsum(0)).sum(1).flip(0).tolist()
        best.append(min((cost + noise + price, [*cuts, end]) for (cost, cuts), noise in zip(best, noises, strict=True)))
    cost, cuts = best[-1]
    return cost, noises[0], [torch.cat(units[start:end]) for start, end in itertools.pairwise(cuts)]


def _weight_loss(reader: Any, measured: Tensor, parts: list[Tensor]) -> float:
    """How many times noisier a reader's rounded weights get, once they undo the factors that even the parts out."""
    peaks, _, energies = measured
    factors, weight = torch.ones_like(peaks), reader.args[1].meta["val"].movedim(1, -1).abs()
    for part in parts:
        factors[part] = (peaks.max() / peaks[part].max()).nan_to_num(1, 1)

    def noise(factors: Tensor) -> Tensor:
        return (weight / factors).flatten(1).amax(1).square().sum() * (energies * factors**2).sum()

    return (noise(factors) / noise(torch.ones_like(peaks))).item()


def _split(chain: list[Any], sizes: list[int]) -> None:
    layer, last = chain[0], chain[-1]
    pieces = []
    with last.graph.inserting_before(last.next):
        for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)]):
            x = arguments(layer)[0]
            for node in chain:
                rest = list(arguments(node)[1:])
                if node.target in WEIGHTED:
                    rest[:2] = (constant[start:end] for constant in rest[:2])
                    rest[5:] = [end - start] if is_depthwise(node) else rest[5:]
                x = call_like(node, x, *rest)
            pieces.append(x)
        whole = node_of(last.graph, torch.cat(pieces, channel_axis(layer)))
    whole.meta["origin"] = origin_of(last)
    last.replace_all_uses_with(whole)
    erase_unused([last])


@transforms(needs=("real data", "free weights", "no training"))
def split_by_range(graph: Graph, calibration: Calibration, hardware: Hardware, *, worth: float = 45.0) -> list[Node]:
    """layer, table, with channels of unequal range -> the channels sorted and cut into parts, each with its own table

    Each further part must remove noise of at least `worth` dB below the output.
    """
    # The parts are written into one tensor for free, and cost far less than 16 bits for the whole.
    layers = [node for node in graph.nodes if node.target in WEIGHTED and mixes_channels(node, channel_axis(node))]
    chains = [chain for chain in map(_chain, layers) if chain and elements(chain[-1]) >= 2 * _SMALLEST_PART]
    axes = {node: channel_axis(chain[0]) for chain in chains for node in chain if _is_table(node)}
    measured, changed = _measure(graph, calibration, axes) if axes else {}, []
    shared = shared_layers(graph)
    for chain in chains:
        axis, tables = channel_axis(chain[0]), torch.stack([measured[node] for node in chain if node in measured])
        brick = _BRICK if tables.shape[2] > 2 * _BRICK else _BRICK // 2
        unit = brick * math.ceil(_SMALLEST_PART * tables.shape[2] / elements(chain[-1]) / brick)
        orders = [peaks.argsort(descending=True, stable=True) for peaks in (*tables[:, 0], tables[:, 0].prod(0))]
        cost, before, parts = min((_partition(tables, x, unit, noise_of(worth)) for x in orders), key=lambda p: p[0])
        stream = stream_of(chain[0], axis, _readers, channelwise_operands) if cost * _LEAST_GAIN < before else None
        readers = [reader for member in (stream or {}).items() for reader in _readers(*member)]
        if not stream or not readers or shared & {*stream, *readers}:
            continue
        # A transformer's loud channels have weights of ordinary size, and evening them out would only move the noise.
        if cost * _WEIGHT_SHARE * _weight_loss(max(readers, key=elements), tables[-1], parts) < before:
            transform(stream, partial(torch.index_select, dim=-1, index=torch.cat(parts)), readers)
            _split(chain, list(map(len, parts)))
            changed.append(chain[0])
    return changed
