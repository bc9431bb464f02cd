"""The fewest cycles that each layer's work could take, and a note where a model loses most of its time far above it."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph

from armc.artifacts.manifest import Layer
from armc.backends.backend import Compilation
from armc.backends.ethos_u.targets import Target
from armc.errors import Origin, Refusal
from armc.graph.primitives import MOVEMENT, POINTWISE, PRIMITIVES, WEIGHTED
from armc.graph.symbol import aten, is_constant, origin_of, shape_of
from armc.measure.hardware import elements

_MACS_PER_RESULT = 64  # the output stage writes one result in the time that the array takes for this many
_SCALE_BYTES = 10  # of each output channel, which are fetched with the weights
_LEAST_CYCLES = 20_000
_TIMES_THE_BOUND = 10

_BY_INDEX = "Pick fewer and longer rows, or give the whole tensor to the firmware and index it there."
_SORTING = "Take amax or argmax, or give the scores to the firmware and sort them there."
# By the model's operator, and failing that by the TOSA operator that takes the time.
_ADVICE = {
    "grid_sampler": "Sample a smaller image, or fewer points; a constant grid is cheap.",
    **dict.fromkeys(("topk", "sort", "argsort"), _SORTING),
    **dict.fromkeys(("gather", "index", "index_select", "embedding", "scatter", "index_put", "GATHER"), _BY_INDEX),
    "MATMUL": "Only the U85 multiplies two activations on its MAC array; use fewer tokens, or a convolution.",
    **dict.fromkeys(
        ("TRANSPOSE", "RESHAPE", "SLICE", "CONCAT", "PAD", "TILE", "REVERSE"),
        "It only moves data; keep the channels on one axis, and move them in runs of 16 or more.",
    ),
    **dict.fromkeys(
        ("CONV2D", "DEPTHWISE_CONV2D"),
        "Give it 8 or more channels on either side, a stride of at most 3 and a dilation of at most 2.",
    ),
}
_OTHERWISE = "Write it with convolutions or linear layers, or apply it to a smaller tensor."


def _work(node: Any) -> int:
    """In MACs. Moving data counts for nothing, nor does a function of one tensor, which its writer can apply."""
    if node.target in WEIGHTED:
        return elements(node) * max(math.prod(shape_of(node.args[1])[1:]), _MACS_PER_RESULT)
    if node.target is aten.bmm.default:
        return elements(node) * max(shape_of(node.args[0])[2], _MACS_PER_RESULT)
    variables = [x for x in node.all_input_nodes if not is_constant(x)]
    if node.target not in PRIMITIVES or node.target in MOVEMENT or (node.target in POINTWISE and len(variables) < 2):
        return 0
    return max(elements(node) * _MACS_PER_RESULT, 8 * max(map(elements, variables), default=0))


def with_bounds(layers: Sequence[Layer], graph: Graph, target: Target) -> list[Layer]:
    """A bound is the slowest of the MAC array, the output stage and the weights' memory on the float graph's work."""
    work: Counter[str] = Counter()
    scales: Counter[str] = Counter()
    for node in graph.nodes:
        work[origin_of(node).layer] += _work(node)
        scales[origin_of(node).layer] += shape_of(node.args[1])[0] * _SCALE_BYTES if node.target in WEIGHTED else 0

    def bound(layer: Layer) -> int:
        fetch = (layer.weight_bytes + scales[layer.module]) / target.weight_bytes_per_cycle
        return min(math.ceil(max(work[layer.module] / target.macs, fetch)), layer.cycles)

    return [layer.model_copy(update={"bound": bound(layer)}) for layer in layers]


def notes(compilations: Sequence[Compilation], graphs: Sequence[Graph], target: Target) -> list[str]:
    """One line of the model counts as one, in however many modules it runs."""
    cycles: dict[Origin, Counter[str]] = defaultdict(Counter)
    firsts: dict[tuple[str, str], Origin] = {}
    fetched: Counter[Origin] = Counter()
    for each in compilations:
        for operation in each.program.operations if each.program else ():
            value = None if operation.index is None else each.tosa.operators[operation.index]
            origin = value.origin if value else Origin()
            first = firsts.setdefault(_line(origin), origin)
            cycles[first][value.op if value else ""] += operation.cycles
            fetched[first] += operation.weight_bytes
    total = sum(each.total() for each in cycles.values())
    if total < _LEAST_CYCLES:
        return []
    worst = max(cycles, key=lambda origin: cycles[origin].total())
    work = sum(_work(node) for graph in graphs for node in graph.nodes if _line(origin_of(node)) == _line(worst))
    spent, bound = cycles[worst].total(), max(work / target.macs, fetched[worst] / target.weight_bytes_per_cycle)
    if not worst.operator or 2 * spent <= total or spent < _TIMES_THE_BOUND * bound:
        return []
    advice = _ADVICE.get(worst.operator) or _ADVICE.get(cycles[worst].most_common(1)[0][0], _OTHERWISE)
    excess = f", {spent / bound:,.0f} times what its arithmetic needs" if bound else ""
    return [str(Refusal(worst, f"takes {spent / total:.0%} of the cycles{excess}. {advice}"))]


def _line(origin: Origin) -> tuple[str, str]:
    return origin.operator, origin.source
