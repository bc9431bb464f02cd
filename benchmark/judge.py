"""Measure a compiler's artifacts without trusting its report.

Cycles and memory come from running Vela again on the .tosa files, whose command streams and
weights must then be found in the .pte. Answers come from executing those streams.
"""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np
from suite import load_arrays

from armc.artifacts.manifest import Manifest
from armc.artifacts.tensors import decode, encode
from armc.backends.ethos_u.targets import Target


class Fault(Exception):
    """The artifacts are not what they claim to be."""


def run_vela(model: bytes, target: Target, scheduler: dict, kind: str = "TOSA"):
    """With Vela's own configuration file, and the defaults of its command line."""
    from ethosu import regor

    cores = 2 if target.name == "ethos-u65-512" else 1
    system = (
        f"[architecture]\nmacs={target.macs // cores}\ncores={cores}\n"
        f"[vela]\nsystem_config_name={target.system_config}\nmemory_mode_name={target.memory_mode}\n"
        + (files("ethosu.config_files") / "Arm" / "vela.ini").read_text()
    )
    defaults = {
        "optimize": "Performance",
        "arena_size_limit": target.arena_cache_size or 1 << 32,
        "cpu_tensor_alignment": 16,
    }
    options = "[compiler]\noutput_format=Raw\ncop_format=COP1\n[scheduler]\n"
    options += "".join(f"{key}={value}\n" for key, value in (defaults | scheduler).items())
    return regor.compile(f"Ethos{target.family.upper()}", model, kind, system, options=options, verbose=False)


def sram_of(result, target: Target) -> int:
    return (result.scratch_fast if target.dedicated_sram else result.scratch).size


def cost(out: Path, target: Target) -> dict:
    """Partitions, CPU operators, estimated NPU cycles, the NPU's bytes of SRAM, and the file's bytes."""
    from executorch.runtime import Runtime, Verification

    manifest = json.loads((out / "model.json").read_text())
    pte = (out / "model.pte").read_bytes()
    Runtime.get().load_program(pte, verification=Verification.InternalConsistency)
    cycles = sram = 0
    for partition in manifest["partitions"]:
        result = run_vela((out / partition["tosa"]).read_bytes(), target, partition["vela"])
        weights = bytes(result.read_only.data) if result.read_only else b""
        if bytes(result.command_stream) not in pte or weights not in pte:
            raise Fault(f"the .pte does not hold what Vela makes of {partition['tosa']}")
        cycles += result.perf_report.totalCycles
        sram = max(sram, sram_of(result, target))
    counts = {"partitions": len(manifest["partitions"]), "cpu_ops": len(manifest["cpu_ops"])}
    counts["bound"] = sum(layer["bound"] for layer in manifest.get("layers", ()))
    return counts | {"cycles": cycles, "sram": sram + len(pte) * target.weights_in_sram, "flash": len(pte)}


def accuracy(source: Path, out: Path) -> dict:
    """The worst output's signal-to-noise ratio against float, in dB; top-1 for classifiers."""
    expected, actual = load_arrays(source / "float.npz"), load_arrays(out / "outputs.npz")
    if [a.shape for a in actual] != [e.shape for e in expected]:
        raise Fault("the outputs' shapes differ from the float model's")
    ratios = []
    for e, a in zip(expected, actual, strict=True):
        e, a = e.astype(np.float64), a.astype(np.float64)
        ratios.append(10 * np.log10((np.sum(e**2) + 1e-30) / (np.sum((e - a) ** 2) + 1e-30)))
    figures = {"sqnr": round(float(min(99.0, *ratios)), 1)}
    if (source / "labels.npy").exists():
        labels = np.load(source / "labels.npy")
        for key, (logits,) in (("top1", actual), ("float_top1", expected)):
            figures[key] = round(100 * float(np.mean(logits[:, 0].argmax(1) == labels)), 1)
    return figures


def check_bit_exact(source: Path, out: Path, run) -> None:
    """`run(inputs.npz, outputs.npz)` executes the command stream, which must give the reference model's answer."""
    from tosa_tools import tosa_reference_model as reference

    manifest = Manifest.model_validate_json((out / "model.json").read_text())
    if len(manifest.partitions) != 1 or manifest.cpu_ops or manifest.state:
        return
    stored = [encode(x[0], spec) for x, spec in zip(load_arrays(source / "eval.npz"), manifest.inputs, strict=True)]
    np.savez(out / "one.npz", *(decode(q, spec)[None] for q, spec in zip(stored, manifest.inputs, strict=True)))
    run(out / "one.npz", out / "one_out.npz")
    answers, status = reference.run((out / manifest.partitions[0].tosa).read_bytes(), stored)
    if status != reference.GraphStatus.TOSA_VALID:
        raise Fault(f"the reference model says {status.name}")
    for q, y, spec in zip(answers, load_arrays(out / "one_out.npz"), manifest.outputs, strict=True):
        if not np.array_equal(decode(q.reshape(spec.shape), spec), y[0]):
            raise Fault("the command stream differs from the TOSA reference model")
