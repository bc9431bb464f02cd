"""The command that shows what accuracy buys."""

from typing import Annotated, Literal

import typer

import armc
from armc.cli import options
from armc.cli.options import text
from armc.cli.streams import show, show_json, show_line, working


def explore(
    context: typer.Context,
    model: options.Model,
    target: options.Target = None,
    board: options.Board = None,
    output: Annotated[str, text("--output -o", "DIR", "The folder for the profiles. Default: frontier.")] = "frontier",
    calibration: options.Calibration = None,
    labels: options.Labels = None,
    points: Annotated[int, text("--points", "N", "At most so many builds, with the exact one. Default: 6.")] = 6,
    optimize: Annotated[
        Literal["balanced", "speed", "size"], text("--optimize", "GOAL", "What to save: balanced, speed or size.")
    ] = "balanced",
    min_sqnr: Annotated[float | None, text("--min-sqnr", "DB", "Where the frontier ends. Default: 10.")] = None,
    qat_steps: Annotated[int, text("--qat-steps", "N", "Distil each point from the float model.")] = 0,
    html: options.Html = None,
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
    container: options.Container = None,
    io: options.Io = None,
    state: options.State = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Show accuracy against cycles, SRAM and flash, with a profile that rebuilds each point."""
    from armc.report.frontier import frontier_report

    with working(quiet) as progress:
        frontier = armc.explore(**options.api_keywords(context), output=output, progress=progress)
    if as_json:
        show_json(frontier.model_dump(mode="json"))
    elif not quiet:
        show(frontier_report(frontier))
        show_line(f"Wrote {', '.join(filter(None, (*(point.profile for point in frontier.points), html)))}")
        show_line("To build a point, give `armc compile` the same model, target and samples, and it as --profile.")
