"""Small random TOSA graphs, written with Arm's serializer, with the answers of the reference model."""

import math
from typing import NamedTuple

import numpy as np
from tosa_tools import tosa_reference_model
from tosa_tools import tosa_serializer as ts

from .programs import SAMPLES, Case, noise, pick, random_weights, sizes

I8, I16, I32, I48, BOOL = map(np.dtype, (np.int8, np.int16, np.int32, np.int64, bool))
TYPES = {I8: ts.DType.INT8, I16: ts.DType.INT16, I32: ts.DType.INT32, I48: ts.DType.INT48, BOOL: ts.DType.BOOL}
PROPAGATE = ts.NanPropagationMode.PROPAGATE


class Tensor(NamedTuple):
    name: str
    shape: list
    dtype: np.dtype


class Graph:
    def __init__(self, rng, family):
        self.rng, self.u85 = rng, family == "u85"
        self.serializer = ts.TosaSerializer("", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
        self.samples, self.count = [], 0

    @property
    def block(self):
        return self.serializer.currRegion.currBasicBlock

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def tensor(self, shape, dtype):
        tensor = Tensor(self.name(), [int(n) for n in shape], dtype)
        self.block.addTensor(tensor.name, tensor.shape, TYPES[dtype])
        return tensor

    def parameter(self, shape, dtype):
        x = self.tensor(shape, dtype)
        self.block.addInput(x.name)
        return x

    def input(self, dtype, shape=None, low=None, high=None):
        x = self.parameter(shape or [1, *sizes(self.rng, 12, 12, 40)], dtype)
        self.samples.append(noise(self.rng, (SAMPLES, *x.shape), dtype, low, high))
        return x

    def constant(self, values, dtype):
        data = np.array(values, dtype, ndmin=1)
        tensor = Tensor(self.name(), list(data.shape), dtype)
        self.serializer.addConst(tensor.shape, TYPES[dtype], data, tensor.name)
        return tensor

    def dimensions(self, values):
        tensor = Tensor(self.name(), [len(values)], I48)
        self.serializer.addConst(tensor.shape, ts.DType.SHAPE, np.array(values, np.int64), tensor.name)
        return tensor

    def zero_point(self, dtype):
        return self.constant(self.rng.integers(-128, 128) if dtype == I8 else 0, dtype)

    def operator(self, name, inputs, outputs, *attributes):
        attribute = ts.TosaSerializerAttribute()
        attribute.setAttribute(getattr(ts.Op, name), *attributes)
        self.serializer.addOperator(
            getattr(ts.Op, name), [x.name for x in inputs], [y.name for y in outputs], attribute
        )

    def apply(self, name, inputs, *attributes, shape=None, dtype=None):
        y = self.tensor(inputs[0].shape if shape is None else shape, dtype or inputs[0].dtype)
        self.operator(name, inputs, [y], *attributes)
        return y

    def narrow(self):
        return pick(self.rng, I8, I16)

    def rescale(self, x, dtype, factor, per_channel=False):
        bits = 15 if x.dtype == I48 else 31
        mantissas, exponents = np.frexp(factor * self.rng.uniform(0.5, 1, x.shape[-1] if per_channel else 1))
        scale = self.constant(mantissas * 2**bits, I16 if x.dtype == I48 else I32), self.constant(bits - exponents, I8)
        double = x.dtype != I48 and self.rng.random() < 0.5
        rounding = ts.RoundingMode.DOUBLE_ROUND if double else ts.RoundingMode.SINGLE_ROUND
        inputs = [x, *scale, self.zero_point(x.dtype), self.zero_point(dtype)]
        return self.apply("RESCALE", inputs, x.dtype != I48, rounding, per_channel, False, False, dtype=dtype)

    def weighted(self, name, x, weights, shape, *attributes):
        """A convolution of any kind, and its RESCALE."""
        wide = I48 if x.dtype == I16 else I32
        bias = self.constant(noise(self.rng, shape[-1], I16), wide)
        inputs = [x, self.constant(weights, I8), bias, self.zero_point(x.dtype), self.constant(0, I8)]
        sums = self.apply(name, inputs, *attributes, False, TYPES[wide], shape=shape, dtype=wide)
        spread = math.sqrt(np.square(weights, dtype=float).sum() / shape[-1] + 1e4)
        return self.rescale(sums, x.dtype, 0.5 / spread, per_channel=True)


def window(g, kernel, dilation, largest_stride=3):
    """The sizes of input and output, the stride and the padding."""
    spans = (np.array(kernel) - 1) * dilation + 1
    stride, output = (np.array(sizes(g.rng, *[n] * len(kernel))) for n in (largest_stride, 6))
    padding = g.rng.integers(0, (spans[:, None] + 1) // 2, (len(kernel), 2)) * pick(g.rng, 0, 1, 1)
    size = (output - 1) * stride + spans - padding.sum(1)
    return size.tolist(), output.tolist(), stride.tolist(), padding.ravel().tolist()


def convolution(g, dtype=None):
    kernel, dilation = sizes(g.rng, *pick(g.rng, (1, 1), (3, 3), (10, 3), (3, 10))), sizes(g.rng, 2, 2)
    inputs, outputs = sizes(g.rng, pick(g.rng, 12, 140), pick(g.rng, 20, 140))
    size, output, stride, padding = window(g, kernel, dilation)
    x, weights = g.input(dtype or g.narrow(), [1, *size, inputs]), random_weights(g.rng, [outputs, *kernel, inputs])
    return g.weighted("CONV2D", x, weights, [1, *output, outputs], padding, stride, dilation)


def depthwise(g):
    kernel, dilation, (depth,) = sizes(g.rng, 10, 10), sizes(g.rng, 2, 2), sizes(g.rng, 80)
    size, output, stride, padding = window(g, kernel, dilation)
    x, weights = g.input(g.narrow(), [1, *size, depth]), random_weights(g.rng, [*kernel, depth])[..., None]
    return g.weighted("DEPTHWISE_CONV2D", x, weights, [1, *output, depth], padding, stride, dilation)


def convolution_3d(g):
    """The U85 carries its accumulators from one plane of the kernel to the next."""
    kernel, (inputs, outputs) = sizes(g.rng, 3, 3, 3), sizes(g.rng, 20, 20)
    size, output, stride, padding = window(g, kernel, [1, 1, 1], 2)
    x, weights = g.input(I8, [1, *size, inputs]), random_weights(g.rng, [outputs, *kernel, inputs])
    return g.weighted("CONV3D", x, weights, [1, *output, outputs], padding, stride, [1, 1, 1])


def transposed_convolution(g):
    x, (outputs,), kernel = g.input(I8, [1, *sizes(g.rng, 6, 6, 20)]), sizes(g.rng, 12), g.rng.integers(2, 6, 2)
    shape = [1, *((np.array(x.shape[1:3]) - 1) * 2 + kernel), outputs]
    return g.weighted(
        "TRANSPOSE_CONV2D", x, random_weights(g.rng, [outputs, *kernel, x.shape[3]]), shape, [0] * 4, [2, 2]
    )


def matmul(g):
    batch, rows, inner, columns = sizes(g.rng, 3, 12, 90, 30)
    dtype = g.narrow() if g.u85 else I8
    a, b = g.input(dtype, [batch, rows, inner]), g.input(dtype, [batch, inner, columns])
    inputs = [a, b, g.zero_point(dtype), g.zero_point(dtype)]
    sums = g.apply("MATMUL", inputs, shape=[batch, rows, columns], dtype=I32 if dtype == I8 else I48)
    return sums if dtype == I8 else g.rescale(sums, I16, 2**-18)


def pool(g, average):
    kernel, (depth,) = sizes(g.rng, *pick(g.rng, (3, 3), (8, 8), (12, 12) if g.u85 else (8, 8))), sizes(g.rng, 40)
    size, output, stride, padding = window(g, kernel, [1, 1])
    x, shape = g.input(g.narrow(), [1, *size, depth]), [1, *output, depth]
    if not average:
        return g.apply("MAX_POOL2D", [x], kernel, stride, padding, PROPAGATE, shape=shape)
    inputs = [x, g.zero_point(x.dtype), g.zero_point(x.dtype)]
    return g.apply("AVG_POOL2D", inputs, kernel, stride, padding, ts.DType.INT32, shape=shape)


def rescale(g):
    x, dtype = g.input(pick(g.rng, I8, I16, I32)), pick(g.rng, I8, I16, I32)
    bits = min(8 * dtype.itemsize, 24) - 8 * x.dtype.itemsize
    return g.rescale(x, dtype, 2.0**bits, per_channel=g.rng.random() < 0.3)


def operands(g, dtype, low=None, high=None):
    x = g.input(dtype, low=low, high=high)
    shape = [pick(g.rng, 1, n, n) for n in x.shape]
    other = g.input(dtype, shape, low, high)
    return pick(g.rng, [x, other], [other, x]), x.shape


def arithmetic(g):
    name = pick(g.rng, "ADD", "SUB", *(["MAXIMUM", "MINIMUM"] if g.u85 else []))
    inputs, shape = operands(g, I32, -(1 << 30) + 1, (1 << 30) - 1)
    return g.apply(name, inputs, *([PROPAGATE] if name.endswith("MUM") else []), shape=shape)


def multiply(g):
    dtype = pick(g.rng, I8, I16, I32)
    inputs, shape = operands(g, dtype, *((-(1 << 23), 1 << 23) if dtype == I32 else ()))
    shift = g.constant(g.rng.integers(17, 32) if dtype == I32 else 0, I8)
    return g.apply("MUL", [*inputs, shift], shape=shape, dtype=I32)


def unary(g):
    return g.apply(
        pick(g.rng, "CLZ", "ABS" if g.u85 else "CLZ"), [g.input(I32, low=-(1 << 31) + 1, high=1 << g.rng.integers(31))]
    )


def shift(g):
    """The U55 has no right shift that does not round."""
    x = g.input(pick(g.rng, I8, I16, I32) if g.u85 else I32)
    counts = g.input(x.dtype, x.shape, 0, 8 * x.dtype.itemsize - 1)
    name = pick(g.rng, "ARITHMETIC_RIGHT_SHIFT", "LOGICAL_LEFT_SHIFT", *(["LOGICAL_RIGHT_SHIFT"] if g.u85 else []))
    rounds = [not g.u85 or g.rng.random() < 0.5] if name == "ARITHMETIC_RIGHT_SHIFT" else []
    return g.apply(name, [x, counts], *rounds)


def bitwise(g):
    inputs, shape = operands(g, pick(g.rng, I8, I16, I32))
    y = g.apply(pick(g.rng, "BITWISE_AND", "BITWISE_OR", "BITWISE_XOR"), inputs, shape=shape)
    return g.apply("BITWISE_NOT", [y])


def divide(g):
    x = g.input(I32)
    return g.apply("INTDIV", [x, g.input(I32, x.shape, *pick(g.rng, (1, 1000), (-100000, -2)))])


def select(g):
    inputs, shape = operands(g, I32, -3, 3)
    condition = g.apply(pick(g.rng, "EQUAL", "GREATER", "GREATER_EQUAL"), inputs, shape=shape, dtype=BOOL)
    dtype = pick(g.rng, I8, I16, I32)
    return g.apply("SELECT", [condition, g.input(dtype, shape), g.input(dtype, shape)], dtype=dtype)


def table(g):
    x = g.input(g.narrow())
    if x.dtype == I8:
        return g.apply("TABLE", [x, g.constant(noise(g.rng, 256, I8), I8)])
    return g.apply("TABLE", [x, g.constant(noise(g.rng, 513, I16, -16000, 16000), I16)], dtype=I32)


def reduce(g):
    name, axis = pick(g.rng, "REDUCE_SUM", "REDUCE_MAX", "REDUCE_MIN"), pick(g.rng, 1, 2, 3)
    x = g.input(I32, low=-(1 << 24), high=1 << 24) if name == "REDUCE_SUM" else g.input(g.narrow())
    shape = [1 if number == axis else n for number, n in enumerate(x.shape)]
    return g.apply(name, [x], axis, *([] if name == "REDUCE_SUM" else [PROPAGATE]), shape=shape)


def argmax(g):
    x, axis = (g.input(g.narrow()), pick(g.rng, 1, 2, 3)) if g.u85 else (g.input(I8), 3)
    return g.apply("ARGMAX", [x], axis, PROPAGATE, shape=np.delete(x.shape, axis), dtype=I32)


def resize(g):
    x, mode = g.input(I8, [1, *g.rng.integers(2, 9, 2), *sizes(g.rng, 20)]), pick(g.rng, "NEAREST", "BILINEAR")
    numerators, denominators = np.array(sizes(g.rng, 12, 12)), np.array(sizes(g.rng, 5, 5))
    offsets = g.rng.integers(-numerators // 2, numerators // 2 + 1).clip(max=numerators - 1)
    last, borders = np.divmod((np.array(x.shape[1:3]) - 1) * numerators - offsets, denominators)
    scale = np.stack([numerators, denominators], 1).ravel()
    inputs = [x, *map(g.dimensions, (scale, offsets, -borders))]
    shape, dtype = [1, *(last + 1), x.shape[3]], I8 if mode == "NEAREST" else I32
    return g.apply("RESIZE", inputs, getattr(ts.ResizeMode, mode), shape=shape, dtype=dtype)


def transpose(g):
    """After a convolution, the U85 transposes as it stores."""
    x = convolution(g) if g.rng.random() < 0.5 else g.input(pick(g.rng, I8, I16, I32))
    order = [0, *(1 + g.rng.permutation(3)).tolist()]
    return g.apply("TRANSPOSE", [x], order, shape=[x.shape[axis] for axis in order])


def reverse(g):
    return g.apply("REVERSE", [g.input(g.narrow())], pick(g.rng, 1, 2, 3 if g.u85 else 1))


def cast(g):
    """The U55 cannot drop high bits."""
    types = [I8, I16, I32]
    types.remove(pick(g.rng, *types))
    source, target = types[:: pick(g.rng, 1, -1) if g.u85 else 1]
    return g.apply("CAST", [g.input(source)], dtype=target)


def gather(g):
    batch, rows, depth, count = sizes(g.rng, 3, 30, 20, 12)
    x = g.input(pick(g.rng, I8, I16, I32), [batch, rows, depth])
    return g.apply("GATHER", [x, g.input(I32, [batch, count], 0, rows - 1)], shape=[batch, count, depth])


def scatter(g):
    batch, count, spare, depth = sizes(g.rng, 3, 12, 12, 20)
    x = g.input(pick(g.rng, I8, I16, I32), [batch, count + spare, depth])
    indices = g.input(I32, [batch, count])
    g.samples[-1] = g.rng.random((SAMPLES, batch, count + spare)).argsort(-1)[..., :count].astype(I32)
    return g.apply("SCATTER", [x, indices, g.input(x.dtype, [batch, count, depth])])


def chain(g):
    """The U85 hands results from one elementwise operator to the next without storing them."""
    y = g.rescale(convolution(g, I8), I32, 100.5)
    for name in g.rng.choice(["ADD", "SUB", *(["MAXIMUM"] if g.u85 else [])], 3):
        other = g.input(I32, [pick(g.rng, 1, n, n) for n in y.shape], -9999, 9999)
        y = g.apply(name, [y, other], *([PROPAGATE] if name == "MAXIMUM" else []))
    return g.rescale(y, I8, 2**-7)


def subgraph(g, name, parameters, body):
    g.serializer.startRegion(name)
    g.serializer.currRegion.addBasicBlock(name)
    for y in body(*(g.parameter(x.shape, x.dtype) for x in parameters)):
        g.block.addOutput(y.name)


def condition(g):
    a = g.input(I32, low=-9999, high=9999)
    b, limit = g.input(I32, a.shape, -9999, 9999), g.input(I32, [1])
    positive = g.apply("GREATER", [limit, g.constant(0, I32)], dtype=BOOL)
    y = g.apply("COND_IF", [positive, a, b], "then", "else", shape=a.shape, dtype=I32)
    g.block.addOutput(y.name)
    subgraph(g, "then", [a, b], lambda *inputs: [g.apply("ADD", inputs)])
    subgraph(g, "else", [a, b], lambda *inputs: [g.apply("SUB", inputs)])


def loop(g):
    """Doubles a tensor as often as another input says."""
    state = g.input(I32, [1], 0, 6), g.input(I32, low=-9999, high=9999)
    left, y = (g.tensor(x.shape, x.dtype) for x in state)
    g.operator("WHILE_LOOP", state, [left, y], "test", "body")
    for output in (left, y):
        g.block.addOutput(output.name)
    subgraph(g, "test", state, lambda n, _: [g.apply("GREATER", [n, g.constant(0, I32)], dtype=BOOL)])
    subgraph(g, "body", state, lambda n, x: [g.apply("SUB", [n, g.constant(1, I32)]), g.apply("ADD", [x, x])])


BUILDERS = {
    "CONV2D": convolution,
    "DEPTHWISE_CONV2D": depthwise,
    "TRANSPOSE_CONV2D": transposed_convolution,
    "MATMUL": matmul,
    "AVG_POOL2D": lambda g: pool(g, average=True),
    "MAX_POOL2D": lambda g: pool(g, average=False),
    "RESCALE": rescale,
    "arithmetic": arithmetic,
    "MUL": multiply,
    "unary": unary,
    "shift": shift,
    "TABLE": table,
    "reduce": reduce,
    "ARGMAX": argmax,
    "TRANSPOSE": transpose,
    "REVERSE": reverse,
    "CAST": cast,
    "chain": chain,
}
U85_BUILDERS = BUILDERS | {
    "CONV3D": convolution_3d,
    "bitwise": bitwise,
    "INTDIV": divide,
    "SELECT": select,
    "RESIZE": resize,
    "GATHER": gather,
    "SCATTER": scatter,
    "COND_IF": condition,
    "WHILE_LOOP": loop,
}


def builders(family):
    return U85_BUILDERS if family == "u85" else BUILDERS


def serialized(build, family, rng):
    """A graph's bytes, and samples for it."""
    graph = Graph(rng, family)
    if output := build(graph):
        graph.block.addOutput(output.name)
    return bytes(graph.serializer.serialize()), graph.samples


def random_case(name, family, rng):
    return answered(*serialized(builders(family)[name], family, rng))


def answered(model, inputs):
    answers = []
    for sample in zip(*inputs, strict=True):
        outputs, status = tosa_reference_model.run(model, [np.ascontiguousarray(x) for x in sample])
        assert status.name == "TOSA_VALID", status
        answers.append(outputs)
    return Case(model, inputs, [np.stack(column) for column in zip(*answers, strict=True)])
