"""Tensors that carry a signal's whole dynamic range keep 16 bits, and the layers between them precise weights."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.evaluation import evaluate
from armc.graph.formulas import lookup
from armc.graph.primitives import WEIGHTED, has
from armc.graph.symbol import arguments, aten, call_like, inputs_of, is_constant, is_float, outputs_of, scalar_of
from armc.graph.wide import wide_lookup
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware, elements
from armc.measure.score import noise_of
from armc.registry import transforms
from armc.tosa.ir import Encoding
from armc.transforms.editing import replace_node

PCM = Encoding(torch.int16, 2**-15)
_LOW_BITS = 5  # that a weight's second part adds. The copy of the input that it multiplies loses as many
_MOST_LEVELS = 1024  # of 8-bit data, with a scale for each of a few channels
_OCTAVES = 5
_SAMPLES = 16


def _variables(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if is_float(x) and not is_constant(x)]


def _pcm_inputs(graph: Graph, calibration: Calibration) -> set[Node]:
    """Those whose samples are all 16-bit PCM, with both signs and more than 8 bits in use."""
    candidates = {place: x for place, x in enumerate(inputs_of(graph)) if is_float(x)}
    is_signed, is_fine = set(), set()
    for index in calibration.fitted:
        sample = calibration.inputs(index) if candidates else []
        candidates = {place: x for place, x in candidates.items() if PCM.rounded(sample[place]).equal(sample[place])}
        is_signed |= {x for place, x in candidates.items() if sample[place].min() < 0}
        is_fine |= {x for place, x in candidates.items() if (sample[place] * 256).frac().any()}
    return set(candidates.values()) & is_signed & is_fine


def _stays_pcm(node: Any) -> bool:
    if node.target is aten.mul.Tensor:
        return scalar_of(node.args[1]) == 2**-_LOW_BITS
    adds_values = node.target is aten.constant_pad_nd.default and node.args[2] != 0
    return has(node, "moves") and not adds_values and not any(map(is_constant, node.all_input_nodes))


@transforms(needs=("real data", "free weights"))
def keep_pcm_steps(graph: Graph, calibration: Calibration, hardware: Hardware) -> list[Node]:
    """an input whose samples are 16-bit PCM -> int16 with a scale of 1/32768, as the microphone gives it"""
    inputs = _pcm_inputs(graph, calibration)
    for node in _downstream(graph, inputs, _stays_pcm, all):
        node.meta["fixed_encoding"] = PCM
    return sorted(inputs)


def _downstream(graph: Graph, starts: Iterable[Node], passes: Callable[[Node], bool], quantifier: Any) -> set[Node]:
    found = set(starts)
    for node in graph.nodes if found else ():
        if (
            is_float(node)
            and (operands := _variables(node))
            and quantifier(x in found for x in operands)
            and passes(node)
        ):
            found.add(node)
    return found


def _upstream(graph: Graph, ends: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
    found = set(ends)
    for node in reversed(graph.nodes) if found else ():
        if node in found and passes(node):
            found.update(_variables(node))
    return found


def _is_linear(node: Node) -> bool:
    """Apart from a bias or padding."""
    is_scaling = node.target is aten.mul.Tensor and len(_variables(node)) == 1 and is_constant(node.args[1])
    return is_scaling or node.target in WEIGHTED or has(node, "linear") or has(node, "moves")


def _keeps_level(node: Any) -> bool:
    """Whether an operand that is twice as loud can make it twice as loud, as with a mask or a magnitude."""
    if node.target is wide_lookup:
        quiet, loud = lookup(torch.tensor([1.0, 2.0]) ** node.args[1], node.args[-1]).tolist()
        return math.isclose(loud, 2 * quiet, rel_tol=0.01)
    return _is_linear(node) or node.target is aten.mul.Tensor


def _has_few_levels(graph: Graph, calibration: Calibration, node: Node) -> bool:
    place = inputs_of(graph).index(node)
    values = torch.stack([calibration.inputs(index)[place] for index in calibration.spread(_SAMPLES)])
    return len(values.unique()) <= min(_MOST_LEVELS, values.numel() // 4)


def _in_8_bits(weight: Tensor) -> Tensor:
    steps = (weight.flatten(1).abs().amax(1, True) / 127).clamp(min=1e-30)
    return ((weight.flatten(1) / steps).round() * steps).reshape(weight.shape)


def _octave_energies(sound: Tensor) -> Tensor:
    """Along the longest axis of a sample, highest first. The last holds all that is lower."""
    axis = max(range(1, sound.dim()), key=sound.size)
    spectrum = torch.fft.rfft(sound.movedim(axis, -1) * torch.hann_window(sound.shape[axis])).abs().square()
    energies = spectrum.flatten(0, -2).sum(0)
    edges = [len(energies) >> octave for octave in range(_OCTAVES)]
    return torch.stack([energies[low:high].sum() for high, low in itertools.pairwise([*edges, 0])])


def _weight_noise(graph: Graph, calibration: Calibration, layers: Iterable[Any], sounds: set[Node]) -> float:
    """What rounding these layers' weights to 8 bits adds to the worst output, or to the worst octave of a sound."""
    rounded = {layer.args[1]: _in_8_bits(layer.args[1].meta["val"]) for layer in layers}
    batches = list(calibration.batches(graph, calibration.spread(_SAMPLES)))

    def outputs(weights: dict[Node, Tensor]) -> list[Tensor]:
        columns = zip(*(evaluate(graph, batch, None, weights) for batch in batches), strict=True)
        return [torch.cat(column).float().nan_to_num(0, 0, 0) for column in columns]

    worst = 0.0
    for node, exact, noisy in zip(outputs_of(graph), outputs({}), outputs(rounded), strict=True):
        if node in sounds and exact.dim() > 1:
            shares = _octave_energies(noisy - exact) / _octave_energies(exact)
        else:
            shares = (noisy - exact).square().mean() / exact.var(correction=0)
        worst = max(worst, shares.nan_to_num(0, 0).max().item())
    return worst


