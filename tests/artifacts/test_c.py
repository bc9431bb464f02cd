"""The generated C, compiled for this computer, with the emulator as the NPU."""

import runpy
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small_models import Remembering, Residual, built, model_and_samples

import armc
from armc.artifacts.containers.c.packages import cmake_library

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C and C++ compiler")

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "run_on_qemu.py")))
C99, CPP = ["cc", "-std=c99", "-O2"], ["c++", "-x", "c++", "-std=c++11"]


def started(build, folder, compiler=C99, caller_memory=False):
    build.save(source := folder / "My net-2.c")
    return script.Firmware([script.build_firmware(source, folder, compiler, caller_memory)], build.manifest)


@pytest.mark.parametrize(
    ("kind", "target", "compiler", "caller_memory"),
    [
        (Residual, "ethos-u55", C99, False),
        (Remembering, "ethos-u55", CPP, True),
        (Remembering, "ethos-u65", C99, False),
        (Residual, "ethos-u65", C99, True),
    ],
)
def test_the_firmware_gives_what_armc_run_gives(tmp_path, kind, target, compiler, caller_memory):
    build, (_, stacks) = built(kind, "c", target), model_and_samples(kind)
    samples = list(zip(*(x.numpy() for x in stacks), strict=True))
    expected = armc.run(build, stacks).values()
    assert (build.manifest.estimate.fast_scratch > 0) == (target == "ethos-u65")
    with started(build, tmp_path, compiler, caller_memory) as firmware:
        for start_again in (lambda: 0, firmware.reset, firmware.self_test):
            assert not start_again()
            calls = [firmware.run(sample, blocking=index % 2 == 0) for index, sample in enumerate(samples)]
            assert all(map(np.array_equal, zip(*calls, strict=True), expected, strict=True))


def test_the_self_test_fails_on_a_dead_npu_and_on_wrong_weights(tmp_path):
    with started(built(Remembering, "c"), tmp_path) as firmware:
        working = firmware.npu
        assert firmware.self_test() == 0
        firmware.npu = lambda stream, regions: None
        assert firmware.self_test() != 0

        def one_wrong_bit(stream, regions):
            working(stream, regions)
            regions[1][built(Remembering, "c").read().programs[0].outputs[-1].address] ^= 1

        firmware.npu = one_wrong_bit
        assert firmware.self_test() != 0


def test_a_streamed_model_passes_its_self_test(tmp_path):
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(*(torch.nn.Conv1d(4, 4, 3) for _ in range(2))).eval(), torch.randn(16, 1, 4, 32)
    build = armc.compile(
        model, x[0], calibration=x, target="ethos-u55", stream=(2, 4), container="c", test_vectors=True
    )
    with started(build, tmp_path) as firmware:
        assert len(build.manifest.state) == 2 and firmware.self_test() == 0


def test_c_needs_only_the_scratch_and_the_state():
    manifest = built(Remembering, "c").manifest
    tensors = sum(np.prod(x.shape) * np.dtype(x.dtype).itemsize for x in [*manifest.state, manifest.inputs[0]])
    assert 0 <= manifest.estimate.ram - manifest.estimate.scratch - tensors <= 48  # a cache line and an alignment


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_two_models_link_into_one_program_as_cmake_libraries(tmp_path):
    for name, kind in (("first", Residual), ("second", Remembering)):
        built(kind, "c").save(source := tmp_path / "models" / f"{name}.c")
        for path, text in cmake_library(source).items():
            path.write_bytes(text)
    (tmp_path / "main.cpp").write_text(
        '#include "first.h"\n#include "second.h"\n'
        "int main() { return (void *)first_input0() == second_input1() || first_input0_quantize(1e9f) < 127; }"
    )
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.15)
        project(two C CXX)
        include(models/first.cmake)
        include(models/second.cmake)
        add_library(ethosu_core_driver {script.STAND_IN}/driver.c)
        target_include_directories(ethosu_core_driver PUBLIC {script.STAND_IN})
        add_executable(main main.cpp)
        target_link_libraries(main first second)
    """)
    for command in (["cmake", "."], ["cmake", "--build", "."], ["./main"]):
        subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)
