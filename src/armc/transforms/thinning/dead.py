"""Removes the channels that a model computes for nothing, which weight decay and pruning leave behind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.primitives import channel_axis
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware
from armc.registry import transforms
from armc.transforms.editing import values_of
from armc.transforms.thinning.facts import Proofs, is_padded
from armc.transforms.thinning.groups import FIXED, ChannelGroups, remove_channels, set_operand

_FIRST_LOOK = 2  # samples, which spare most models a run on all of them
_SAME_PATTERN = 2e-6  # what float rounding can leave between multiples of one pattern


@dataclass(frozen=True)
class _Reader:
    """A layer's weights for the same results, with zeros for as many input channels as possible."""

    weight: Tensor
    bias: Tensor

    @property
    def reads(self) -> Tensor:
        return self.weight.reshape(*self.weight.shape[:2], -1).any(2)


def _combinations(patterns: Tensor, allowed: Tensor) -> tuple[list[int], Tensor]:
    """A few of the rows, largest first, and the factors that make every row of them, to within `allowed`."""
    rest, chosen = patterns.clone(), []
    while (sizes := rest.norm(dim=1).where(rest.norm(dim=1) > allowed, 0)).any():
        chosen.append(int(sizes.argmax()))
        direction = rest[chosen[-1]] / sizes.max()
        rest -= (rest @ direction)[:, None] * direction
    return chosen, torch.linalg.lstsq(patterns[chosen].T, patterns.T, driver="gels").solution.T


def _fold_constants(layer: Any, reader: _Reader, columns: Tensor, x: Tensor) -> _Reader:
    """Constant channels go into the bias. Where padding makes them count by place, a few stay to stand for them all."""
    patterns = x.movedim(channel_axis(layer), 0)[columns].reshape(len(columns), -1).double()
    means = torch.zeros_like(patterns[:, 0]) if is_padded(layer) else patterns.mean(1)
    chosen, factors = _combinations(patterns - means[:, None], _SAME_PATTERN * patterns.norm(dim=1))
    weight = reader.weight.clone()
    taps = weight.movedim(1, -1)[..., columns].double()
    weight[:, columns] = 0
    weight.movedim(1, -1)[..., columns[chosen]] = (taps @ factors).float()
    offsets = taps @ (means - factors @ means[chosen])
    return _Reader(weight, reader.bias + offsets.reshape(len(weight), -1).sum(1).float())


def _leanest_readers(
    graph: Graph, groups: ChannelGroups, proofs: Proofs, calibration: Calibration
) -> dict[Any, _Reader]:
    with_constants = {layer.args[0] for layer in groups.readers if not proofs.facts[layer.args[0]].varies.all()}
    values, readers = values_of(graph, calibration, with_constants, most=1), {}
    for layer in groups.readers:
        x, weight, bias = layer.args[0], layer.args[1].meta["val"], layer.args[2].meta["val"]
        weight = weight * proofs.matters[layer].reshape(*weight.shape[:2], *[1] * (weight.dim() - 2))
        reader = _Reader(torch.zeros_like(weight).index_add_(1, proofs.facts[x].labels, weight), bias)
        constants = (~proofs.facts[x].varies & reader.reads.any(0)).nonzero().flatten()
        readers[layer] = _fold_constants(layer, reader, constants, values[x][0]) if len(constants) else reader
    return readers


def _needed(groups: ChannelGroups, readers: dict[Any, _Reader]) -> Tensor:
    """The groups that must stay, and those that any of them is computed from."""
    reads = {layer: reader.reads for layer, reader in readers.items()}
    kept = torch.zeros(groups.count, dtype=torch.bool)
    kept[FIXED] = True
    while True:
        before = kept.clone()
        for layer, pairs in reversed(reads.items()):
            rows = pairs[kept[groups.tracks[layer].groups]] if layer in groups.tracks else pairs
            kept[groups.tracks[layer.args[0]].groups[rows.any(0)]] = True
        if torch.equal(kept, before) and torch.equal(kept := groups.with_fewest(kept), before):
            return kept


def _plan(
    graph: Graph, groups: ChannelGroups, calibration: Calibration, samples: Sequence[int]
) -> tuple[Tensor, dict[Any, _Reader]]:
    """The groups to keep, and new weights for the layers that lose an input channel."""
    readers = _leanest_readers(graph, groups, Proofs(graph, groups, calibration, samples), calibration)
    kept = _needed(groups, readers)
    return kept, {layer: new for layer, new in readers.items() if not kept[groups.tracks[layer.args[0]].groups].all()}


@transforms(needs=("free weights", "no training"))
def remove_dead_channels(graph: Graph, calibration: Calibration, hardware: Hardware) -> list[Node]:
    """channels that the weights prove constant, duplicated or unread -> none, with their share in other weights"""
    # Even with weights of zero, a channel costs its cycles, its memory, and ten bytes of scale and bias in each layer.
    groups = ChannelGroups(graph)
    if not groups.readers or not _plan(graph, groups, calibration, calibration.spread(_FIRST_LOOK))[1]:
        return []
    kept, readers = _plan(graph, groups, calibration, calibration.fitted)
    for layer, reader in readers.items():
        set_operand(layer, layer.args[1], reader.weight)
        set_operand(layer, layer.args[2], reader.bias)
    return remove_channels(groups, kept)
