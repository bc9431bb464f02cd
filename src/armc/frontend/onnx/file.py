"""Loads an ONNX file whole, in the one form that both armc and ONNX Runtime are given."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import torch
from onnx import TensorProto, external_data_helper, helper, numpy_helper
from torch import Tensor

from armc.errors import InputError
from armc.frontend.files import blame_input, check_model_size, check_node_count
from armc.frontend.foreign.recording import Runtime

_OLDEST_OPSET = 7  # that ONNX Runtime runs, and the first in which operators broadcast as in NumPy
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def opset_of(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=1)


def load(path: Path, notes: list[str]) -> onnx.ModelProto:
    """With its external data, without functions of its own, and in float32."""
    with blame_input(f"Cannot read {path}", "It is damaged, or not an ONNX model."):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("it has no outputs")
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        check_node_count(sum(len(graph.node) for graph in _graphs(model.graph)))
        _load_external_data(model, path)
        if opset_of(model) < _OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
        if _to_float32(model):
            notes.append("The model was converted to float32.")
    return model


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _graphs(inner)


def _tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    for graph in _graphs(model.graph):
        yield from graph.initializer
        sparse = list(graph.sparse_initializer)
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            yield from [attribute.t, *attribute.tensors]
            sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
        yield from (part for each in sparse for part in (each.values, each.indices))


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    """The onnx package refuses a location that leaves the folder, or is a link."""
    size = path.stat().st_size
    for tensor in filter(external_data_helper.uses_external_data, _tensors(model)):
        location = external_data_helper.ExternalDataInfo(tensor).location
        try:
            external_data_helper.load_external_data_for_tensor(tensor, str(path.absolute().parent))
        except (onnx.checker.ValidationError, OSError, ValueError) as error:
            raise InputError(
                f"{path} keeps weights in the external file {location[:200]!r}, which is missing, too short, a link, "
                "or outside the model's folder. Copy the whole file into that folder."
            ) from error
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]
        size += len(tensor.raw_data)
        check_model_size(path, size)


def _to_float32(model: onnx.ModelProto) -> bool:
    """Whether it had other floats. Otherwise the runtime's answers would hold the rounding of float16."""
    found = False
    for tensor in (tensor for tensor in _tensors(model) if tensor.data_type in _OTHER_FLOATS):
        with np.errstate(over="ignore"):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
        found = True
    for graph in _graphs(model.graph):
        del graph.value_info[:]
        for kind in (value.type.tensor_type for value in (*graph.input, *graph.output)):
            if kind.elem_type in _OTHER_FLOATS:
                kind.elem_type = TensorProto.FLOAT
                found = True
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _OTHER_FLOATS:
                attribute.i = TensorProto.FLOAT
    return found


def runtime(model: onnx.ModelProto, path: Path, inner: Sequence[str]) -> Runtime:
    """It can also give the `inner` tensors. It gets bytes and no path, so it opens no file."""
    outputs = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner if name not in outputs)
    dtypes = {x.name: helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in model.graph.input}
    options = onnxruntime.SessionOptions()
    # Fused kernels round in other places than the file says.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    problem, remedy = f"ONNX Runtime cannot run {path}", "Check --input-shape and the data, or export the model again."
    with blame_input(problem, remedy):
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(inputs: Mapping[str, Tensor], wanted: Sequence[str]) -> list[Tensor]:
        arrays = {name: np.array(x.numpy(), dtypes[name]) for name, x in inputs.items()}
        with blame_input(problem, remedy):
            return list(map(torch.from_numpy, session.run(list(wanted), arrays)))

    return run
