import sys

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema

import armc
from armc.errors import InputError, UnsupportedError
from armc.frontend.models import load_model

from .agreement import agrees_in_float, noise, steps_from_runtime
from .tflite_files import Graph

SAME, VALID, RELU, RELU6, TANH = 0, 1, 1, 3, 4
IMAGE = (1, 6, 7, 4)
STRIDED = {"strideH": 2, "strideW": 2}
POOL = {"options": "Pool2D", "filterHeight": 3, "filterWidth": 2, **STRIDED}
X = object()  # the input, among an operator's operands

FLOAT_CASES = [
    ("CONV_2D", [X, noise(5, 3, 2, 4), noise(5)], {"options": "Conv2D", **STRIDED, "fusedActivationFunction": RELU6}),
    (
        "CONV_2D",
        [X, noise(6, 2, 2, 2), noise(6)],
        {"options": "Conv2D", "strideH": 1, "strideW": 1, "dilationHFactor": 3},
    ),
    (
        "DEPTHWISE_CONV_2D",
        [X, noise(1, 3, 3, 8), noise(8)],
        {"options": "DepthwiseConv2D", **STRIDED, "padding": VALID},
    ),
    ("TRANSPOSE_CONV", [[1, 12, 14, 3], noise(3, 3, 4, 4), X, noise(3)], {"options": "TransposeConv", **STRIDED}),
    ("TRANSPOSE_CONV", [[1, 12, 14, 3], noise(3, 1, 1, 4), X, noise(3)], {"options": "TransposeConv", **STRIDED}),
    (
        "TRANSPOSE_CONV",
        [[1, 14, 15, 3], noise(3, 3, 3, 4), X],
        {"options": "TransposeConv", **STRIDED, "padding": VALID},
    ),
    ("MAX_POOL_2D", [X], POOL),
    ("MAX_POOL_2D", [X], POOL | {"strideH": 1, "strideW": 1}),
    ("AVERAGE_POOL_2D", [X], POOL),
    *(
        (f"RESIZE_{name}", [X, size], {"options": table, **mode})
        for name, table in (("BILINEAR", "ResizeBilinear"), ("NEAREST_NEIGHBOR", "ResizeNearestNeighbor"))
        for size in ([12, 14], [4, 10])
        for mode in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    ),
    ("FULLY_CONNECTED", [X, noise(3, 28), noise(3)], {"options": "FullyConnected", "fusedActivationFunction": RELU}),
    ("FULLY_CONNECTED", [X, noise(3, 4)], {"options": "FullyConnected", "keepNumDims": True}),
    ("BATCH_MATMUL", [X, X], {"options": "BatchMatMul", "adjX": True}),
    ("SOFTMAX", [X], {"options": "Softmax", "beta": 2.0}),
    ("PRELU", [X, noise(1, 1, 4) * 3], {}),
    ("SQUARED_DIFFERENCE", [X, noise(4)], {}),
    ("L2_NORMALIZATION", [X], {"options": "L2Norm"}),
    ("MEAN", [X, [1, -2]], {"options": "Reducer"}),
    ("CUMSUM", [X, 2], {"options": "Cumsum", "exclusive": True, "reverse": True}),
    ("MIRROR_PAD", [X, [[0, 0], [2, 1], [0, 3], [0, 0]]], {"options": "MirrorPad", "mode": 0}),
    ("MIRROR_PAD", [X, [[0, 0], [2, 1], [0, 3], [0, 0]]], {"options": "MirrorPad", "mode": 1}),
    ("PADV2", [X, [[0, 0], [2, 1], [0, 3], [1, 0]], noise(1)], {}),
    (
        "STRIDED_SLICE",
        [X, [0, -2, 1], [1, 0, 9], [1, -2, 3]],
        {"options": "StridedSlice", "shrinkAxisMask": 1, "endMask": 2},
    ),
    (
        "STRIDED_SLICE",
        [X, [0, 1, 0], [0, 3, 0], [1, 1, 1]],
        {"options": "StridedSlice", "ellipsisMask": 1, "newAxisMask": 4},
    ),
    ("SLICE", [X, [0, 1, 2, 0], [1, -1, 3, 2]], {}),
    ("GATHER", [X, [[2, 0], [1, 1]]], {"options": "Gather", "axis": 2}),
    ("GATHER_ND", [X, [[0, 3], [0, 1]]], {}),
    ("DEPTH_TO_SPACE", [X], {"options": "DepthToSpace", "blockSize": 2}),
    ("SPACE_TO_BATCH_ND", [X, [2, 3], [[0, 0], [1, 1]]], {}),
    ("DYNAMIC_UPDATE_SLICE", [X, noise(1, 2, 3, 4), [0, 5, 1, 0]], {}),
]


