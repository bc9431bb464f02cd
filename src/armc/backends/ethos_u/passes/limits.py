"""What is left after the NPU passes that a target cannot run, or that Vela would get wrong."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from armc.backends.ethos_u.passes.rewriter import NARROW, NpuRewriter
from armc.backends.ethos_u.passes.substitutes import MAX_GATHERED
from armc.backends.ethos_u.targets import Target
from armc.errors import Refusal
from armc.registry import rewrites
from armc.tosa.builder import replaced
from armc.tosa.convolution import CONVOLUTIONS, Convolution
from armc.tosa.ir import Graph, Value

MAX_PADDING = 127
MAX_LENGTH = 65536  # of an axis, which the NPU holds in 16 bits
_MAX_WEIGHT_SUM = 127 * 65536  # of absolute values; beyond it the accumulator can overflow
_ONLY_U85 = "use an Ethos-U85 or --cpu-fallback"
_ON_BOOLS = ("EQUAL", "GREATER", "GREATER_EQUAL", "SELECT", "LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR", "LOGICAL_XOR")
# What the U55 and U65 lack, and the pass that makes up for it.
U55_LACKS = {
    "INTDIV": ("divider", "long-division"),
    "GATHER": ("gather", "gather-by-arithmetic"),
    **dict.fromkeys(("BITWISE_AND", "BITWISE_OR", "BITWISE_XOR"), ("bitwise logic", "bitwise-by-fields")),
    **dict.fromkeys(_ON_BOOLS, ("bool", "bools-to-integers")),
}


def _is_folded_wrongly(value: Value) -> bool:
    """Vela folds a PAD with zeros into the convolution after it, forgets the zero point, and ignores MAX_PADDING."""
    if value.op != "PAD" or value.attrs["pad_const"].item() != 0 or value.dtype not in NARROW:
        return False
    return value.encoding.zero_point != 0 or max(value.attrs["padding"]) > MAX_PADDING


def padded_by_concat(g: NpuRewriter, x: Value, padding: Sequence[int], filler: int) -> Value:
    for axis in range(len(x.shape)):
        amounts = padding[2 * axis : 2 * axis + 2]
        before, after = ([g.full_like(x, filler, replaced(x.shape, axis, n))] if n else [] for n in amounts)
        x = g.concat([*before, x, *after], axis)
    return x


@rewrites("npu", "PAD")
def pad_by_concat(g: NpuRewriter, value: Value) -> Value | None:
    """a PAD that Vela would fold into a convolution wrongly -> CONCAT"""
    return padded_by_concat(g, value.inputs[0], value.attrs["padding"], 0) if _is_folded_wrongly(value) else None


@rewrites("npu", "RESCALE")
def split_channels(g: NpuRewriter, value: Value) -> Value | None:
    """a convolution with over 65536 channels -> several, or one with part of the channels along the width"""
    if (found := Convolution.match(value)) is None:
        return None
    layer, x = found
    if (outputs := value.shape[3]) > MAX_LENGTH:
        parts = [(start, min(MAX_LENGTH, outputs - start)) for start in range(0, outputs, MAX_LENGTH)]
        inputs = [g.narrow(x, 3, *part) if layer.depthwise else x for part in parts]
        layers = [layer.channels(slice(start, start + count)) for start, count in parts]
        return g.concat([part.build(g, source) for part, source in zip(layers, inputs, strict=True)], 3)
    if x.shape[3] <= MAX_LENGTH or not layer.is_pointwise:
        return None
    taps = math.ceil(x.shape[3] / MAX_LENGTH)
    extra = -x.shape[3] % taps
    weight = F.pad(layer.weight, (0, extra)).reshape(outputs, 1, taps, -1)
    return replace(layer, weight=weight).build(g, g.reshape(g.pad(x, 3, 0, extra), (1, -1, *weight.shape[2:])))


@rewrites("npu", "TRANSPOSE")
def split_transposes(g: NpuRewriter, value: Value) -> Value | None:
    """TRANSPOSE with an axis longer than 65536 -> one for each half"""
    (x,), perms, length = value.inputs, value.attrs["perms"], max(value.shape)
    if length <= MAX_LENGTH:
        return None
    axis, half = x.shape.index(length), length // 2
    halves = g.narrow(x, axis, 0, half), g.narrow(x, axis, half, length - half)
    return g.concat([g.transpose(part, perms) for part in halves], perms.index(axis))


def _largest_sum_of_weights(convolution: Value) -> int:
    """Or 0, if there are too few for it to matter."""
    weight = convolution.inputs[1].data.flatten(1)
    return int(weight.short().abs().sum(1).max()) if 128 * weight.shape[1] > _MAX_WEIGHT_SUM else 0


def _reason(value: Value, target: Target) -> str | None:
    if _is_folded_wrongly(value):
        return "Vela would miscompile this padding; enable the pass pad-by-concat"
    if value.op in CONVOLUTIONS and (channels := max(value.shape[3], value.inputs[0].shape[3])) > MAX_LENGTH:
        return f"it has {channels} channels and the NPU takes {MAX_LENGTH}; split the layer"
    if value.op == "CONV2D" and (total := _largest_sum_of_weights(value)) > _MAX_WEIGHT_SUM:
        return f"the weights of one output add up to {total} steps and the NPU takes {_MAX_WEIGHT_SUM}; split the layer"
    if target.family == "u85":
        return None
    if value.op == "GATHER" and (rows := value.inputs[0].shape[1]) > MAX_GATHERED:
        return f"the NPU has no gather, and emulates it for up to {MAX_GATHERED} rows, not {rows}; {_ONLY_U85}"
    if value.op == "MATMUL" and value.inputs[0].dtype is not torch.int8:
        return f"the NPU multiplies only 8-bit matrices; give its inputs 8 bits, or {_ONLY_U85}"
    if lack := U55_LACKS.get("SELECT" if value.dtype is torch.bool else value.op):
        return f"the NPU has no {lack[0]}; enable the pass {lack[1]}"
    return None


def refusals(graph: Graph, target: Target) -> list[Refusal]:
    return [Refusal(value.origin, reason) for value in graph.operators() if (reason := _reason(value, target))]
