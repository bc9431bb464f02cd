"""How much of the output's error each tensor and each weight causes, from backward passes with random probes.

For a probe v of random signs, (v · J e)² is on average the squared output error that a small error e causes.
All figures are noise-to-signal ratios, summed over the outputs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.evaluation import evaluate
from armc.graph.primitives import HUGE, VIEWS, WEIGHTED, channel_axis
from armc.graph.symbol import aten, is_constant, is_float, outputs_of, shape_of
from armc.tosa.ir import Encoding

_PROBED_ELEMENTS = 1 << 24

Recorder = Callable[[Node, Tensor, Tensor | None, Tensor], None]  # a node, its value, a layer's input, the gradient


def results_of(graph: Graph) -> list[Node]:
    """The float outputs, and the floats that integer or bool results are decided from."""
    decisions = [node for node in graph.nodes if node.op == "call_function" and not is_float(node)]
    candidates = [*outputs_of(graph), *(operand for node in decisions for operand in node.all_input_nodes)]
    return list(dict.fromkeys(node for node in candidates if is_float(node) and not is_constant(node)))


def parts_of(node: Any) -> Tensor:
    """For each element, which of the concatenated pieces it belongs to: scores count apart from pixel coordinates."""
    if node.target in VIEWS:
        return node.target(parts_of(node.args[0]), node.args[1])
    if node.target is not aten.cat.default:
        return torch.zeros(shape_of(node), dtype=torch.int64)
    pieces: list[Tensor] = []
    for piece in node.args[0]:
        pieces.append(parts_of(piece) + (pieces[-1].max() + 1 if pieces else 0))
    return torch.cat(pieces, node.args[1])


def error_weights(node: Node, energy: Tensor) -> Tensor:
    """Weights that turn one sample's squared errors into the mean noise-to-signal ratio of the tensor's parts."""
    parts = parts_of(node)
    totals = torch.zeros(int(parts.max()) + 1).index_add(0, parts.flatten(), energy.flatten())
    return (1 / (totals * (totals > 0).sum())).nan_to_num(0, 0)[parts]


def probe(
    graph: Graph,
    batches: Iterable[list[Tensor]],
    count: int,
    watched: Collection[Node],
    record: Recorder,
    weights: dict[Node, Tensor] | None = None,
) -> None:
    """`count` is the number of samples. `weights` are those of `error_weights`, by default for each batch itself."""
    generator = torch.Generator().manual_seed(0)
    probes = max(1, min(4, _PROBED_ELEMENTS // max(sum(math.prod(shape_of(x)) for x in watched) * count, 1)))
    for batch in batches:
        values = _forward(graph, batch, watched, record)
        results = {node: values[node] for node in results_of(graph) if values[node].requires_grad}
        shares = weights or {node: error_weights(node, y.detach().square().mean(0)) for node, y in results.items()}
        for _ in range(probes if results else 0):
            signs = [torch.randint(2, y.shape, generator=generator) * 2 - 1 for y in results.values()]
            seeds = [sign * (shares[y] / (probes * count)).sqrt() for sign, y in zip(signs, results, strict=True)]
            torch.autograd.backward(list(results.values()), seeds, retain_graph=True)


@torch.enable_grad()
def _forward(graph: Graph, batch: list[Tensor], watched: Collection[Node], record: Recorder) -> dict[Node, Tensor]:
    values: dict[Node, Tensor] = {}

    def hook(node: Node, x: Tensor, source: Tensor | None, gradient: Tensor) -> Tensor:
        gradient = gradient if gradient.sum().isfinite() else gradient.nan_to_num(0, 0, 0)
        record(node, x, source, gradient)
        return gradient

    def watch(node: Any, x: Tensor) -> Tensor:
        if node in watched:
            x = x if x.requires_grad else x.detach().requires_grad_()
            source = values[node.args[0]].detach() if node.target in WEIGHTED else None
            x.register_hook(partial(hook, node, x.detach(), source))
        values[node] = x
        return x

    evaluate(graph, batch, watch)
    return values


class Sensitivity:
    def __init__(self, encodings: dict[Node, Encoding], trials: dict[Node, tuple[Tensor, Tensor]]) -> None:
        """`encodings` are those of the tensors that get rounded, and `trials` errors of weights and biases."""
        self.encodings, self.trials = encodings, trials
        self.noise: dict[Node, float] = defaultdict(float)  # from storing a tensor in its encoding
        self.trial_noise: dict[Node, float] = defaultdict(float)
        self.gain: dict[Node, Tensor] = {}  # per channel of a layer, for independent errors of variance 1

    def record(self, node: Any, x: Tensor, source: Tensor | None, gradient: Tensor) -> None:
        axis = 1 + channel_axis(node) if node.target in WEIGHTED else 2 if x.dim() == 5 else x.dim() - 1
        others = [dim for dim in range(1, x.dim()) if dim != axis]

        def noise(errors: Tensor) -> float:
            # The errors of a channel can have one cause, such as a flat background, so they are summed, then squared.
            effect = errors.mul_(gradient).sum(others) if others else errors.mul_(gradient)
            return effect.where(effect.abs() < HUGE**0.25, 0).double().square().sum().item()

        self.noise[node] += noise(self.encodings[node].rounded(x).sub_(x))
        if source is not None and node in self.trials:
            errors = node.target(
                source.flatten(0, 1) if source.dim() > 2 else source, *self.trials[node], *node.args[3:]
            )
            self.trial_noise[node] += noise(errors.reshape(x.shape))
            self.gain[node] = self.gain.get(node, 0) + gradient.square().sum([0, *others]).double()
