"""armc's .tflite against the one that Vela writes for the same graph, through LiteRT's own schema."""

import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from builds import image, manifest
from graphs import convolution
from small_models import Remembering, built

import armc
from armc.artifacts.build import package
from armc.artifacts.header import c_header
from armc.backends.ethos_u.targets import resolve_target
from armc.backends.ethos_u.vela import Vela
from armc.pipeline.runner import on_executor


def binding(data):
    """All that the runtime and its ethos-u kernel read."""
    model = schema.ModelT.InitFromPackedBuf(data)
    (graph,), (code,) = model.subgraphs, model.operatorCodes
    (operator,) = graph.operators
    (plan,) = (model.buffers[entry.buffer].data for entry in model.metadata if entry.name == b"OfflineMemoryAllocation")
    version, subgraphs, count, *offsets = np.frombuffer(plan, "<i4")

    def tensor(index):
        found = graph.tensors[index]
        contents = model.buffers[found.buffer].data
        contents = b"" if contents is None else bytes(contents)
        assert data.index(contents) % 16 == 0
        return list(found.shape), found.type, contents, offsets[index]

    places = (operator.inputs, operator.outputs, graph.inputs, graph.outputs)
    assert count == len(graph.tensors)
    header = model.version, version, subgraphs, code.builtinCode, code.deprecatedBuiltinCode, code.customCode
    return header, code.version, bytes(operator.customOptions), [list(map(tensor, indices)) for indices in places]


@pytest.mark.parametrize("name", ["ethos-u55", "ethos-u65"])
def test_it_is_bound_as_velas_own_and_that_runs_alone(tmp_path, name):
    target, tosa = resolve_target(name), convolution(layers=2)
    (tmp_path / "graph.tosa").write_bytes(tosa)
    options = {
        "accelerator-config": target.name,
        "config": "Arm/vela.ini",
        "system-config": target.system_config,
        "memory-mode": target.memory_mode,
        "output-format": "tflite",
        "output-dir": tmp_path,
    }
    command = [sys.executable, "-m", "ethosu.vela", "graph.tosa", *(f"--{key}={x}" for key, x in options.items())]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    with Vela(target, workers=1) as vela:
        compiled = vela.submit(tosa, {}).result()
    ours = package(manifest([image("x")], [image("y")]).completed(container="tflite"), tosa, compiled)
    assert binding(ours.artifact[".tflite"]) == binding((tmp_path / "graph_vela.tflite").read_bytes())

    x = np.random.default_rng(0).integers(-128, 128, (2, 1, 8, 8, 16), np.int8)
    (y,) = armc.run(tmp_path / "graph_vela.tflite", x).values()
    assert np.array_equal(y[1], on_executor(tosa)([x[1]])[0])


def test_litert_sees_the_models_names_scales_and_state():
    build = built(Remembering, "tflite")
    interpreter, known = Interpreter(model_content=build.artifact[".tflite"]), build.manifest
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    assert [x["name"] for x in inputs] == ["ignored", "x", "hidden", "previous"]
    assert [y["name"] for y in outputs] == ["output_0", "output_1", "hidden:next", "previous:next"]
    for found, spec in zip(
        [*inputs, *outputs], [*known.inputs, *known.state, *known.outputs, *known.state], strict=True
    ):
        assert (list(found["shape"]), found["dtype"]) == (spec.shape, np.dtype(spec.dtype))
        assert found["quantization"] == (np.float32(spec.scale or 1), spec.zero_point or 0)
    assert "net_state1_initial[8]" in c_header(build, "net")
