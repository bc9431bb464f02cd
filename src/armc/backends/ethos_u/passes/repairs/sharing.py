"""Tensors that Vela would take for one and the same."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from armc.backends.ethos_u.passes.rewriter import NpuRewriter, repairs
from armc.tosa.convolution import CONVOLUTIONS, Convolution
from armc.tosa.ir import Value


@repairs("RESCALE")
def tell_biases_apart(g: NpuRewriter, value: Value) -> Value | None:
    """convolutions that differ only in their bias -> a spare channel with a scale of its own, then SLICE"""
    # Vela finds an encoded layer again by its weights and scales, and reuses it with the bias that it had.
    (total,) = value.inputs
    if total.op not in CONVOLUTIONS:
        return None
    _, weight, bias = total.inputs
    scales = (value.attrs[name].numpy().tobytes() for name in ("multiplier", "shift"))
    earlier = g.seen.setdefault(("layers", weight.shape, *scales), [])
    biases = [other_bias for other, other_bias in earlier if torch.equal(other, weight.data)]
    number = next((index for index, other in enumerate(biases) if torch.equal(other, bias.data.long())), len(biases))
    if number == len(biases):
        earlier.append((weight.data, bias.data.long()))
    if number == 0 or (found := Convolution.match(value)) is None:
        return None
    layer, x = found
    assert layer.factors is not None
    spare = len(layer.weight) // x.shape[3] if layer.depthwise else 1
    wider = replace(
        layer,
        weight=F.pad(layer.weight, (0, 0, 0, 0, 0, 0, 0, spare)),
        bias=F.pad(layer.bias, (0, spare)),
        factors=F.pad(layer.factors, (0, spare), value=number / 2**15),
    )
    return g.narrow(wider.build(g, g.pad(x, 3, 0, 1) if layer.depthwise else x), 3, 0, value.shape[3])


@repairs("TRANSPOSE")
def keep_reshaped_outputs(g: NpuRewriter, value: Value) -> Value | None:
    """TRANSPOSE of a RESHAPE that is an output, which Vela would move and lose -> that of a RESHAPE of its own"""
    (x,) = value.inputs
    return g.repeat(value, g.repeat(x, *x.inputs)) if x.op == "RESHAPE" and x in g.graph.outputs else None
