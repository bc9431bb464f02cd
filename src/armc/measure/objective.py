"""The score as one number that the quantizer can lower: a weight for each squared error of each result."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.evaluation import Visitor, evaluate
from armc.graph.symbol import is_constant, is_float, outputs_of, shape_of
from armc.measure.calibration import Calibration, batch_size
from armc.measure.parts import logits_of
from armc.measure.score import Moments, error_weights, usable
from armc.measure.threads import in_order

_FOLLOWED_CALLS = 48  # after which an error in the state is taken to go on fading as it has
_FEW_PROBABILITIES = 64
_NUDGE = 1e-2  # of the state's own spread

Results = dict[Node, Tensor]


def results_of(graph: Graph) -> list[Node]:
    """The float outputs, and the floats that integer or bool results are decided from.

    A few probabilities are mostly saturated, and hide errors that a closer call would show. So their logits count too.
    """
    outputs = outputs_of(graph)
    decisions = [node for node in graph.nodes if node.op == "call_function" and not is_float(node)]
    logits = [x for y in outputs if math.prod(shape_of(y)) <= _FEW_PROBABILITIES and (x := logits_of(y))]
    candidates = [*outputs, *logits, *(operand for node in decisions for operand in node.all_input_nodes)]
    return list(dict.fromkeys(node for node in candidates if is_float(node) and not is_constant(node)))


def run(
    graph: Graph, batch: Sequence[Tensor], visit: Visitor | None = None, constants: Results | None = None
) -> Results:
    """The values of `results_of`."""
    wanted, results = set(results_of(graph)), {}

    def keep(node: Node, x: Tensor) -> Tensor | None:
        replacement = visit(node, x) if visit else None
        if node in wanted:
            results[node] = x if replacement is None else replacement
        return replacement

    evaluate(graph, batch, keep, constants)
    return results


@dataclass(frozen=True)
class Objective:
    weights: dict[Node, Tensor]
    parts: dict[Node, Tensor]

    def noises(self, exact: Results, changed: Results) -> Tensor:
        """For each part of each result, the sum over a batch."""
        noises = [torch.zeros(0, dtype=torch.float64)]
        for node, weights in self.weights.items():
            errors = (changed[node] - exact[node]).double().nan_to_num(math.inf).where(usable(exact[node]), 0)
            terms = (errors.square().sum(0) * weights).where(weights > 0, 0)
            noises.append(self.parts[node].flatten().bincount(terms.flatten()))
        return torch.cat(noises)


def objective_from(graph: Graph, calibration: Calibration, batches: Iterable[Results]) -> Objective:
    """From the float results on some samples. An error in the state counts for all the calls that it reaches."""
    moments = {node: Moments() for node in results_of(graph)}
    for results in batches:
        for node, y in results.items():
            moments[node].add(y)
    objective = Objective({}, {})
    for node, each in moments.items():
        objective.parts[node], objective.weights[node] = error_weights(node, each)
    outputs = outputs_of(graph)
    states = {outputs[output]: place for place, output in calibration.pairs if outputs[output] in moments}
    factors = {node: _persistence(graph, calibration, objective, place, node) for node, place in states.items()}
    for node, factor in factors.items():
        objective.weights[node] = objective.weights[node] * factor
    return objective


def objective_on(graph: Graph, calibration: Calibration, samples: Sequence[int]) -> Objective:
    batches = in_order(lambda batch: run(graph, batch), calibration.batches(graph, samples))
    return objective_from(graph, calibration, batches)


def _persistence(graph: Graph, calibration: Calibration, objective: Objective, place: int, state: Node) -> float:
    """How many times an error in the state counts, if every call makes the same one, as with a step that rounds away.

    That is the square of the sum of its amplitudes in the calls that follow.
    """
    total, outputs, weights = len(calibration.samples), outputs_of(graph), objective.weights[state]
    starts = calibration.spread(min(4, batch_size(graph)))
    spread = (weights * weights.numel()).rsqrt().nan_to_num(0, 0)
    nudge = _NUDGE * spread * torch.randn(len(starts), *spread.shape, generator=torch.Generator().manual_seed(0))
    carried: dict[int, Tensor] = {}
    amplitudes = [1.0]
    while len(amplitudes) <= _FOLLOWED_CALLS and amplitudes[-1] > 1e-2:
        # The exact run and the nudged one are the halves of one batch.
        samples = [calibration.inputs((start + len(amplitudes)) % total) for start in starts]
        batch = [torch.stack(column * 2) for column in zip(*samples, strict=True)]
        carried = carried or {place: batch[place] + torch.cat([torch.zeros_like(nudge), nudge])}
        results = evaluate(graph, [carried.get(at, x) for at, x in enumerate(batch)])
        carried = {at: results[output] for at, output in calibration.pairs}
        exact, nudged = ({y: results[at].chunk(2)[half] for at, y in enumerate(outputs)} for half in (0, 1))
        seen = Objective({y: objective.weights[y] for y in exact if y in objective.weights}, objective.parts)
        amplitudes.append(min(math.sqrt(seen.noises(exact, nudged).sum() / len(starts)) / _NUDGE, 100))
    half = len(amplitudes) // 2
    fading = min((amplitudes[-1] / amplitudes[half - 1]) ** (1 / (len(amplitudes) - half)), 1)
    rest = sum(fading**call for call in range(1, total - len(amplitudes)))
    return (sum(amplitudes) + amplitudes[-1] * rest) ** 2
