"""Small random .tflite models, with the answers of LiteRT's reference kernels."""

import math
from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from .programs import SAMPLES, Case, noise, pick, random_weights, sizes

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID


def answered(model, rng):
    """The case of a model on full-range noise."""
    runner = Interpreter(model_content=model, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    runner.allocate_tensors()
    inputs = [noise(rng, (SAMPLES, *x["shape"]), x["dtype"]) for x in runner.get_input_details()]
    answers = []
    for sample in zip(*inputs, strict=True):
        for details, x in zip(runner.get_input_details(), sample, strict=True):
            runner.set_tensor(details["index"], x)
        runner.invoke()
        answers.append([runner.get_tensor(y["index"]) for y in runner.get_output_details()])
    return Case(model, inputs, [np.stack(column) for column in zip(*answers, strict=True)])


class Tensor(NamedTuple):
    index: int
    shape: list
    scale: float
    zero_point: int


class Model:
    def __init__(self, rng, dtype):
        self.rng, self.dtype = rng, np.dtype(dtype)
        self.graph = schema.SubGraphT(tensors=[], inputs=[], operators=[])
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])
        self.wide = self.dtype == np.int16

    def tensor(self, shape, dtype, scale=None, zero_point=0, axis=0, data=None):
        index, kind = len(self.graph.tensors), getattr(schema.TensorType, np.dtype(dtype).name.upper())
        tensor = schema.TensorT(shape=list(shape), type=kind, name=f"t{index}")
        if scale is not None:
            scales = np.atleast_1d(scale).astype(np.float32)
            points = [zero_point] * len(scales)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=points, quantizedDimension=axis
            )
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(tensor)
        return Tensor(index, list(shape), scale, zero_point)

    def constant(self, values, dtype=np.int32, **quantization):
        data = np.asarray(values, dtype)
        return self.tensor(data.shape, dtype, data=data, **quantization)

    def activation(self, shape, scale=None, zero_point=None, data=None):
        if scale is None:
            scale = self.rng.uniform(2, 12) / 2 ** (8 * self.dtype.itemsize - 1)
        if zero_point is None:
            zero_point = 0 if self.wide else int(np.iinfo(self.dtype).min + self.rng.integers(64, 192))
        return self.tensor(shape, self.dtype, scale, zero_point, data=data)

    def input(self, shape=None, **quantization):
        x = self.activation(shape or [1, *sizes(self.rng, 20, 20, 40)], **quantization)
        self.graph.inputs.append(x.index)
        return x

    def like(self, x, shape=None):
        return self.activation(x.shape if shape is None else shape, x.scale, x.zero_point)

    def apply(self, name, inputs, output, options=None):
        code = getattr(schema.BuiltinOperator, name)
        operator = schema.OperatorT(len(self.model.operatorCodes), [x.index for x in inputs], [output.index])
        self.model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code))
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
            operator.builtinOptions = options
        self.graph.operators.append(operator)
        return output

    def serialize(self, output):
        self.graph.outputs = [output.index]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def layer(self, x, weight_shape, axis, output_shape):
        """Weights, a bias, and an output whose scale leaves most values unclipped."""
        rng, weights, channels = self.rng, random_weights(self.rng, weight_shape), weight_shape[axis]
        spread = x.scale * 0.01 * math.sqrt(np.square(weights, dtype=float).sum() / channels + 1)
        if self.dtype == np.uint8:
            scales = np.float32(0.01)
            stored = self.constant(weights.view(np.uint8) ^ 128, np.uint8, scale=scales, zero_point=125)
        else:
            scales = rng.uniform(0.005, 0.015, channels if len(weight_shape) > 2 else 1).astype(np.float32)
            stored = self.constant(weights, np.int8, scale=scales, axis=axis)
        biases = noise(rng, channels, np.int16) // (1 if self.wide else 16)
        bias = self.constant(biases, np.int64 if self.wide else np.int32, scale=scales * np.float32(x.scale))
        return stored, bias, self.activation(output_shape, spread * rng.uniform(1, 3))

    def fused(self):
        return pick(self.rng, *[schema.ActivationFunctionType.NONE] * 3, schema.ActivationFunctionType.RELU)


