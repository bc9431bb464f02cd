import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import executorch
import numpy as np
import pytest
from builds import NHWC, compiled, convolution_build, image, manifest, spec, state
from graphs import convolution

from armc.artifacts.build import package
from armc.artifacts.header import c_header
from armc.artifacts.tensors import decode, encode, model_shape
from armc.errors import InputError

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


@pytest.mark.parametrize("io", ["native", "float"])
def test_a_stateful_model_runs_in_the_memory_that_the_header_asks_for(tmp_path, io):
    root = next((Path(path) for path in executorch.__path__ if (Path(path) / "lib/libexecutorch.so").exists()), None)
    if root is None:
        pytest.skip("this ExecuTorch wheel has no C++ runtime library")
    x, y, hidden = (spec(name, [1, 8, 8, 16], "int8", 1.0, 0, NHWC) for name in ("x", "y", "hidden"))
    tosa = convolution()
    npu = replace(compiled(tosa), inputs=compiled(tosa).inputs * 2, outputs=compiled(tosa).outputs * 2)
    build = package(manifest([x], [y], io, [state(hidden, [7] * 1024)]), tosa, npu)
    values = (np.arange(1024, dtype=np.float32) % 31 + 2).reshape(1, 16, 8, 8)
    vectors = [encode(values, build.manifest.inputs[0])], [encode(values + 7, build.manifest.outputs[0])]
    (tmp_path / "model.h").write_text(c_header(build, "model", vectors))
    includes = [
        f"-I{path}" for path in (".", root / "include", root / "include/executorch/runtime/core/portable_type/c10")
    ]
    kernels = ["-lexecutorch_kernels_optimized", "-lexecutorch_kernels_quantized"] if io == "float" else []
    libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib,--no-as-needed", "-lexecutorch", *kernels]
    source = Path(__file__).with_name("host_runner.cpp")
    command = ["c++", "-std=c++17", "-w", "-DC10_USING_CUSTOM_GENERATED_MACROS", *includes, source, *libraries]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], stdout=subprocess.PIPE, check=True).stdout == b"1 9\n0 11\n"
