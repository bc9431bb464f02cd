import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node
from onnxruntime import quantization
from torch import nn

import armc
from armc.errors import InputError, UnsupportedError
from armc.frontend.models import load_model
from armc.graph.symbol import aten

from .agreement import agrees_in_float, noise, steps_from_runtime

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

IMAGE, SEQUENCE = (1, 4, 6, 7), (3, 2, 4)


def graph_of(nodes, inputs, outputs=("y",), constants=None, kind=TensorProto.FLOAT):
    given = [helper.make_tensor_value_info(name, kind, shape) for name, shape in inputs.items()]
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    return helper.make_graph(nodes, "net", given, [onnx.ValueInfoProto(name=name) for name in outputs], tensors)


def save(folder, nodes, shape=IMAGE, constants=None, opset=21, outputs=("y",), kind=TensorProto.FLOAT, **options):
    graph = graph_of(nodes, {"x": shape}, outputs, constants, kind)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), folder / "model.onnx", **options
    )
    return folder / "model.onnx"


def recurrent(gates, directions=1):
    return [noise(directions, gates * 5, 4), noise(directions, gates * 5, 5) / 2, noise(directions, gates * 10)]


# An operator, its opset, the shape of its first input, its other inputs and its attributes.
CASES = [
    ("Conv", 21, IMAGE, [noise(6, 2, 3, 2), noise(6)], {"group": 2, "strides": [2, 1], "auto_pad": "SAME_LOWER"}),
    ("Conv", 21, SEQUENCE, [noise(3, 2, 2)], {"pads": [4, 0], "dilations": [2]}),
    (
        "ConvTranspose",
        21,
        IMAGE,
        [noise(4, 2, 3, 3), noise(2)],
        {"strides": [2, 3], "pads": [1, 0, 0, 2], "output_padding": [1, 0]},
    ),
    ("ConvTranspose", 21, IMAGE, [noise(4, 2, 3, 3), noise(2)], {"strides": [2, 2], "output_padding": [1, 1]}),
    ("ConvTranspose", 21, IMAGE, [noise(4, 2, 3, 3)], {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ("MaxPool", 21, IMAGE, [], {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}),
    ("MaxPool", 21, IMAGE, [], {"kernel_shape": [3, 3], "pads": [2, 0, 0, 1]}),
    ("AveragePool", 21, IMAGE, [], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 0, 1]}),
    (
        "AveragePool",
        21,
        IMAGE,
        [],
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1, "count_include_pad": 1},
    ),
    ("Upsample", 9, IMAGE, [np.float32([1, 1, 2, 3])], {}),
    ("Resize", 10, IMAGE, [np.float32([1, 1, 2, 2])], {"mode": "linear"}),
    *(
        ("Resize", 19, IMAGE, operands, {"mode": mode, "coordinate_transformation_mode": coordinates})
        for operands in ([None, np.float32([1, 1, 2, 2])], [None, None, [1, 4, 4, 10]])
        for mode in ("nearest", "linear", "cubic")
        for coordinates in ("half_pixel", "align_corners", "asymmetric")
    ),
    ("Softmax", 11, IMAGE, [], {"axis": 2}),
    ("Softmax", 13, IMAGE, [], {"axis": 2}),
    ("Gemm", 21, (4, 3), [noise(4, 5), noise(3, 1)], {"transA": 1, "alpha": 0.5, "beta": 2.0}),
    ("Clip", 10, IMAGE, [], {"min": -0.5}),
    ("Clip", 21, IMAGE, [None, np.float32(0.5)], {}),
    ("Slice", 9, IMAGE, [], {"starts": [1], "ends": [-1], "axes": [2]}),
    ("Slice", 21, IMAGE, [[-2, 1], [-(2**63), 2**63 - 1], [3, 1], [-2, 2]], {}),
    ("Pad", 10, IMAGE, [], {"pads": [0, 1, 0, 2, 0, 0, 3, 0], "value": 1.5}),
    ("Pad", 21, IMAGE, [[1, 2, 0, 3], None, [1, -1]], {"mode": "reflect"}),
    ("Reshape", 21, IMAGE, [[0, 0, -1]], {}),
    ("Gather", 21, IMAGE, [[[-1, 0], [2, 2]]], {"axis": -1}),
    ("GatherND", 21, SEQUENCE, [[[1], [0], [-1]]], {"batch_dims": 1}),
    ("DepthToSpace", 21, (1, 8, 2, 3), [], {"blocksize": 2}),
    ("SpaceToDepth", 21, (1, 3, 4, 6), [], {"blocksize": 2}),
    ("ReduceL2", 13, IMAGE, [], {"axes": [1, -1], "keepdims": 0}),
    ("ReduceMean", 18, IMAGE, [], {}),
    ("ArgMax", 21, IMAGE, [], {"axis": 1, "select_last_index": 1}),
    ("LayerNormalization", 21, IMAGE, [noise(6, 7), noise(7)], {"axis": 2}),
    ("InstanceNormalization", 21, IMAGE, [noise(4), noise(4, seed=1)], {}),
    ("LSTM", 21, SEQUENCE, recurrent(4, 2), {"hidden_size": 5, "direction": "bidirectional"}),
    ("GRU", 21, SEQUENCE, recurrent(3), {"hidden_size": 5, "direction": "reverse"}),
    ("GRU", 21, SEQUENCE, [*recurrent(3), None, noise(1, 2, 5)], {"hidden_size": 5, "linear_before_reset": 1}),
    ("RNN", 21, SEQUENCE, recurrent(1), {"hidden_size": 5, "activations": ["Relu"]}),
]


