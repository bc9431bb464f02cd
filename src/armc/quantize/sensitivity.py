"""How much of the output's error each tensor and each weight causes, from backward passes with random probes.

For a probe v of random signs, (v · J e)² is on average the squared output error that a small error e causes.
All figures are noise-to-signal ratios, summed over the outputs.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.passes.evaluation import evaluate
from armc.passes.graph import aten, is_constant, is_float, outputs_of, shape_of
from armc.passes.primitives import HUGE, VIEWS, WEIGHTED, channel_axis
from armc.tosa.ir import Encoding

_PROBED_ELEMENTS = 1 << 24


@dataclass
class Sensitivity:
    noise: dict[Node, float] = field(default_factory=lambda: defaultdict(float))  # from storing a tensor in 8 bits
    gain: dict[Node, Tensor] = field(default_factory=dict)  # per channel of a layer, for an error of variance 1


def results_of(graph: Graph) -> list[Node]:
    """The float outputs, and the floats that integer or bool results are decided from."""
    decisions = [node for node in graph.nodes if node.op == "call_function" and not is_float(node)]
    candidates = [*outputs_of(graph), *(operand for node in decisions for operand in node.all_input_nodes)]
    return list(dict.fromkeys(node for node in candidates if is_float(node) and not is_constant(node)))


def parts_of(node: Node) -> Tensor:
    """For each element, which of the concatenated pieces it belongs to: scores count apart from pixel coordinates."""
    if node.target in VIEWS:
        return node.target(parts_of(node.args[0]), node.args[1])  # type: ignore[arg-type, operator]
    if node.target is not aten.cat.default:
        return torch.zeros(shape_of(node), dtype=torch.int64)
    pieces: list[Tensor] = []
    for piece in node.args[0]:  # type: ignore[union-attr]
        pieces.append(parts_of(piece) + (pieces[-1].max() + 1 if pieces else 0))
    return torch.cat(pieces, node.args[1])  # type: ignore[arg-type]


def error_weights(node: Node, energy: Tensor) -> Tensor:
    """Weights that turn one sample's squared errors into the mean noise-to-signal ratio of the tensor's parts."""
    parts = parts_of(node)
    totals = torch.zeros(int(parts.max()) + 1).index_add(0, parts.flatten(), energy.flatten())
    return (1 / (totals * (totals > 0).sum())).nan_to_num(0, 0)[parts]


def measure(
    graph: Graph, batches: Iterable[list[Tensor]], encodings: dict[Node, Encoding], weights: dict[Node, Tensor]
) -> Sensitivity:
    """`encodings` are those of the tensors that get rounded, and `weights` those of `error_weights`."""
    found, generator, count = Sensitivity(), torch.Generator().manual_seed(0), 0
    elements = sum(math.prod(shape_of(node)) for node in encodings)
    for batch in batches:
        probes = max(1, min(4, _PROBED_ELEMENTS // max(elements * len(batch[0]), 1)))
        count += probes * len(batch[0])
        results: dict[Node, Tensor] = {}

        def watch(node: Node, x: Tensor, results: dict[Node, Tensor] = results) -> Tensor:
            if node in encodings:
                x = x if x.requires_grad else x.detach().requires_grad_()
                x.register_hook(
                    lambda gradient, value=x.detach(): _record(found, node, value, gradient, encodings[node])
                )
            if node in weights:
                results[node] = x
            return x

        with torch.enable_grad():
            evaluate(graph, batch, watch)
        results = {node: y for node, y in results.items() if y.requires_grad}
        for _ in range(probes if results else 0):
            signs = [torch.randint(2, y.shape, generator=generator) * 2 - 1 for y in results.values()]
            seeds = [sign * weights[node].sqrt() for sign, node in zip(signs, results, strict=True)]
            torch.autograd.backward(list(results.values()), seeds, retain_graph=True)
    found.noise = defaultdict(float, {node: total / count for node, total in found.noise.items()})
    found.gain = {node: total / count for node, total in found.gain.items()}
    return found


def _record(found: Sensitivity, node: Node, x: Tensor, gradient: Tensor, encoding: Encoding) -> Tensor | None:
    cleaned = None if gradient.sum().isfinite() else gradient.nan_to_num(0, 0, 0)
    gradient = gradient if cleaned is None else cleaned
    axis = 1 + channel_axis(node) if node.target in WEIGHTED else 2 if x.dim() == 5 else x.dim() - 1
    others = [dim for dim in range(1, x.dim()) if dim != axis]
    low, high = (limit - encoding.zero_point for limit in encoding.limits)
    effect = (x / encoding.step).round_().clamp_(low, high).mul_(encoding.step).sub_(x).mul_(gradient)
    # Errors within a channel can have a common cause, such as a flat background, so they are summed before squaring.
    coherent = effect.sum(others) if others else effect
    found.noise[node] += coherent.where(coherent.abs() < HUGE**0.25, 0).double().square().sum().item()
    if node.target in WEIGHTED:
        found.gain[node] = found.gain.get(node, 0) + gradient.square().sum([0, *others]).double()
    return cleaned
