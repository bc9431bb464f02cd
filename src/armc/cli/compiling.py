"""The commands that take a model."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

import armc
from armc.cli import options
from armc.cli.options import flag, text
from armc.cli.streams import is_stdout, show, show_json, show_line, working


def compile(
    context: typer.Context,
    model: options.Model,
    target: options.Target = None,
    board: options.Board = None,
    output: Annotated[
        str | None,
        text("--output -o", "FILE", "A .pte, .tflite or .c, a folder, or - for stdout. Default: MODEL's name."),
    ] = None,
    container: options.Container = None,
    calibration: options.Calibration = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.Resize = None,
    sample_rate: options.SampleRate = None,
    input_shapes: options.InputShapes = None,
    weights: options.Weights = None,
    code: options.Code = None,
    trust: options.Trust = False,
    vela_config: options.VelaConfig = None,
    system_config: options.SystemConfig = None,
    memory_mode: options.MemoryMode = None,
    profile: options.Profile = None,
    io: options.Io = None,
    state: options.State = None,
    stream: Annotated[
        str | None, text("--stream", "AXIS:STEP", "Take a signal STEP positions at a time, and keep what overlaps.")
    ] = None,
    optimize: Annotated[
        Literal["balanced", "speed", "size"], text("--optimize", "GOAL", "balanced (default), speed or size.")
    ] = "balanced",
    min_sqnr: Annotated[float | None, text("--min-sqnr", "DB", "The least accuracy against float.")] = None,
    labels: options.Labels = None,
    max_top1_drop: Annotated[
        float | None, text("--max-top1-drop", "POINTS", "The most top-1 to give up on held-out samples.")
    ] = None,
    max_sram: Annotated[str | None, text("--max-sram", "SIZE", "A budget such as 512K or 1.5MiB.")] = None,
    max_flash: Annotated[str | None, text("--max-flash", "SIZE", "A budget for the compiled model.")] = None,
    max_cycles: Annotated[str | None, text("--max-cycles", "N", "A budget such as 250000 or 2M.")] = None,
    qat_steps: Annotated[int, text("--qat-steps", "N", "Fine-tune on --calib against the float model.")] = 0,
    cpu_fallback: Annotated[bool, flag("--cpu-fallback", "Leave what the NPU cannot run to the CPU.")] = False,
    header: Annotated[
        str | None, text("--header", "FILE.h", "Also write the .pte or .tflite and its sizes as a C header.")
    ] = None,
    test_vectors: Annotated[
        bool, flag("--test-vectors", "Add an input and its output to the C or the header.")
    ] = False,
    package: Annotated[
        list[str] | None, text("--package", "KIND", "cmake or zephyr: also write the files that build the C.")
    ] = None,
    save_profile: Annotated[str | None, text("--save-profile", "FILE", "Also write a profile for this build.")] = None,
    html: options.Html = None,
    dump: Annotated[str | None, text("--dump", "DIR", "Write the graph after each stage.")] = None,
    layers: Annotated[bool, flag("--layers", "Report each module's cycles, memory and error.")] = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Compile a model to a .pte, a .tflite or C, with a .tosa and a manifest."""
    from armc.report.build import build_report

    path = _output_path(output, model, container, board, as_json)
    with working(quiet) as progress:
        build = armc.compile(**options.api_keywords(context), output=path, progress=progress)
    if path is None:
        sys.stdout.buffer.write(next(iter(build.artifact.values()), build.tosa[0] if build.tosa else b""))
    elif as_json:
        return show_json(build.manifest_for(path).model_dump(mode="json"))
    if not quiet:
        show(build_report(build.manifest, layers), on_stderr=path is None)
        written = [*(build.paths(path) if path else ["stdout"]), *filter(None, (header, save_profile, html))]
        if path and build.container:
            written += [file for kind in package or [] for file in build.container.packages[kind](path)]
        show_line(f"Wrote {', '.join(map(str, written))}", on_stderr=path is None)


def check(
    context: typer.Context,
    model: options.Model,
    target: options.Target = None,
    board: options.Board = None,
    input_shapes: options.InputShapes = None,
    weights: options.Weights = None,
    code: options.Code = None,
    trust: options.Trust = False,
    profile: options.Profile = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Say whether a target can run every operator of a model."""
    try:
        with working(quiet) as progress:
            armc.check(**options.api_keywords(context), progress=progress)
    except armc.UnsupportedError as error:
        if as_json:
            refusals = [
                {key: getattr(refusal.origin, key) for key in ("module", "operator", "source")}
                | {"reason": refusal.reason}
                for refusal in error.refusals
            ]
            show_json({"supported": False, "refusals": refusals})
        raise
    if as_json:
        show_json({"supported": True, "refusals": []})
    elif not quiet:
        show_line(f"{target or board} can run every operator of {model}")


def _output_path(output: str | None, model: str, kind: str | None, board: str | None, as_json: bool) -> Path | None:
    """None for stdout."""
    from armc.artifacts.containers import container_named
    from armc.backends.ethos_u.boards import load_board

    if output and output != "-" and not output.endswith(os.sep) and not os.path.isdir(output):
        return Path(output)
    container = container_named(kind or (load_board(board).value.container if board else None))
    if is_stdout(output, as_json):
        if len(container.suffixes) > 1:
            raise armc.InputError(f"-o - writes one file, and {container.title} is several; give -o a file")
        return None
    source, _, name = model.rpartition(":")
    if source.lower() not in ("timm", "torchvision"):
        name = "model" if model == "-" else Path(source if source.endswith(".py") else model).stem
    return Path(output or "", name + container.suffixes[0])