@pytest.mark.parametrize(("name", "operands", "options"), FLOAT_CASES, ids=[case[0] for case in FLOAT_CASES])
def test_a_float_operator_agrees_with_litert(tmp_path, name, operands, options):
    g = Graph()
    x = g.input(IMAGE)
    agrees_in_float(
        g.save(tmp_path, g.apply(name, [x if each is X else g.constant(each) for each in operands], **options))
    )


def test_a_convolution_that_is_dilated_through_the_batch(tmp_path):
    g = Graph()
    block = g.constant([2, 3])
    x = g.apply("SPACE_TO_BATCH_ND", [g.input(IMAGE), block, g.constant([[2, 2], [3, 5]])])
    operands = [x, g.constant(noise(2, 3, 3, 4)), g.constant(noise(2))]
    y = g.apply("CONV_2D", operands, options="Conv2D", padding=VALID, strideH=1, strideW=1)
    agrees_in_float(g.save(tmp_path, g.apply("BATCH_TO_SPACE_ND", [y, block, g.constant([[0, 0], [0, 2]])])))


def test_a_loop_with_a_constant_count_is_unrolled(tmp_path):
    g = Graph()
    test, body = Graph(g), Graph(g)
    count, _ = test.input((), "int32"), test.input((1, 4))
    test.graph.outputs = [test.apply("LESS", [count, test.constant(3)], [test.tensor((), "bool")])]
    count, x = body.input((), "int32"), body.input((1, 4))
    following = body.apply("ADD", [count, body.constant(1)], [body.tensor((), "int32")], "Add")
    body.graph.outputs = [following, body.apply("SIN", [x], [body.tensor((1, 4))])]
    ends = [g.tensor((), "int32"), g.tensor((1, 4))]
    g.apply("WHILE", [g.constant(0), g.input((1, 4))], ends, "While", condSubgraphIndex=1, bodySubgraphIndex=2)
    model = agrees_in_float(g.save(tmp_path, ends[1]))
    torch.testing.assert_close(model.program.reference(model.example)[0], model.example[0].sin().sin().sin())


def integers(*shape, bound=127, dtype=np.int8):
    return np.random.default_rng(shape).integers(-bound, bound + 1, shape).astype(dtype)


def integer_conv(g, x, scale, channels, output):
    steps = np.linspace(0.002, 0.004, 8, dtype=np.float32)
    weight = g.constant(integers(8, 3, 3, channels), scale=steps)
    bias = g.constant(integers(8, bound=3000, dtype=np.int32), scale=steps * np.float32(scale))
    return g.apply("CONV_2D", [x, weight, bias], [output], "Conv2D", strideH=1, strideW=1, fusedActivationFunction=RELU)


def test_convolutions_give_the_integers_of_litert_on_the_npu(tmp_path):
    g = Graph()
    x = g.input((1, 16, 16, 3), "uint8", 0.01, 100, name="serving_default_image:0")
    x = g.apply("QUANTIZE", [x], [g.tensor((), "int8", 0.01, -28)])
    x = integer_conv(g, x, 0.01, 3, g.tensor((), "int8", 0.011, -128))
    path = g.save(tmp_path, integer_conv(g, x, 0.011, 8, g.tensor((), "int8", 0.021, -128, name="scores")))
    build, steps = steps_from_runtime(path, target="ethos-u55")
    assert steps == 0
    ends = [(x.name, x.shape, x.permutation, x.zero_point) for x in (*build.manifest.inputs, *build.manifest.outputs)]
    assert ends == [
        ("serving_default_image:0", [1, 16, 16, 3], [0, 1, 2, 3], -28),
        ("scores", [1, 16, 16, 8], [0, 1, 2, 3], -128),
    ]
    image = load_model(str(path)).image
    assert (255 / 255 - image.mean[0]) / image.std[0] == pytest.approx((255 - 100) * 0.01)


@pytest.mark.parametrize(("classes", "scale"), [(4, 0.02), (32, 0.3), (33, 0.3), (1000, 0.6), (300, 0.02)])
def test_an_integer_softmax_needs_no_data(tmp_path, classes, scale):
    g = Graph()
    x, y = g.input((8, classes), "int8", scale, 11), g.tensor((), "int8", 1 / 256, -128)
    assert steps_from_runtime(g.save(tmp_path, g.apply("SOFTMAX", [x], [y], "Softmax", beta=1.0)))[1] <= 1