def window(m, x, largest, dilation=(1, 1), stride=None):
    """A kernel, a stride, a padding, and the output's height and width."""
    kernel = sizes(m.rng, largest, largest)
    stride = stride or sizes(m.rng, 3, 3)
    spans = (np.array(kernel) - 1) * dilation + 1
    padding = pick(m.rng, SAME, VALID) if (spans <= x.shape[1:3]).all() else SAME
    output = -(-(np.array(x.shape[1:3]) - (spans - 1 if padding == VALID else 0)) // stride)
    return kernel, stride, padding, output.tolist()


def convolution(m, x=None, stride=None):
    x = x or m.input([1, *sizes(m.rng, 14, 14, pick(m.rng, 8, 40, 200))])
    dilation, (outputs,) = sizes(m.rng, 2, 2), sizes(m.rng, pick(m.rng, 20, 150))
    kernel, stride, padding, size = window(m, x, pick(m.rng, 1, 3, 3, 11 if x.shape[3] < 40 else 4), dilation, stride)
    weights, bias, y = m.layer(x, [outputs, *kernel, x.shape[3]], 0, [1, *size, outputs])
    options = schema.Conv2DOptionsT(padding, *stride[::-1], m.fused(), *dilation[::-1])
    return m.apply("CONV_2D", [x, weights, bias], y, options)


def depthwise(m, x=None, stride=None):
    x = x or m.input([1, *sizes(m.rng, 16, 16, 150)])
    dilation = sizes(m.rng, 2, 2)
    kernel, stride, padding, size = window(m, x, pick(m.rng, 3, 11), dilation, stride)
    weights, bias, y = m.layer(x, [1, *kernel, x.shape[3]], 3, [1, *size, x.shape[3]])
    options = schema.DepthwiseConv2DOptionsT(padding, *stride[::-1], 1, m.fused(), *dilation[::-1])
    return m.apply("DEPTHWISE_CONV_2D", [x, weights, bias], y, options)


def fully_connected(m):
    rows, inputs, outputs = sizes(m.rng, 6, 500, 300)
    x = m.input([rows, inputs])
    weights, bias, y = m.layer(x, [outputs, inputs], 0, [rows, outputs])
    return m.apply("FULLY_CONNECTED", [x, weights, bias], y, schema.FullyConnectedOptionsT(m.fused()))


def transposed_convolution(m):
    x, (outputs,), stride = m.input([1, *sizes(m.rng, 8, 8, 24)]), sizes(m.rng, 24), pick(m.rng, 1, 2, 2)
    kernel, padding = [n + 1 for n in sizes(m.rng, 4, 4)], pick(m.rng, SAME, VALID)
    size = [n * stride + (k - stride if padding == VALID else 0) for n, k in zip(x.shape[1:3], kernel, strict=True)]
    weights, bias, y = m.layer(x, [outputs, *kernel, x.shape[3]], 0, [1, *size, outputs])
    options = schema.TransposeConvOptionsT(padding, stride, stride)
    return m.apply("TRANSPOSE_CONV", [m.constant(y.shape), weights, x, bias], y, options)


def pool(m, name, x=None):
    x = x or m.input()
    kernel, stride, padding, size = window(m, x, pick(m.rng, 3, 8, 12 if name == "MAX_POOL_2D" else 8))
    options = schema.Pool2DOptionsT(padding, *stride[::-1], *kernel[::-1], m.fused())
    return m.apply(name, [x], m.like(x, [1, *size, x.shape[3]]), options)


def arithmetic(m, name, options, x=None):
    """The second operand is whole, broadcast or a constant scalar, on either side."""
    x = x or m.input()
    if m.rng.random() < 0.25:
        other = m.activation([1, 1, 1, 1], data=noise(m.rng, 1, m.dtype))
    else:
        other = m.input([pick(m.rng, 1, n, n) for n in x.shape], scale=pick(m.rng, None, None, x.scale))
    steps = 2 ** (8 * m.dtype.itemsize - 1)
    scale = x.scale + other.scale if name in ("ADD", "SUB") else x.scale * other.scale * steps
    return m.apply(
        name, pick(m.rng, [x, other], [other, x]), m.activation(x.shape, scale * m.rng.uniform(0.5, 2)), options
    )


def extremum(m):
    x = m.input()
    other = m.input([pick(m.rng, 1, n) for n in x.shape], scale=x.scale, zero_point=x.zero_point)
    return m.apply(pick(m.rng, "MINIMUM", "MAXIMUM"), [x, other], m.like(x))


def unary(m, name, options=None):
    x = m.input()
    return m.apply(name, [x], m.activation(x.shape), options)


def bounded(m, name, options=None):
    """The operators whose output has a fixed scale."""
    x = m.input(scale=pick(m.rng, None, None, 1 / 2048, 1 / 4096) if m.wide else None)
    lowest = int(np.iinfo(m.dtype).min)
    scale, zero_point = (1 / 32768, 0) if m.wide else (1 / 128, lowest + 128) if name == "TANH" else (1 / 256, lowest)
    return m.apply(name, [x], m.activation(x.shape, scale, zero_point), options)


def mean(m):
    x = m.input()
    y = m.activation([1, 1, 1, x.shape[3]], x.scale * m.rng.uniform(0.2, 1))
    return m.apply("MEAN", [x, m.constant([1, 2])], y, schema.ReducerOptionsT(keepDims=True))


def nearest_resize(m):
    x, factor = m.input([1, *sizes(m.rng, 8, 8, 20)]), pick(m.rng, 2, 4)
    size = [n * factor for n in x.shape[1:3]]
    options = schema.ResizeNearestNeighborOptionsT(halfPixelCenters=pick(m.rng, False, True))
    return m.apply("RESIZE_NEAREST_NEIGHBOR", [x, m.constant(size)], m.like(x, [1, *size, x.shape[3]]), options)


def transpose(m):
    x, order = m.input(), [0, *(1 + m.rng.permutation(3)).tolist()]
    return m.apply("TRANSPOSE", [x, m.constant(order)], m.like(x, [x.shape[axis] for axis in order]))


def pad(m):
    x, amounts = m.input(), m.rng.integers(0, 4, (4, 2)) * [[0], [1], [1], [1]]
    return m.apply("PAD", [x, m.constant(amounts)], m.like(x, (x.shape + amounts.sum(1)).tolist()))


def argmax(m):
    x = m.input()
    options = schema.ArgMaxOptionsT(schema.TensorType.INT32)
    return m.apply("ARG_MAX", [x, m.constant(3)], m.tensor(x.shape[:3], np.int32), options)


def network(m):
    """Tall and thin, so that Vela cascades it through rolling buffers."""
    x = convolution(m, m.input([1, 48, 10, 3]), [1, 1])
    x = arithmetic(m, "ADD", schema.AddOptionsT(potScaleInt16=False), depthwise(m, x, [1, 1]))
    return convolution(m, pool(m, "MAX_POOL_2D", x))


BUILDERS = {
    "CONV_2D": convolution,
    "DEPTHWISE_CONV_2D": depthwise,
    "FULLY_CONNECTED": fully_connected,
    "TRANSPOSE_CONV": transposed_convolution,
    "AVERAGE_POOL_2D": lambda m: pool(m, "AVERAGE_POOL_2D"),
    "MAX_POOL_2D": lambda m: pool(m, "MAX_POOL_2D"),
    "ADD": lambda m: arithmetic(m, "ADD", schema.AddOptionsT(m.fused(), potScaleInt16=False)),
    "SUB": lambda m: arithmetic(m, "SUB", schema.SubOptionsT(m.fused(), potScaleInt16=False)),
    "MUL": lambda m: arithmetic(m, "MUL", schema.MulOptionsT(m.fused())),
    "SQUARED_DIFFERENCE": lambda m: arithmetic(m, "SQUARED_DIFFERENCE", None),
    "MINIMUM_MAXIMUM": extremum,
    "ABS": lambda m: unary(m, "ABS"),
    "QUANTIZE": lambda m: unary(m, "QUANTIZE"),
    "LEAKY_RELU": lambda m: unary(m, "LEAKY_RELU", schema.LeakyReluOptionsT(m.rng.uniform(0.01, 0.9))),
    "LOGISTIC": lambda m: bounded(m, "LOGISTIC"),
    "TANH": lambda m: bounded(m, "TANH"),
    "SOFTMAX": lambda m: bounded(m, "SOFTMAX", schema.SoftmaxOptionsT(1.0)),
    "MEAN": mean,
    "RESIZE_NEAREST_NEIGHBOR": nearest_resize,
    "TRANSPOSE": transpose,
    "PAD": pad,
    "ARG_MAX": argmax,
    "network": network,
}

# LiteRT lacks these, except for the transpose, which Vela gets wrong on the U55: it clips bytes as if they were int8.
_ABSENT = {"SQUARED_DIFFERENCE int16", "SQUARED_DIFFERENCE uint8", "ABS uint8", "ARG_MAX int16", "TRANSPOSE uint8"}
KINDS = [(name, dtype) for name in BUILDERS for dtype in ("int8", "int16", "uint8") if f"{name} {dtype}" not in _ABSENT]


def tolerance(name, dtype):
    """LiteRT rounds a dense layer once, and works these multipliers out in doubles where Vela uses floats."""
    inexact = {"int16": ("MUL", "LEAKY_RELU"), "uint8": ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "network")}
    return 1 if name in ("FULLY_CONNECTED", *inexact.get(dtype, ())) else 0


def random_case(name, dtype, rng):
    model = Model(rng, dtype)
    return answered(model.serialize(BUILDERS[name](model)), rng)