def _joining_axis(layer: Any) -> int | None:
    """The outermost axis on which a second input, and the weights for it, can be put beside the first."""
    x, weight, *_ = arguments(layer)
    if layer.target is aten.linear.default:
        return -1
    padding, dilation, groups = layer.args[4:]
    spanned = [2 + i for i in (0, 1) if weight.shape[2 + i] == x.shape[2 + i] and (padding[i], dilation[i]) == (0, 1)]
    if groups == 1 and (x.shape[1] >= 8 or not spanned):
        return 1
    return spanned[0] if spanned else None


def _with_split_weights(layer: Node, axis: int, doubled: dict[tuple[Node, int], Tensor]) -> Tensor:
    """w * x = high * x + (32 * low) * (x / 32), in one sum. Both parts are whole numbers of the same step."""
    x, weight, *rest = arguments(layer)
    if (x.node, axis) not in doubled:
        doubled[x.node, axis] = torch.cat([x, x * torch.full([1] * x.dim(), 2**-_LOW_BITS)], axis % x.dim())
    high = _in_8_bits(weight)
    return call_like(layer, doubled[x.node, axis], torch.cat([high, (weight - high) * 2**_LOW_BITS], axis), *rest)


def _paths(graph: Graph, calibration: Calibration) -> tuple[set[Node], set[Node], set[Node]]:
    """What leads linearly to a wide sum; the part of that which comes linearly from the inputs; and sound to sound."""
    parts = [x for node in graph.find_nodes(op="call_function", target=wide_lookup) for x in node.args[0]]
    summed = _upstream(graph, parts, _is_linear)
    front = summed & _downstream(graph, inputs_of(graph), _is_linear, all)
    states = {inputs_of(graph)[place] for place, _ in calibration.pairs}
    sounds = (_pcm_inputs(graph, calibration) | {x for x in summed if x.op == "placeholder"}) - states
    carried = _downstream(graph, sounds, _keeps_level, any)
    smallest = min(map(elements, sounds), default=0)
    next_states = {output for _, output in calibration.pairs}
    ends = [y for place, y in enumerate(outputs_of(graph)) if place not in next_states and 2 * elements(y) >= smallest]
    return summed, front, carried & _upstream(graph, ends, lambda node: node in carried)


@transforms(needs=("free weights", "no checkpoint"))
def split_weights(graph: Graph, calibration: Calibration, hardware: Hardware, *, sqnr: float = 32.0) -> list[Node]:
    """a Fourier transform or filter bank on the signal -> the same with 13-bit weights, as a high and a low part

    This is done if 8-bit weights would leave an output, or an octave of a sound, with less than `sqnr` dB.
    """
    # The error of an 8-bit weight lets the loudest band leak into every other, about 50 dB down.
    _, front, through = _paths(graph, calibration)
    layers = sorted(node for node in front | through if node.target in WEIGHTED)
    if not layers or _weight_noise(graph, calibration, layers, through) < noise_of(sqnr):
        return []
    doubled: dict[tuple[Node, int], Tensor] = {}
    changed = []
    for layer in layers:
        weight, axis = arguments(layer)[1], _joining_axis(layer)
        if axis is not None and not torch.allclose(_in_8_bits(weight), weight, rtol=1e-5, atol=0):
            changed.append(replace_node(layer, partial(_with_split_weights, layer, axis, doubled)))
    return changed


@transforms(needs=("free weights", "no checkpoint"))
def widen_signals(graph: Graph, calibration: Calibration, hardware: Hardware) -> list[Node]:
    """the tensors ahead of a 32-bit sum, its root, and those between sound in and sound out -> 16 bits"""
    summed, front, through = _paths(graph, calibration)
    coarse = {x for x in inputs_of(graph) if x in summed and _has_few_levels(graph, calibration, x)}
    magnitudes = set(filter(_keeps_level, graph.find_nodes(op="call_function", target=wide_lookup)))
    widened = sorted((summed | through | magnitudes) - _downstream(graph, coarse, lambda node: has(node, "moves"), all))
    for node in widened:
        node.meta["wide"] = True
        if node.target in WEIGHTED and (node in front or node in through):
            node.meta["finest"] = True
    return widened