@pytest.mark.parametrize(
    ("name", "constants", "scale", "options"),
    [
        ("AVERAGE_POOL_2D", [], 0.05, POOL),
        ("MAX_POOL_2D", [], 0.05, POOL | {"strideH": 1, "strideW": 1}),
        ("MEAN", [([1, 2], {})], 0.02, {"options": "Reducer"}),
        ("PRELU", [(integers(1, 1, 4), {"scale": 0.005})], 0.04, {}),
        ("PRELU", [(integers(1, 1, 4), {"scale": 0.03})], 0.1, {}),
        ("SQUARED_DIFFERENCE", [(integers(4), {"scale": 0.02})], 0.3, {}),
        ("SUB", [(integers(4), {"scale": 0.02, "zero_point": 9})], 0.07, {"options": "Sub"}),
        ("HARD_SWISH", [], 0.05, {}),
        ("RESIZE_BILINEAR", [([12, 14], {})], 0.05, {"options": "ResizeBilinear", "halfPixelCenters": True}),
        ("RESIZE_BILINEAR", [([12, 14], {})], 0.05, {"options": "ResizeBilinear", "alignCorners": True}),
    ],
)
def test_an_integer_operator_needs_no_data(tmp_path, name, constants, scale, options):
    g = Graph()
    operands = [g.input(IMAGE, "int8", 0.05, -7), *(g.constant(value, **fields) for value, fields in constants)]
    y = g.apply(name, operands, [g.tensor((), "int8", scale, -7)], **options)
    assert steps_from_runtime(g.save(tmp_path, y))[1] <= 2


def test_16_bit_activations_keep_their_scales(tmp_path):
    g = Graph()
    weight, bias = g.constant(integers(8, 3, 3, 4), scale=0.004), integers(8, bound=10**6, dtype=np.int64)
    operands = [g.input(IMAGE, "int16", 2**-14), weight, g.constant(bias, scale=0.004 * 2**-14)]
    x = g.apply("CONV_2D", operands, [g.tensor((), "int16", 2**-12)], "Conv2D", **STRIDED)
    assert steps_from_runtime(g.save(tmp_path, x))[1] <= 1
    y = g.apply("SOFTMAX", [x], [g.tensor((), "int16", 2**-15)], "Softmax", beta=1.0)
    assert steps_from_runtime(g.save(tmp_path, y))[1] <= 64  # both sides interpolate in tables


def test_weights_with_a_zero_point_are_rounded_with_a_note(tmp_path):
    g = Graph()
    weight = g.constant(integers(8, 3, 3, 4).view(np.uint8), scale=0.004, zero_point=110)
    bias = g.constant(integers(8, dtype=np.int32), scale=0.004 * 0.01)
    operands = [g.input(IMAGE, "uint8", 0.01, 128), weight, bias]
    y = g.apply("CONV_2D", operands, [g.tensor((), "uint8", 0.03, 120)], "Conv2D", **STRIDED)
    build, steps = steps_from_runtime(g.save(tmp_path, y))
    assert steps <= 1 and any("were rounded" in note for note in build.manifest.notes)


def test_weights_of_4_bits_are_unpacked(tmp_path):
    g = Graph()
    weight = g.constant(integers(8, 8), scale=0.05)
    g.graph.tensors[weight].type, g.graph.tensors[weight].shape = schema.TensorType.INT4, [8, 16]
    operands = [g.input((1, 16), "int8", 0.01), weight]
    y = g.apply("FULLY_CONNECTED", operands, [g.tensor((), "int8", 0.02)], "FullyConnected")
    assert steps_from_runtime(g.save(tmp_path, y))[1] <= 1


def test_weights_alone_in_integers_make_a_float_model(tmp_path):
    g = Graph()
    operands = [g.input((1, 32)), g.constant(integers(8, 32), scale=0.01)]
    assert (
        agrees_in_float(g.save(tmp_path, g.apply("FULLY_CONNECTED", operands, options="FullyConnected"))).program.given
        is None
    )


