import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import executorch
import numpy as np
import pytest
import torch
from builds import NHWC, compiled, convolution_build, image, manifest, spec, state
from graphs import convolution

import armc
from armc.artifacts.build import package
from armc.artifacts.header import c_header
from armc.artifacts.tensors import decode, encode, model_shape
from armc.errors import InputError
from armc.pipeline.runner import Runner, on_executor

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C and C++ compiler")

AWKWARD_NAME = 'é "*/ ??/\n#error %s {x} \\'
HELPERS = """
#include <stdio.h>
#include "model.h"
#include "model.h"
int main(void) {
    static float values[MODEL_2_NET_INPUT0_COUNT];
    static model_2_net_input0_t stored[MODEL_2_NET_INPUT0_COUNT];
    const int shape[] = MODEL_2_NET_INPUT0_SHAPE;
    if ((uintptr_t)model_2_net_pte % 16 || shape[3] != 3 || !fread(values, sizeof values, 1, stdin)) return 1;
    model_2_net_input0_encode(values, stored);
    model_2_net_input0_decode(stored, values);
    fwrite(stored, sizeof stored, 1, stdout);
    fwrite(values, sizeof values, 1, stdout);
    fwrite(model_2_net_pte, MODEL_2_NET_PTE_SIZE, 1, stdout);
    fwrite(model_2_net_output0_test, MODEL_2_NET_OUTPUT0_SIZE, 1, stdout);
    fwrite(model_2_net_output1_test, MODEL_2_NET_OUTPUT1_SIZE, 1, stdout);
    fputs(MODEL_2_NET_INPUT0_NAME, stdout);
    return 0;
}
"""


@pytest.mark.parametrize("compiler", [["cc", "-std=c99"], ["c++", "-x", "c++", "-std=c++11"]], ids=["c", "c++"])
@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -14), ("int16", 0)])
def test_the_helpers_compute_the_manifests_formula(tmp_path, compiler, dtype, zero_point):
    scale = float(np.float32(0.0186))
    stored = spec(AWKWARD_NAME, [2, 4, 5, 3], dtype, scale, zero_point, NHWC)
    build = convolution_build()
    build.manifest.inputs = [stored]
    build.manifest.outputs = [spec("logits", [4], "float32"), spec("flag", [], "bool")]
    x = np.random.default_rng(0).normal(0, 1.5, model_shape(stored)).astype(np.float32)
    x.flat[:8] = [0.5 * scale, 1.5 * scale, 2.5 * scale, -0.5 * scale, 1e30, -1e30, np.inf, -np.inf]
    q, outputs = encode(x, stored), [np.array([1, 1e-20, -np.inf, 0.1], np.float32), np.array(True)]
    (tmp_path / "model.h").write_text(c_header(build, "2 Net*/", ([q], outputs)))
    (tmp_path / "main.c").write_text(HELPERS)
    strict = ["-Wall", "-Wextra", "-Wconversion", "-pedantic", "-Werror"]
    subprocess.run([*compiler, *strict, "main.c", "-lm"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "a.out"], input=x.tobytes(), capture_output=True, check=True).stdout
    assert printed == b"".join(
        [q.tobytes(), decode(q, stored).tobytes(), build.pte, *(y.tobytes() for y in outputs), AWKWARD_NAME.encode()]
    )


def test_plain_tosa_has_no_header():
    with pytest.raises(InputError, match="use an Ethos-U target"):
        c_header(package(manifest([image("x")], [image("y")]), b"graph", None), "model", None)


def run_on_the_runtime(folder, links_kernels, npu_calls):
    """Runs the folder's model.h twice. `npu_calls` has the inputs that each delegate call must get, and its outputs."""
    root = next((Path(path) for path in executorch.__path__ if (Path(path) / "lib/libexecutorch.so").exists()), None)
    if root is None:
        pytest.skip("this ExecuTorch wheel has no C++ runtime library")
    includes = [
        f"-I{path}" for path in (".", root / "include", root / "include/executorch/runtime/core/portable_type/c10")
    ]
    kernels = ["-lexecutorch_kernels_optimized", "-lexecutorch_kernels_quantized"] * links_kernels
    libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib,--no-as-needed", "-lexecutorch", *kernels]
    source = Path(__file__).with_name("host_runner.cpp")
    command = ["c++", "-std=c++17", "-w", "-DC10_USING_CUSTOM_GENERATED_MACROS", *includes, source, *libraries]
    subprocess.run(command, cwd=folder, check=True)
    tape = b"".join(
        bytes([is_output]) + tensor.tobytes()
        for call in npu_calls
        for is_output in (0, 1)
        for tensor in call[is_output]
    )
    return subprocess.run([folder / "a.out"], input=tape, stdout=subprocess.PIPE, check=True).stdout


@pytest.mark.parametrize("io", ["native", "float"])
def test_a_stateful_model_runs_in_the_memory_that_the_header_asks_for(tmp_path, io):
    x, y, hidden = (spec(name, [1, 8, 8, 16], "int8", 1.0, 0, NHWC) for name in ("x", "y", "hidden"))
    tosa = convolution()
    npu = replace(compiled(tosa), inputs=compiled(tosa).inputs * 2, outputs=compiled(tosa).outputs * 2)
    build = package(manifest([x], [y], io, [state(hidden, [7] * 1024)]), tosa, npu)
    values = (np.arange(1024, dtype=np.float32) % 31 + 2).reshape(1, 16, 8, 8)
    vectors = [encode(values, build.manifest.inputs[0])], [encode(values + 7, build.manifest.outputs[0])]
    (tmp_path / "model.h").write_text(c_header(build, "model", vectors))
    q = encode(values, x)
    calls = [([q, before], [q + before] * 2) for before in (np.full_like(q, 7), q + 7)]
    assert run_on_the_runtime(tmp_path, io == "float", calls) == b"1 9\n0 11\n"


class Ranking(torch.nn.Module):
    """Two partitions, and between them kernels with constants, state and a need for temporary memory."""

    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Conv2d(2, 2, 1), torch.nn.Linear(2, 2)
        self.register_buffer("seen", torch.ones(1, 2, 20, 20))
        self.table = torch.randn(70_000, 2)

    def forward(self, x):
        ranked = (self.first(x) + self.seen).flatten().topk(800)
        self.seen.copy_(ranked.values.view(x.shape))
        return self.last(torch.nn.functional.embedding(ranked.indices, self.table))


def test_a_model_with_cpu_operators_runs_in_that_memory_as_it_does_in_armc(tmp_path):
    torch.manual_seed(0)
    x, calls = torch.randn(1, 2, 20, 20), []
    options = {"target": "ethos-u55", "cpu_fallback": True, "header": tmp_path / "model.h", "test_vectors": True}
    build = armc.compile(Ranking(), x, calibration=x[None], min_sqnr=-10, **options)
    assert len(build.tosa) == 2 and "aten::embedding.out" in build.manifest.kernels

    def recorded(tosa):
        return lambda stored: calls.append((stored, on_executor(tosa)(stored))) or calls[-1][1]

    runner = Runner(build, recorded)
    first, second = (encode(runner(x.numpy())[0], build.manifest.outputs[0]) for _ in range(2))
    assert run_on_the_runtime(tmp_path, True, calls) == f"1 {first.flat[0]}\n0 {second.flat[0]}\n".encode()
