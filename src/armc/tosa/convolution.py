"""A convolution and the RESCALE of its accumulator, as one thing to build, match and reshape."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from armc.tosa.builder import Builder, Padding, Pair, accumulator, factors_of, scalar
from armc.tosa.ir import Encoding, Value

CONVOLUTIONS = ("CONV2D", "DEPTHWISE_CONV2D")


def rows_of_kernel(value: Value) -> int:
    """Of a convolution, with its dilation, or of a pool."""
    if value.op not in CONVOLUTIONS:
        return value.attrs["kernel"][0]
    taps = value.inputs[1].shape[1 if value.op == "CONV2D" else 0]
    return (taps - 1) * value.attrs["dilation"][0] + 1


@dataclass(frozen=True)
class Convolution:
    weight: Tensor  # [output channels, height, width, input channels], with one input channel if depthwise
    bias: Tensor
    factors: Tensor | None  # per output channel, from the accumulator to `encoding`; None for floats
    encoding: Encoding
    stride: Pair = (1, 1)
    pad: Padding = (0, 0, 0, 0)  # a negative amount crops
    dilation: Pair = (1, 1)
    depthwise: bool = False
    rounds_twice: bool = False  # as TFLite's kernels do

    @staticmethod
    def exact(weight: Tensor, x: Value, encoding: Encoding, gain: float = 1.0, **geometry: object) -> Convolution:
        """`gain` times the convolution of `x` with whole-number weights."""
        channels = len(weight)
        if x.dtype.is_floating_point:
            parts = (weight * gain).to(x.dtype), torch.zeros(channels, dtype=x.dtype), None
        else:
            factors = torch.full([channels], x.encoding.step * gain / encoding.step, dtype=torch.float64)
            parts = weight.to(torch.int8), torch.zeros(channels, dtype=torch.int64), factors  # type: ignore[assignment]
        return Convolution(*parts, encoding, **geometry)  # type: ignore[arg-type]

    @staticmethod
    def match(rescale: Value) -> tuple[Convolution, Value] | None:
        """The convolution that ends in `rescale`, and its input."""
        if rescale.op != "RESCALE" or rescale.inputs[0].op not in CONVOLUTIONS:
            return None
        value = rescale.inputs[0]
        x, weight, bias = value.inputs
        depthwise, channels = value.op != "CONV2D", value.shape[3]
        filters = weight.data.flatten(2).permute(2, 0, 1)[..., None] if depthwise else weight.data
        parts = filters, bias.data.long().expand(channels), factors_of(rescale).expand(channels), rescale.encoding
        geometry = value.attrs["stride"], value.attrs["pad"], value.attrs["dilation"], depthwise
        return Convolution(*parts, *geometry, rescale.attrs.get("rounding_mode") == "DOUBLE_ROUND"), x

    @property
    def kernel(self) -> Pair:
        return self.weight.shape[1], self.weight.shape[2]

    @property
    def extent(self) -> Pair:
        (height, width), (dy, dx) = self.kernel, self.dilation
        return (height - 1) * dy + 1, (width - 1) * dx + 1

    @property
    def geometry(self) -> tuple[object, ...]:
        """All but the numbers."""
        return self.weight.shape, self.encoding.dtype, self.stride, self.pad, self.dilation, self.depthwise

    @property
    def is_pointwise(self) -> bool:
        return self.kernel == self.stride == (1, 1) and not any(self.pad)

    def channels(self, index: slice | Tensor) -> Convolution:
        """Only these output channels, in this order."""
        factors = None if self.factors is None else self.factors[index]
        return replace(self, weight=self.weight[index], bias=self.bias[index], factors=factors)

    def dense(self, inputs: int) -> Convolution:
        """A depthwise layer on so many channels as an ordinary one, with zeros between them."""
        diagonal = torch.eye(inputs, dtype=self.weight.dtype).repeat_interleave(len(self.weight) // inputs, 0)
        return replace(self, weight=self.weight * diagonal[:, None, None], depthwise=False)

    def build(self, g: Builder, x: Value) -> Value:
        # An axis with one tap has no dilation, and one with one output has no stride.
        dilation = tuple(d if k > 1 else 1 for d, k in zip(self.dilation, self.kernel, strict=True))
        x, pad, size = g.fit_windows(x, self.extent, self.stride, self.pad)
        stride = tuple(s if n > 1 else 1 for s, n in zip(self.stride, size, strict=True))
        depthwise = self.depthwise and x.shape[3] > 1
        weight = self.weight[..., 0].permute(1, 2, 0).unflatten(2, (x.shape[3], -1)) if depthwise else self.weight
        total = accumulator(x.dtype)
        value = g.emit(
            "DEPTHWISE_CONV2D" if depthwise else "CONV2D",
            [x, g.constant(weight), g.constant(self.bias.to(total))],
            (x.shape[0], *size, len(self.weight)),
            Encoding(total),
            input_zp=scalar(x.encoding.zero_point, x.dtype),
            weight_zp=scalar(0, weight.dtype),
            pad=pad,
            stride=stride,
            dilation=dilation,
            acc_type=torch.float32 if total.is_floating_point else total,
        )
        return value if self.factors is None else g.rescale(value, self.factors, self.encoding, self.rounds_twice)
