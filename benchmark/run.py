"""Measures armc beside ExecuTorch's Arm backend or beside TFLite with Vela, and prints a Markdown table.

python benchmark/run.py                                every model, on the Ethos-U55 and U85
python benchmark/run.py vww tcn --target ethos-u65 --memory-mode Dedicated_Sram_384KB
python benchmark/run.py mobilenet_v2 --images DIR      with top-1 accuracy
python benchmark/run.py --tflite DIR                   your own models, beside their int8 .tflite
python benchmark/run.py ds_cnn -- --optimize speed     what follows -- goes to `armc compile`
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import judge
import suite
import tflite_peer
from models import MODELS
from table import markdown

from armc.backends.ethos_u.targets import Target, resolve_target
from armc.errors import InputError

ARMC = (sys.executable, "-c", "from armc.cli import main; main()")


def call(*command) -> None:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        raise judge.Fault(f"exit {done.returncode}: {done.stderr.strip()[-200:]}")


def timed(out: Path, *command) -> dict:
    """From starting the process, imports included, until the .pte is written."""
    start = time.time()
    call(*command)
    return {"seconds": round((out / "model.pte").stat().st_mtime - start, 1)}


def measure_peer(source: Path, out: Path, target: Target) -> dict:
    script = Path(__file__).with_name("peer.py")
    seconds = timed(out, sys.executable, script, source, out, target.name, target.system_config, target.memory_mode)
    figures = seconds | judge.cost(out, target)
    alone = (out / "model.pte").rename(out / "alone.pte")  # its model.json is no manifest of armc's
    try:
        call(*ARMC, "run", alone, "--inputs", source / "eval.npz", "-o", out / "outputs.npz")
    except judge.Fault as error:  # the answers of its quantized graph are still there
        figures["not_executed"] = " ".join(str(error).split())
    return figures | judge.accuracy(source, out)


def measure_armc(source: Path, out: Path, target: Target, *flags: str) -> dict:
    def run(inputs: Path, outputs: Path) -> None:
        call(*ARMC, "run", out / "model.pte", "--inputs", inputs, "-o", outputs)

    files = next(source.glob("model.*")), "--calib", source / "calib.npz", "-o", out / "model.pte"
    system = "--target", target.name, "--system-config", target.system_config, "--memory-mode", target.memory_mode
    seconds = timed(out, *ARMC, "compile", *files, *system, *flags)
    judge.check_bit_exact(source, out, run)
    run(source / "eval.npz", out / "outputs.npz")
    return seconds | judge.cost(out, target) | judge.accuracy(source, out)


def silence() -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def isolated(measure, source: Path, *arguments) -> dict:
    """Vela and the reference model print, and can kill their process."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as out, ProcessPoolExecutor(1, context, silence) as pool:
        try:
            return pool.submit(measure, source, Path(out), *arguments).result()
        except Exception as error:
            return {"failed": " ".join(f"{type(error).__name__}: {error}".split())}


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"default: all of {', '.join(MODELS)}")
    parser.add_argument("--target", action="append", help="repeatable; default: ethos-u55 and ethos-u85")
    parser.add_argument("--memory-mode", action="append", help="repeatable; default: Shared_Sram")
    parser.add_argument("--system-config", help="default: ExecuTorch's for each target")
    parser.add_argument("--images", type=Path, help="labelled ImageNet pictures; without them those models get noise")
    parser.add_argument("--most-images", type=int, default=1000, help="to evaluate on; default: 1000")
    parser.add_argument("--tflite", type=Path, help="a folder with NAME.float.tflite, NAME.int8.tflite and NAME.npz")
    parser.add_argument("--no-peer", action="store_true", help="measure armc alone")
    parser.add_argument("--json", type=Path, help="also write every figure here")
    options = parser.parse_args(words)
    try:
        known = tflite_peer.models_in(options.tflite) if options.tflite else list(MODELS)
        if unknown := set(options.models) - set(known):
            parser.error(f"no model is called {min(unknown)}; choose from {', '.join(known)}")
        options.models = options.models or known
        options.targets = [
            resolve_target(name, system_config=options.system_config, memory_mode=mode)
            for name in options.target or ("ethos-u55", "ethos-u85")
            for mode in options.memory_mode or ("Shared_Sram",)
        ]
        options.pictures = options.images and suite.split(suite.labelled_pictures(options.images), options.most_images)
    except (InputError, ValueError) as error:
        parser.error(str(error))
    return options


def main() -> int:
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    options, rows = parse(words[:split]), []
    peer = tflite_peer.measure if options.tflite else measure_peer
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, name)
            if options.tflite:
                tflite_peer.prepare(options.tflite, source)
            else:
                suite.prepare(MODELS[name], source, options.pictures)
            for target in options.targets:
                print(f"{name} on {target.name}, {target.memory_mode}", file=sys.stderr)
                row = {"model": name, "target": target.name, "memory_mode": target.memory_mode}
                row["noise_for_pictures"] = not (options.tflite or options.pictures) and MODELS[name].is_imagenet
                row["armc"] = isolated(measure_armc, source, target, *words[split + 1 :])
                row["peer"] = {} if options.no_peer else isolated(peer, source, target)
                rows.append(row)
                if options.json:
                    options.json.write_text(json.dumps(rows, indent=1) + "\n")
    print(markdown(rows))
    return int(any("failed" in row["armc"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
