"""Small hand-built TOSA graphs, so that these tests do not depend on the compiler."""

import numpy as np
from tosa_tools import tosa_serializer as ts


def serializer():
    return ts.TosaSerializer("", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)


def operator(graph, op, inputs, output, *fields):
    attribute = ts.TosaSerializerAttribute()
    attribute.setAttribute(op, *fields)
    graph.addOperator(op, inputs, [output], attribute)


def constant(graph, name, values, dtype):
    graph.addConst(list(values.shape), dtype, values, name)
    return name


def convolution(size=8, channels=16, layers=1, unused_input=False):
    """x -> (3x3 CONV2D, RESCALE) * layers -> y, all [1, size, size, channels] int8."""
    graph, shape = serializer(), [1, size, size, channels]
    block = graph.currRegion.currBasicBlock
    for name in ["unused", "x"] if unused_input else ["x"]:
        block.addTensor(name, shape, ts.DType.INT8)
        block.addInput(name)
    weights = np.random.default_rng(0).integers(-127, 128, (channels, 3, 3, channels), dtype=np.int8)
    constant(graph, "weights", weights, ts.DType.INT8)
    constant(graph, "bias", np.zeros(channels, np.int32), ts.DType.INT32)
    constant(graph, "zero8", np.zeros(1, np.int8), ts.DType.INT8)
    constant(graph, "zero32", np.zeros(1, np.int32), ts.DType.INT32)
    constant(graph, "multiplier", np.array([1 << 30], np.int32), ts.DType.INT32)
    constant(graph, "shift", np.array([40], np.int8), ts.DType.INT8)
    value = "x"
    for layer in range(layers):
        total, result = f"sum{layer}", "y" if layer == layers - 1 else f"layer{layer}"
        block.addTensor(total, shape, ts.DType.INT32)
        block.addTensor(result, shape, ts.DType.INT8)
        operands = [value, "weights", "bias", "zero8", "zero8"]
        operator(graph, ts.Op.CONV2D, operands, total, [1] * 4, [1, 1], [1, 1], False, ts.DType.INT32)
        operands = [total, "multiplier", "shift", "zero32", "zero8"]
        operator(graph, ts.Op.RESCALE, operands, result, True, ts.RoundingMode.SINGLE_ROUND, False, False, False)
        value = result
    block.addOutput("y")
    return bytes(graph.serialize())


def absolute(shape, dtype=ts.DType.INT32):
    graph = serializer()
    block = graph.currRegion.currBasicBlock
    for name in "xy":
        block.addTensor(name, shape, dtype)
    block.addInput("x")
    operator(graph, ts.Op.ABS, ["x"], "y")
    block.addOutput("y")
    return bytes(graph.serialize())
