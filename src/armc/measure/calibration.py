"""The samples that quantization is fitted to, and those that judge it."""

import hashlib
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from armc.graph.network import Network
from armc.graph.symbol import is_float, shape_of
from armc.measure.score import Moments, usable
from armc.measure.threads import in_order
from armc.measure.vocabulary import Variation, samples_with_unseen_rows

Sample = tuple[Tensor, ...]

FEWEST_SAMPLES = 8  # that leave some to hold out
_BATCH_ELEMENTS = 1 << 25  # of all activations together, which a backward pass keeps
_MAX_HELD_OUT = 64
_ALWAYS_ORDINARY = 32  # so few samples of a large model are not searched for rare events
_MAX_RARE = 16
_RARE_SHARE = 6.0  # times the average sample's part in an output's variance
_SKETCH = 64  # blocks of an output whose extremes are kept for each sample


@dataclass
class Calibration:
    samples: Sequence[Sample]  # the model's inputs
    carried: dict[int, list[Tensor]]  # by position among the graph's inputs, the state at each sample
    pairs: list[tuple[int, int]]  # the graph's inputs and outputs that carry one state
    fitted: Sequence[int] = ()  # like the held-out ones, without repetitions
    held_out: Sequence[int] = ()
    rare: Sequence[int] = ()  # fitted samples whose outputs stand out, such as an alarm
    invented: Sequence[Variation] = ()  # for cases that the samples lack; their indices follow the samples'
    signals: list[Moments] = field(default_factory=list)  # of the outputs on all samples, if they were all run
    constant_inputs: Sequence[int] = ()

    def inputs(self, index: int) -> list[Tensor]:
        if index >= len(self.samples):
            base, replaced, tokens = self.invented[index - len(self.samples)]
            return [tokens if place == replaced else x for place, x in enumerate(self.inputs(base))]
        return _merged(self.samples[index], {place: states[index] for place, states in self.carried.items()})

    @property
    def carried_pairs(self) -> list[tuple[int, int]]:
        return [(place, output) for place, output in self.pairs if place in self.carried]

    def batches(self, graph: Graph, indices: Sequence[int]) -> Iterator[list[Tensor]]:
        size = batch_size(graph)
        for start in range(0, len(indices), size):
            columns = zip(*(self.inputs(index) for index in indices[start : start + size]), strict=True)
            yield [_channels_last(torch.stack(column)) for column in columns]

    @property
    def unusual(self) -> list[int]:
        """The samples that every range has to hold."""
        return [*self.rare, *range(len(self.samples), len(self.samples) + len(self.invented))]

    @property
    def ordinary(self) -> list[int]:
        """The other fitted samples."""
        return [index for index in self.fitted if index not in self.rare]

    def judged(self, graph: Graph) -> Sequence[int]:
        """The ordinary samples to measure the error on: those held out, if any, and fewer for a large model."""
        return _spread(self.held_out or self.ordinary, max(8, batch_size(graph)))

    def probed(self, graph: Graph) -> Sequence[int]:
        """The judged and rare samples, and fitted ones too for a small model, whose few outputs say little each."""
        judged = self.judged(graph)
        extra = batch_size(graph) // 2 - len(judged) if self.held_out else 0
        return [*judged, *self.rare[:4], *_spread(self.ordinary, extra)]

    def spread(self, most: int) -> Sequence[int]:
        """At most this many of the fitted samples, from first to last."""
        return _spread(self.fitted, most)


def _merged[Value](sample: Sequence[Value], state: dict[int, Value]) -> list[Value]:
    given = dict(enumerate(sample)) | state
    return [given[place] for place in sorted(given)]


def closed_loop[Value](
    step: Callable[[list[Value]], Sequence[Value]], samples: Iterable[Sequence[Value]], pairs: Sequence[tuple[int, int]]
) -> Iterator[Sequence[Value]]:
    """The results of consecutive calls. After the first, the input of each pair is the output of the call before."""
    state: dict[int, Value] = {}
    for sample in samples:
        results = step(_merged(sample, state))
        state = {place: results[output] for place, output in pairs}
        yield results


