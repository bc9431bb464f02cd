"""A scale for each feature: Python, the kernels of --io float and the C helpers follow one formula."""

import shutil
import subprocess

import numpy as np
import pytest
from builds import NHWC, compiled, manifest, spec
from graphs import convolution

import armc
from armc.artifacts.build import package
from armc.artifacts.diff import compare
from armc.artifacts.header import c_header
from armc.artifacts.tensors import decode, encode, model_shape, through_port

# Pascals beside g: zero points far outside the type's range.
GAINS = np.geomspace(0.25, 3e-3, 16).reshape(16, 1, 1)
ZERO_POINTS = np.linspace(-405_301, 7, 16).round().reshape(16, 1, 1)
STORED = np.random.default_rng(0).integers(-128, 128, (1, 8, 8, 16), np.int8)

PROGRAM = """
#include <stdio.h>
#include "net.h"
int main(void) {
    static float values[NET_INPUT0_COUNT];
    static net_input0_t stored[NET_INPUT0_COUNT];
    if (!fread(values, sizeof values, 1, stdin)) return 1;
    net_input0_encode(values, stored);
    net_input0_decode(stored, values);
    fwrite(stored, sizeof stored, 1, stdout);
    fwrite(values, sizeof values, 1, stdout);
    return 0;
}
"""


def features(name, fraction=0.0):
    plain = spec(name, [1, 8, 8, 16], "int8", 1.0, 0, NHWC)
    return through_port(plain, GAINS, -(ZERO_POINTS + fraction) * GAINS)


def build(io="native", container="pte", fraction=0.0):
    described = manifest([features("x", fraction)], [features("y")], io).completed(container=container)
    return package(described, convolution(), compiled(convolution()))


def values(stored, spread=0.4):
    """Within `spread` steps of what STORED stands for."""
    noise = np.random.default_rng(1).uniform(-spread, spread, model_shape(stored))
    return (decode(STORED, stored) + noise * GAINS).astype(np.float32)


def test_the_manifest_is_format_2_and_its_formula_is_the_documented_one(tmp_path):
    build().save(tmp_path / "net.pte")
    loaded = armc.load(tmp_path / "net.pte").manifest
    (stored,) = loaded.inputs
    assert loaded.format == 2 and isinstance(stored.zero_point[0][0][0], int)
    x = values(stored, spread=300)
    expected = np.clip(np.rint(x / np.array(stored.scale)) + stored.zero_point, -128, 127).transpose(NHWC)
    assert np.array_equal(encode(x, stored), expected)
    assert np.array_equal(encode(values(stored), stored), STORED)


def test_a_port_with_one_gain_keeps_format_1():
    stored = through_port(spec("x", [1, 4], "int8", 0.5, 3), np.full(4, 2.0), np.full(4, 5.0))
    assert (stored.scale, stored.zero_point, stored.per_feature) == (1.0, -2, False)


def test_the_kernels_of_io_float_agree():
    x = values(features("x"), spread=0.3)[None]
    native, in_float = (armc.run(build(io), x)["y"] for io in ("native", "float"))
    assert np.array_equal(encode(in_float[0], features("y")), encode(native[0], features("y")))
    assert np.allclose(in_float, native, rtol=2e-7, atol=1e-7)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("fraction", [0.0, 0.325])
def test_the_c_helpers_agree(tmp_path, fraction):
    built = build(fraction=fraction)
    (stored,) = built.manifest.inputs
    (tmp_path / "net.h").write_text(c_header(built, "net"))
    (tmp_path / "main.c").write_text(PROGRAM)
    strict = ["-std=c99", "-Wall", "-Wextra", "-Wconversion", "-Wdouble-promotion", "-pedantic", "-Werror"]
    subprocess.run(["cc", *strict, "main.c", "-lm"], cwd=tmp_path, check=True)
    x = values(stored, spread=300)
    printed = subprocess.run([tmp_path / "a.out"], input=x.tobytes(), capture_output=True, check=True).stdout
    assert printed == encode(x, stored).tobytes() + decode(encode(x, stored), stored).tobytes()


def test_a_tflite_cannot_hold_them():
    with pytest.raises(armc.InputError, match="a scale for each feature"):
        build(container="tflite")


def test_diff_knows_that_firmware_for_one_scale_would_break(tmp_path):
    plain = [spec(name, [1, 8, 8, 16], "int8", 1.0, 0, NHWC) for name in "xy"]
    package(manifest(plain[:1], plain[1:]), convolution(), compiled(convolution())).save(tmp_path / "before.pte")
    build().save(tmp_path / "after.pte")
    comparison = compare(tmp_path / "before.pte", tmp_path / "after.pte")
    assert comparison.regressions == ["input 0", "output 0"]
    assert "0.003 to 0.25" in [change.after for change in comparison.changes]