@pytest.mark.parametrize(("name", "opset", "shape", "operands", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_an_operator_agrees_with_onnx_runtime(tmp_path, name, opset, shape, operands, attributes):
    names = ["" if value is None else f"c{at}" for at, value in enumerate(operands)]
    constants = {key: value for key, value in zip(names, operands, strict=True) if key}
    agrees_in_float(save(tmp_path, [node(name, ["x", *names], ["y"], **attributes)], shape, constants, opset))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv2d(4, 8, 3), nn.LSTM(8, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        a, b = nn.functional.silu(self.conv(x)).chunk(2, 1)
        tokens = self.lstm(torch.cat([b, a], 1).mean(3).transpose(1, 2))[0]
        return self.attention(tokens, tokens, tokens)[0].reshape(x.shape[0], -1)


def test_an_export_from_pytorch_with_external_data(tmp_path):
    torch.manual_seed(0)
    torch.onnx.export(Mixed().eval(), (torch.randn(IMAGE),), tmp_path / "model.onnx", external_data=True, verbose=False)
    agrees_in_float(tmp_path / "model.onnx")


def test_shape_arithmetic_and_a_branch_on_it_are_computed_away(tmp_path):
    then, otherwise = (graph_of([node(name, ["x"], [name])], {}, [name]) for name in ("Sin", "Cos"))
    nodes = [
        node("Shape", ["x"], ["batch"], end=1),
        node("Equal", ["batch", "one"], ["is_single"]),
        node("If", ["is_single"], ["chosen"], then_branch=then, else_branch=otherwise),
        node("Concat", ["batch", "rest"], ["shape"], axis=0),
        node("Reshape", ["chosen", "shape"], ["y"]),
    ]
    path = save(tmp_path, nodes, ("N", 2, 3), {"one": [1], "rest": [-1]})
    assert "fixed at [1, 2, 3]" in agrees_in_float(path).notes[0]
    graph = agrees_in_float(path, input_shapes=["5,2,3"]).program.graph
    assert {each.target for each in graph.nodes if each.op == "call_function"} == {
        aten.cos.default,
        aten.reshape.default,
    }


def test_a_branch_on_the_data_computes_both_sides(tmp_path):
    def branching(other):
        then, otherwise = (graph_of([node(name, ["x"], [name])], {}, [name]) for name in ("Sin", other))
        choice = node("If", ["is_positive"], ["y"], name="choice", then_branch=then, else_branch=otherwise)
        return save(tmp_path, [node("Greater", ["x", "zero"], ["is_positive"]), choice], (1,), {"zero": np.float32(0)})

    agrees_in_float(branching("Cos"))
    with pytest.raises(UnsupportedError, match="If in choice: it depends on an input"):
        load_model(str(branching("NonZero")))


def test_a_loop_is_unrolled(tmp_path):
    nodes = [node("Identity", ["go"], ["again"]), node("Add", ["total", "x"], ["next"]), node("Sin", ["next"], ["row"])]
    body = graph_of(nodes, {"step": (), "go": (), "total": (2,)}, ["again", "next", "row"])
    body.input[0].type.tensor_type.elem_type, body.input[1].type.tensor_type.elem_type = (
        TensorProto.INT64,
        TensorProto.BOOL,
    )
    loop = node("Loop", ["count", "", "x"], ["y", "rows"], body=body)
    agrees_in_float(save(tmp_path, [loop], (2,), {"count": 3}, outputs=("y", "rows")))


def test_float16_is_read_and_run_as_float32(tmp_path):
    constants = {"w": noise(7, 3).astype(np.float16)}
    path = save(tmp_path, [node("MatMul", ["x", "w"], ["y"])], IMAGE, constants, kind=TensorProto.FLOAT16)
    assert "float32" in agrees_in_float(path).notes[0]


def test_transposes_between_convolutions_cancel_and_the_ends_keep_their_layout(tmp_path):
    nodes = []
    for source, name in (("x", "a"), ("a", "b")):
        nodes += [
            node("Transpose", [source], [f"{name}1"], perm=[0, 3, 1, 2]),
            node("Conv", [f"{name}1", "w"], [f"{name}2"], pads=[1] * 4),
            node("Transpose", [f"{name}2"], [f"{name}3"], perm=[0, 2, 3, 1]),
            node("Mul", [f"{name}3", "gain"], [f"{name}4"]),
            node("Add", [f"{name}4", source], [f"{name}5"]),
            node("Relu", [f"{name}5"], [name]),
        ]
    path = save(tmp_path, nodes, (1, 6, 7, 4), {"w": noise(4, 4, 3, 3), "gain": noise(4)}, outputs=["b"])
    assert len(agrees_in_float(path).program.graph.find_nodes(op="call_function", target=aten.permute.default)) == 2
    manifest = armc.compile(path, target="tosa-fp").manifest
    assert [(x.name, x.shape) for x in (*manifest.inputs, *manifest.outputs)] == [
        ("x", [1, 6, 7, 4]),
        ("b", [1, 6, 7, 4]),
    ]


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter([{"x": noise(*IMAGE, seed=seed)} for seed in range(8)])

    def get_next(self):
        return next(self.left, None)


@pytest.mark.parametrize(("form", "activations"), [("QDQ", "QInt8"), ("QDQ", "QUInt8"), ("QOperator", "QUInt8")])
def test_a_file_from_onnx_runtimes_quantizer_keeps_its_integers(tmp_path, form, activations):
    nodes = [
        node("Conv", ["x", "w", "b"], ["conv"], pads=[1] * 4),
        node("Relu", ["conv"], ["relu"]),
        node("Add", ["relu", "x"], ["sum"]),
        node("MaxPool", ["sum"], ["pool"], kernel_shape=[2, 2]),
        node("Sigmoid", ["pool"], ["gate"]),
        node("Concat", ["pool", "gate"], ["both"], axis=1),
        node("GlobalAveragePool", ["both"], ["mean"]),
        node("Reshape", ["mean", "shape"], ["flat"]),
        node("Gemm", ["flat", "dense", "offset"], ["logits"], transB=1),
        node("Softmax", ["logits"], ["y"]),
    ]
    constants = {
        "w": noise(4, 4, 3, 3) / 6,
        "b": noise(4),
        "shape": [1, 8],
        "dense": noise(5, 8) / 3,
        "offset": noise(5),
    }
    path = save(tmp_path, nodes, IMAGE, constants)
    kinds = quantization.QuantFormat[form], quantization.QuantType[activations]
    quantization.quantize_static(
        path, path, Samples(), kinds[0], per_channel=True, reduce_range=True, activation_type=kinds[1]
    )
    build, steps = steps_from_runtime(path)
    assert steps <= 1 and not any("were rounded" in note for note in build.manifest.notes)


def test_integer_inputs_and_outputs_keep_their_scales(tmp_path):
    constants = {"in": np.float32(0.05), "out": np.float32(0.01), "zero": np.int8(3), "top": np.int8(60)}
    nodes = [
        node("DequantizeLinear", ["x", "in", "zero"], ["real"]),
        node("Tanh", ["real"], ["bent"]),
        node("QuantizeLinear", ["bent", "out", "zero"], ["stored"]),
        node("Clip", ["stored", "", "top"], ["y"]),
    ]
    build, steps = steps_from_runtime(save(tmp_path, nodes, IMAGE, constants, kind=TensorProto.INT8))
    ends = [(x.dtype, x.scale, x.zero_point) for x in (*build.manifest.inputs, *build.manifest.outputs)]
    assert steps == 0 and ends == [("int8", pytest.approx(0.05), 3), ("int8", pytest.approx(0.01), 3)]


def test_everything_that_cannot_be_read_is_refused_in_one_run(tmp_path):
    nodes = [
        node("RandomUniformLike", ["x"], ["noise"], name="dither"),
        node("Relu", ["noise"], ["a"]),
        node("Secret", ["a"], ["b"], domain="vendor"),
        node("NonZero", ["x"], ["c"], name="where"),
        node("Softmax", ["x"], ["d"], name="odd", temperature=2),
        node("Det", ["x"], ["unused"]),
    ]
    with pytest.raises(UnsupportedError, match="attribute temperature") as caught:
        load_model(str(save(tmp_path, nodes, outputs="bcd")))
    found = [(refusal.origin.operator, refusal.origin.module) for refusal in caught.value.refusals]
    assert found == [("RandomUniformLike", "dither"), ("vendor.Secret", "b"), ("NonZero", "where"), ("Softmax", "odd")]


@pytest.mark.parametrize("location", ["../weights", "ABSOLUTE", "link", "missing"])
def test_no_data_is_read_from_outside_the_folder(tmp_path, location):
    folder = tmp_path / "model"
    folder.mkdir()
    path = save(
        folder,
        [node("Add", ["x", "w"], ["y"])],
        (300,),
        {"w": noise(300)},
        save_as_external_data=True,
        location="weights",
    )
    agrees_in_float(path)
    outside = (folder / "weights").rename(tmp_path / "weights")
    (folder / "link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.replace("ABSOLUTE", str(outside))
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        load_model(str(path))


@pytest.mark.parametrize("content", [b"", b"\x08\x09\x3a\xff", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_damaged_file_is_bad_input(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match="not an ONNX model"):
        load_model(str(tmp_path / "model.onnx"))
