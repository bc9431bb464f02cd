"""The samples that quantization is fitted to, and those that judge it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph

from armc.graph.evaluation import evaluate
from armc.graph.network import Network
from armc.graph.symbol import is_float, shape_of

Sample = tuple[Tensor, ...]

_BATCH_ELEMENTS = 1 << 25  # of all activations together, which a backward pass keeps
_MAX_HELD_OUT = 32


@dataclass
class Calibration:
    samples: Sequence[Sample]  # the model's inputs
    carried: dict[int, list[Tensor]]  # by position among the graph's inputs, the state at each sample
    pairs: list[tuple[int, int]]  # the graph's inputs and outputs that carry one state
    fitted: Sequence[int]
    held_out: Sequence[int]

    def inputs(self, index: int) -> list[Tensor]:
        given = dict(enumerate(self.samples[index])) | {place: states[index] for place, states in self.carried.items()}
        return [given[place] for place in sorted(given)]

    def batches(self, graph: Graph, indices: Sequence[int]) -> Iterator[list[Tensor]]:
        size = _batch_size(graph)
        for start in range(0, len(indices), size):
            columns = zip(*(self.inputs(index) for index in indices[start : start + size]), strict=True)
            yield [_channels_last(torch.stack(column)) for column in columns]

    def judged(self, graph: Graph) -> Sequence[int]:
        """The samples to measure the error on: those held out if there are any, and fewer for a large model."""
        return (self.held_out or self.fitted)[: max(8, _batch_size(graph))]

    def probed(self, graph: Graph) -> Sequence[int]:
        """The judged samples, and fitted ones too for a small model, whose few outputs say little per sample."""
        judged = self.judged(graph)
        extra = _batch_size(graph) // 2 - len(judged) if self.held_out else 0
        return [*judged, *self.fitted[: max(extra, 0)]]

    def spread(self, most: int) -> Sequence[int]:
        """At most this many of the fitted samples, evenly spaced."""
        return self.fitted[:: math.ceil(len(self.fitted) / most)]


def _batch_size(graph: Graph) -> int:
    elements = sum(math.prod(shape_of(node)) for node in graph.nodes if node.op != "get_attr" and is_float(node))
    return max(1, min(64, _BATCH_ELEMENTS // max(elements, 1)))


def _channels_last(batch: Tensor) -> Tensor:
    """torch convolves faster in this layout."""
    return batch.movedim(2, -1).contiguous().movedim(-1, 2) if batch.dim() == 5 else batch


@torch.no_grad()
def calibration_for(network: Network, samples: Sequence[Sample]) -> Calibration:
    """Every fourth sample is held out. State is carried from each sample to the next."""
    pairs = network.pairs
    state = {each.input: each.initial for each in network.states if each.initial is not None}
    held_out = list(range(3, len(samples), max(4, len(samples) // _MAX_HELD_OUT))) if len(samples) >= 8 else []
    fitted = sorted(set(range(len(samples))) - set(held_out))
    calibration = Calibration(samples, {place: [initial] for place, initial in state.items()}, pairs, fitted, held_out)
    for index in range(len(samples) - 1 if state else 0):
        results = evaluate(network.graph, [x[None] for x in calibration.inputs(index)])
        for place, output in pairs:
            if place in state:
                calibration.carried[place].append(results[output][0].clone())
    return calibration
