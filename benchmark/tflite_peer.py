"""The second peer: a model's own int8 .tflite through Vela."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import judge
import numpy as np
from suite import load_arrays

from armc.backends.ethos_u.emulator import Emulator
from armc.backends.ethos_u.targets import Target

FEWEST_SAMPLES, MOST_CALIBRATED = 16, 64


def models_in(folder: Path) -> list[str]:
    names = sorted(file.name.removesuffix(".float.tflite") for file in folder.glob("*.float.tflite"))
    if not names:
        raise ValueError(f"{folder} holds no NAME.float.tflite")
    for name in names:
        for file in (f"{name}.int8.tflite", f"{name}.npz"):
            if not (folder / file).is_file():
                raise ValueError(f"{folder} has {name}.float.tflite but not {file}")
        shapes = [
            tuple(detail["shape"].tolist()) for detail in _open(folder / f"{name}.float.tflite").get_input_details()
        ]
        arrays = load_arrays(folder / f"{name}.npz")
        if [x.shape[1:] for x in arrays] != shapes or min(map(len, arrays)) < FEWEST_SAMPLES:
            raise ValueError(f"{name}.npz needs {FEWEST_SAMPLES} samples or more, of the shapes {shapes}")
    return names


def _open(path: Path):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    return interpreter


def prepare(models: Path, folder: Path) -> None:
    """Writes the files that `suite.prepare` does, for the model that `folder` is named after."""
    folder.mkdir(parents=True)
    shutil.copy(models / f"{folder.name}.float.tflite", folder / "model.tflite")
    shutil.copy(models / f"{folder.name}.int8.tflite", folder / "peer.tflite")
    arrays = load_arrays(models / f"{folder.name}.npz")
    calibrated = np.arange(0, len(arrays[0]), 2)[:MOST_CALIBRATED]
    evaluation = [np.delete(x, calibrated, 0) for x in arrays]
    np.savez(folder / "calib.npz", *(x[calibrated] for x in arrays))
    np.savez(folder / "eval.npz", *evaluation)
    interpreter, answers = _open(folder / "model.tflite"), []
    for sample in zip(*evaluation, strict=True):
        for detail, x in zip(interpreter.get_input_details(), sample, strict=True):
            interpreter.set_tensor(detail["index"], x.astype(detail["dtype"]))
        interpreter.invoke()
        answers.append([interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()])
    np.savez(folder / "float.npz", *map(np.stack, zip(*answers, strict=True)))


def _stored(x: np.ndarray, detail: dict) -> np.ndarray:
    (scale, zero_point), limits = detail["quantization"], np.iinfo(detail["dtype"])
    return np.clip(np.rint(x / (scale or 1)) + zero_point, limits.min, limits.max).astype(detail["dtype"])


def _real(q: np.ndarray, detail: dict) -> np.ndarray:
    scale, zero_point = detail["quantization"]
    return (q.view(detail["dtype"]).reshape(-1, *detail["shape"]).astype(np.float32) - zero_point) * (scale or 1)


def measure(source: Path, out: Path, target: Target) -> dict:
    model, costs = (source / "peer.tflite").read_bytes(), []
    for schedule in ("Size", "Performance"):
        result = judge.run_vela(model, target, {"optimize": schedule}, "TFLITE")
        stream, weights = bytes(result.command_stream), bytes(result.read_only.data)
        flash = len(stream) + len(weights)
        sram = judge.sram_of(result, target) + flash * target.weights_in_sram
        costs.append({"cycles": result.perf_report.totalCycles, "sram": sram, "flash": flash})
    program = SimpleNamespace(
        command_stream=stream,
        weights=weights,
        scratch=result.scratch.size,
        inputs=result.inputs,
        outputs=result.outputs,
    )
    interpreter = _open(source / "peer.tflite")
    inputs = list(map(_stored, load_arrays(source / "eval.npz"), interpreter.get_input_details(), strict=True))
    np.savez(out / "outputs.npz", *map(_real, Emulator(program)(inputs), interpreter.get_output_details(), strict=True))
    return {key: min(cost[key] for cost in costs) for key in costs[0]} | judge.accuracy(source, out)