def lstm_file(folder, is_quantized):
    g = Graph()

    def tensor(maker, shape, dtype, scale, **fields):
        return maker(shape, dtype, scale, **fields) if is_quantized else maker(shape, **fields)

    def constant(array, scale):
        return g.constant(array, scale=scale) if is_quantized else g.constant((array * scale).astype(np.float32))

    weights = [constant(np.roll(integers(6, size), gate), 2**-7) for size in (5, 6) for gate in range(4)]
    biases = [constant(np.roll(integers(6, bound=4000, dtype=np.int32), gate), 2**-13) for gate in range(4)]
    state = [tensor(g.tensor, (1, 6), *kind, isVariable=True) for kind in (("int8", 2**-7), ("int16", 2**-12))]
    operands = [tensor(g.input, (1, 2, 5), "int8", 2**-6), *weights, -1, -1, -1, *biases, -1, -1, *state, *[-1] * 4]
    inner = [tensor(g.tensor, (0,), "int8", 2**-7) for _ in range(5)]
    y, options = tensor(g.tensor, (1, 2, 6), "int8", 2**-7), {"fusedActivationFunction": TANH, "cellClip": 1.5}
    g.apply("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, [y], "UnidirectionalSequenceLSTM", inner, **options)
    return g.save(folder, y)


def test_an_lstm_keeps_its_state(tmp_path):
    assert len(agrees_in_float(lstm_file(tmp_path, is_quantized=False)).program.state) == 2
    assert steps_from_runtime(lstm_file(tmp_path, is_quantized=True))[1] <= 2


def test_a_variable_becomes_state_with_its_first_value(tmp_path):
    def handle(graph):
        return graph.apply("VAR_HANDLE", [], [graph.tensor((), "resource")], "VarHandle", sharedName="total")

    g = Graph()
    setup = Graph(g)
    setup.apply("ASSIGN_VARIABLE", [handle(setup), setup.constant(np.float32([[1, 2]]))], [])
    g.apply("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    total = handle(g)
    added = g.apply("ADD", [g.apply("READ_VARIABLE", [total], [g.tensor((1, 2))]), g.input((1, 2))], options="Add")
    g.apply("ASSIGN_VARIABLE", [total, added], [])
    build = armc.compile(g.save(tmp_path, g.apply("NEG", [g.apply("READ_VARIABLE", [total])])), target="tosa-fp")
    (answers,) = armc.run(build, np.ones((2, 1, 2), np.float32)).values()
    assert [state.name for state in build.manifest.state] == ["total"]
    assert answers.tolist() == [[[-2, -3]], [[-3, -4]]]


def test_open_sizes_are_fixed_or_asked_for(tmp_path):
    g = Graph()
    path = g.save(tmp_path, g.apply("TANH", [g.input((1, 1, 3), shapeSignature=[-1, -1, 3])]))
    assert agrees_in_float(path, input_shapes=["2,5,3"]).example[0].shape == (2, 5, 3)
    with pytest.raises(InputError, match=r"\[\?, \?, 3\].*--input-shape"):
        load_model(str(path))
    with pytest.raises(InputError, match="does not allow"):
        load_model(str(path), input_shapes=["2,5,4"])


def test_every_unknown_operator_is_refused_in_one_run(tmp_path):
    g = Graph()
    x = g.apply("TFLite_Detection_PostProcess", [g.input(IMAGE)], [g.tensor(name="boxes")])
    y = g.apply("UNIQUE", [g.apply("TANH", [x])], [g.tensor(name="classes;fused")])
    with pytest.raises(UnsupportedError) as caught:
        load_model(str(g.save(tmp_path, y)))
    found = [(refusal.origin.operator, refusal.origin.module) for refusal in caught.value.refusals]
    assert found == [("TFLite_Detection_PostProcess", "boxes"), ("UNIQUE", "classes")]


def test_a_kernel_that_computes_something_else_is_found(tmp_path):
    g = Graph()  # RESHAPE copies the integers, whatever the scales say
    y = g.apply("RESHAPE", [g.input((4, 8), "int8", 0.1), g.constant([32])], [g.tensor((), "int8", 0.3, name="flat")])
    with pytest.raises(UnsupportedError, match=r"RESHAPE in flat.*disagree"):
        load_model(str(g.save(tmp_path, y)))


def test_a_file_from_vela_is_named_as_such(tmp_path):
    g = Graph()
    with pytest.raises(InputError, match="already compiled by Vela"):
        load_model(str(g.save(tmp_path, g.apply("ethos-u", [g.input(IMAGE)]))))


@pytest.mark.parametrize("kept", [0, 6, 40, 300])
def test_a_damaged_file_is_bad_input(tmp_path, kept):
    path = lstm_file(tmp_path, is_quantized=False)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="damaged"):
        load_model(str(path))


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    path = lstm_file(tmp_path, is_quantized=False)
    for name in [name for name in sys.modules if name.startswith("armc.frontend.tflite")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(InputError, match="pip install ai-edge-litert"):
        load_model(str(path))
