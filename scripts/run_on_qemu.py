"""Builds armc's C for a Cortex-M55 and runs it under QEMU, with armc's emulator behind a stand-in for the driver.

    python scripts/run_on_qemu.py net.c [--inputs DATA]

It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm. The tests use `Firmware` with the
host's own compiler.
"""

import argparse
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import armc
from armc.artifacts.c_text import identifier
from armc.artifacts.tensors import decode, encode, model_shape
from armc.backends.ethos_u import emulator
from armc.frontend.data import samples_from

STAND_IN = Path(__file__).resolve().with_name("firmware")
WARNINGS = ["-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wundef", "-pedantic", "-Werror"]
CORTEX_M55 = ["arm-none-eabi-gcc", "-std=c99", "-Os", "-mcpu=cortex-m55", "-mfloat-abi=hard"]
# The vector table is where the core looks for it. The rest is in the DDR, which has room for any model.
BARE_METAL = [
    STAND_IN / "startup.c",
    "--specs=rdimon.specs",
    "-Wl,--section-start=.vectors=0,-Ttext-segment=0x60000000",
]
QEMU = [
    "qemu-system-arm",
    "-M",
    "mps3-an547",
    "-display",
    "none",
    "-serial",
    "none",
    "-monitor",
    "none",
    "-semihosting",
]


def build_firmware(source, folder, compiler, caller_memory=False):
    """Gives the executable."""
    manifest, name = armc.load(source).manifest, identifier(source.stem)
    macro = name.upper()

    def each(role, specs):
        return " ".join(f"DO({name}_{role}{i}(), {macro}_{role.upper()}{i}_SIZE)" for i in range(len(specs)))

    definitions = {
        "MODEL(name)": f"{name}_##name",
        "MACRO(name)": f"{macro}_##name",
        "FOR_INPUTS(DO)": each("input", manifest.inputs),
        "FOR_OUTPUTS(DO)": each("output", manifest.outputs),
        f"{macro}_CLEAN_CACHE": "clean_cache",
        f"{macro}_INVALIDATE_CACHE": "invalidate_cache",
    }
    lines = [f'#include "{source.stem}.h"', *(f"#define {key} {value}" for key, value in definitions.items())]
    (folder / "model_under_test.h").write_text("\n".join(lines) + "\n")
    flags = [f'-D{macro}_CONFIG_HEADER="model_under_test.h"', *(f"-I{x}" for x in (folder, STAND_IN, source.parent))]
    if caller_memory:
        flags += ["-DCALLER_MEMORY", f"-D{macro}_CALLER_ARENA", f"-D{macro}_CALLER_FAST_SCRATCH"]
    sources = [source, STAND_IN / "driver.c", STAND_IN / "main.c"]
    subprocess.run([*compiler, *WARNINGS, *flags, *sources, "-o", folder / "firmware"], check=True)
    return folder / "firmware"


class Firmware:
    """A running executable, and the NPU and the memory behind its cache."""

    def __init__(self, command, manifest):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.manifest = manifest
        self.npu = emulator.run
        self.memory = {}  # by address, what was last cleaned
        self._serve()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self.process:
            self.process.communicate(b"q", timeout=60)
        assert error[0] or self.process.returncode == 0

    def self_test(self):
        return self._command(b"t")[0]

    def reset(self):
        self._command(b"r")

    def run(self, inputs, blocking=True):
        """One call, on the model's own tensors."""
        stored = map(encode, inputs, self.manifest.inputs, strict=True)
        result, outputs = self._command(b"".join([b"b" if blocking else b"a", *(x.tobytes() for x in stored)]))
        assert result == 0
        pairs = zip(outputs, self.manifest.outputs, strict=True)
        return [decode(np.frombuffer(data, spec.dtype), spec) for data, spec in pairs]

    def _command(self, data):
        self._reply(data)
        return self._serve()

    def _reply(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def _serve(self):
        """Until the firmware asks for its next command. Gives the last one's result and outputs."""
        result, outputs, regions, address = None, [], {}, None
        while header := self.process.stdout.read(5):
            tag, size = struct.unpack("<cI", header)
            data = self.process.stdout.read(size)
            match tag:
                case b"@":
                    address = data
                case b"C":
                    self.memory[address] = np.frombuffer(data, np.uint8).copy()
                case b"V":
                    self._reply(self.memory[address].tobytes())
                case b"W":
                    regions[0] = np.frombuffer(data, np.uint8)
                case b"1" | b"2":
                    regions[int(tag)] = self.memory[address]
                case b"N":
                    self.npu(data, regions)
                case b"O":
                    outputs.append(data)
                case b"R":
                    (result,) = struct.unpack("<i", data)
                case b"?":
                    return result, outputs
        raise RuntimeError(f"the firmware ended with status {self.process.wait()}")


def memory_used(source, folder):
    """The bytes of code, constants and RAM in the model's object file, without the self-test and its vectors."""

    def tool(*command):
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    tool(*CORTEX_M55, "-ffunction-sections", "-fdata-sections", f"-I{STAND_IN}", "-c", source.resolve(), "-o", "all.o")
    symbols = tool("arm-none-eabi-nm", "--extern-only", "--defined-only", "--format=just-symbols", "all.o").split()
    kept = [f"--undefined={symbol}" for symbol in symbols if not symbol.endswith("_self_test")]
    tool("arm-none-eabi-ld", "--relocatable", "--gc-sections", *kept, "all.o", "-o", "kept.o")
    rows = [line.split() for line in tool("arm-none-eabi-size", "-A", "kept.o").splitlines() if line.startswith(".")]
    sizes = {name: int(size) for name, size, _ in rows}
    kinds = (".text", ".rodata", (".data", ".bss"))
    return [sum(size for name, size in sizes.items() if name.startswith(kind)) for kind in kinds]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the .c, with the build's other files beside it")
    parser.add_argument("--inputs", help="samples to run too, and to compare with `armc run`")
    options = parser.parse_args()
    build = armc.load(options.source)
    manifest, passed = build.manifest, []
    with tempfile.TemporaryDirectory() as name:
        code, constants, ram = memory_used(options.source, Path(name))
        print(f"{code} bytes of code, {constants} of constants, {ram} of RAM")
        reported_ram = manifest.estimate.ram - (manifest.estimate.flash if manifest.pte_in_sram else 0)
        passed.append(code + constants <= manifest.estimate.flash and ram <= reported_ram)
        print(f"within the report's figures: {passed[-1]}")
        executable = build_firmware(options.source, Path(name), [*CORTEX_M55, *BARE_METAL])
        with Firmware([*QEMU, "-kernel", executable], manifest) as firmware:
            if build.read().vectors:
                passed.append(firmware.self_test() == 0)
                print(f"self-test passed: {passed[-1]}")
            if options.inputs:
                like = [(model_shape(spec), getattr(torch, spec.model_dtype)) for spec in manifest.inputs]
                samples = samples_from(options.inputs, like, [spec.name for spec in manifest.inputs])
                calls = [firmware.run([x.numpy() for x in each], index % 2 == 0) for index, each in enumerate(samples)]
                expected = armc.run(build, options.inputs).values()
                passed.append(all(map(np.array_equal, zip(*calls, strict=True), expected, strict=True)))
                print(f"{len(calls)} calls equal `armc run`: {passed[-1]}")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