def _spread(indices: Sequence[int], most: int) -> list[int]:
    """One from each of `most` stretches, at random, since samples often take their classes in turn."""
    count, choice = min(most, len(indices)), random.Random(0).choice
    return [choice(indices[len(indices) * n // count : len(indices) * (n + 1) // count]) for n in range(count)]


def batch_size(graph: Graph, shares: int = 1) -> int:
    """The samples that fit the memory for a batch, or one share of it."""
    elements = sum(math.prod(shape_of(node)) for node in graph.nodes if node.op != "get_attr" and is_float(node))
    return max(1, min(64, _BATCH_ELEMENTS // shares // max(elements, 1)))


def _channels_last(batch: Tensor) -> Tensor:
    """torch convolves faster in this layout."""
    return batch.movedim(2, -1).contiguous().movedim(-1, 2) if batch.dim() == 5 else batch


@torch.no_grad()
def calibration_for(network: Network, samples: Sequence[Sample]) -> Calibration:
    """A quarter of the samples is held out, but no rare one. State is carried from each sample to the next."""
    carried = {state.input: [state.initial] for state in network.states if state.initial is not None}
    calibration = Calibration(samples, carried, network.pairs)
    unusualness = torch.zeros(len(samples))
    if carried or len(samples) > _ALWAYS_ORDINARY or batch_size(network.graph) >= len(samples):
        calibration.signals = [Moments() for _ in network.outputs]
        unusualness = _survey(network, calibration)
    digests = [tuple(map(_digest, calibration.inputs(index))) for index in range(len(samples))]
    first_of = {digest: index for index, digest in reversed(list(enumerate(digests)))}
    distinct = sorted(first_of.values())
    rare = sorted((index for index in distinct if unusualness[index] > _RARE_SHARE), key=lambda at: -unusualness[at])
    calibration.rare = rare[: min(_MAX_RARE, len(distinct) // 8)]
    if len(distinct) >= FEWEST_SAMPLES:
        ordinary = [index for index in distinct if index not in calibration.rare]
        calibration.held_out = _spread(ordinary, min(len(distinct) // 4, _MAX_HELD_OUT))
    calibration.fitted = sorted(set(distinct) - set(calibration.held_out))
    calibration.constant_inputs = [
        place for place, column in enumerate(zip(*digests, strict=True)) if len(set(column)) == 1
    ]
    calibration.invented = samples_with_unseen_rows(network.graph, calibration.inputs, calibration.fitted)
    return calibration


def _digest(x: Tensor) -> bytes:
    return hashlib.sha1(x.resolve_conj().contiguous().flatten().view(torch.uint8).numpy()).digest()


def _results(network: Network, calibration: Calibration) -> Iterator[Sequence[Tensor]]:
    """The float model's, on every sample. Fills in the state as it goes."""
    count = len(calibration.samples)
    if not calibration.carried:
        yield from in_order(network.reference, map(calibration.inputs, range(count)))
        return
    pairs = calibration.carried_pairs
    initial = {place: states[0] for place, states in calibration.carried.items()}
    given = (_merged(sample, initial) for sample in calibration.samples)
    for results in closed_loop(network.reference, given, pairs):
        for place, output in pairs:
            calibration.carried[place].append(results[output].to(initial[place].dtype))
        yield results


def _survey(network: Network, calibration: Calibration) -> Tensor:
    """For each sample, how far it stands out in some output: 1 is average."""
    sketches: list[list[Tensor]] = [[] for _ in network.outputs]
    for results in _results(network, calibration):
        for signal, sketch, y in zip(calibration.signals, sketches, results, strict=False):
            signal.add(y[None])
            sketch.append(_extremes(y))
    unusualness = torch.zeros(len(calibration.samples), dtype=torch.float64)
    views = list(map(torch.stack, sketches))
    # Probabilities err where they are undecided, which may be on very few samples.
    views += [(p * (1 - p)).sum(1, True) for p in views if p.shape[1] <= _SKETCH and p.min() >= 0 and p.max() <= 1]
    for view in views:
        squares = (view - view.mean(0)).square()
        unusualness = unusualness.maximum((squares / squares.mean(0)).nanmean(1).nan_to_num(0))
    return unusualness


def _extremes(y: Tensor) -> Tensor:
    row = (y.abs() if y.is_complex() else y).double().reshape(1, -1)
    row = row.where(usable(row), 0)
    return row[0] if y.numel() <= _SKETCH else F.adaptive_max_pool1d(torch.cat([row, -row]), _SKETCH).flatten()
