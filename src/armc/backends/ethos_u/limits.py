"""What is left after the NPU passes that a target cannot run, or that Vela would get wrong."""

import torch

from armc.backends.ethos_u.emulation import MAX_GATHERED
from armc.backends.ethos_u.rewriter import NpuRewriter
from armc.backends.ethos_u.targets import Target
from armc.errors import Refusal
from armc.registry import rewrites
from armc.tosa.builder import replaced
from armc.tosa.ir import Graph, Value

_MAX_CHANNELS = 65536
_ONLY_U85 = "use an Ethos-U85 or --cpu-fallback"
_U55_LACKS = {
    "INTDIV": f"the NPU has no divider; divide as floats, or {_ONLY_U85}",
    "BITWISE_AND": f"the NPU has no bitwise operators; {_ONLY_U85}",
    "BITWISE_OR": f"the NPU has no bitwise operators; {_ONLY_U85}",
    "BITWISE_XOR": f"the NPU has no bitwise operators; {_ONLY_U85}",
}


def _loses_zero_point(value: Value) -> bool:
    """Vela folds a PAD with zeros into the convolution after it, and then forgets the input's zero point."""
    return value.op == "PAD" and value.attrs["pad_const"].item() == 0 and value.encoding.zero_point != 0


@rewrites("npu", "PAD")
def pad_by_concat(g: NpuRewriter, value: Value) -> Value | None:
    """a PAD that Vela would fold into a convolution with the wrong zero point -> CONCAT"""
    if not _loses_zero_point(value):
        return None
    (x,), padding = value.inputs, value.attrs["padding"]
    for axis in range(len(x.shape)):
        before, after = (
            [g.full_like(x, 0, replaced(x.shape, axis, n))] if n else [] for n in padding[2 * axis : 2 * axis + 2]
        )
        x = g.concat([*before, x, *after], axis)
    return x


def _reason(value: Value, target: Target) -> str | None:
    if _loses_zero_point(value):
        return "Vela would miscompile this padding; enable the pass pad-by-concat"
    if (
        value.op in ("CONV2D", "DEPTHWISE_CONV2D")
        and (channels := max(value.shape[3], value.inputs[0].shape[3])) > _MAX_CHANNELS
    ):
        return f"it has {channels} channels and the NPU takes {_MAX_CHANNELS}; split the layer"
    if target.family == "u85":
        return None
    if value.op == "GATHER":
        rows = value.inputs[0].shape[1]
        return f"the NPU has no gather, and emulates it for up to {MAX_GATHERED} rows, not {rows}; {_ONLY_U85}"
    if value.op == "MATMUL" and value.inputs[0].dtype is not torch.int8:
        return f"the NPU multiplies only 8-bit matrices; give its inputs 8 bits, or {_ONLY_U85}"
    if value.dtype is torch.bool:
        return "the NPU has no bool; enable the pass bools-to-integers"
    return _U55_LACKS.get(value.op)


def refusals(graph: Graph, target: Target) -> list[Refusal]:
    return [Refusal(value.origin, reason) for value in graph.operators() if (reason := _reason(value, target))]
