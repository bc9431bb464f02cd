"""The commands that take a compiled model."""

import io
import sys
import zipfile
from pathlib import Path
from typing import Annotated

import typer

import armc
from armc.cli import options
from armc.cli.options import argument, flag, text
from armc.cli.streams import is_stdout, show, show_json, show_line, working

Build = Annotated[Path, argument("BUILD", "The .pte, .tflite, .c or .tosa, with the build's other files beside it.")]
Inputs = Annotated[Path | None, text("--inputs", "DATA", "Samples in any form that --calib takes.")]


def run(
    build: Annotated[Path, argument("BUILD", "A build, or an Ethos-U .pte or .tflite from any compiler.")],
    output: Annotated[str, text("--output -o", "OUT.npz", "One array per output, in order; - for stdout.")],
    inputs: Inputs = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.Resize = None,
    sample_rate: options.SampleRate = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Run a build on this computer, with an emulator of the NPU."""
    from numpy.lib.format import write_array

    from armc.artifacts.inspect import has_manifest
    from armc.artifacts.output import check_destinations, write_together

    to_stdout = is_stdout(output, as_json)
    loaded = armc.load(build) if has_manifest(build) else None
    sources = [*(loaded.siblings(build) if loaded else []), build, *filter(None, [inputs])]
    check_destinations([] if to_stdout else [Path(output)], sources)
    with working(quiet) as progress:
        results = armc.run(
            loaded or build, inputs, mean=mean, std=std, resize=resize, sample_rate=sample_rate, progress=progress
        )
    npz = io.BytesIO()
    with zipfile.ZipFile(npz, "w") as archive:  # np.savez would take an output called `file` for its own parameter
        for name, array in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                write_array(entry, array)
    if to_stdout:
        sys.stdout.buffer.write(npz.getvalue())
        return
    write_together({Path(output): npz.getvalue()}, sources)
    if as_json:
        arrays = [{"name": name, "shape": array.shape, "dtype": array.dtype.name} for name, array in results.items()]
        show_json({"file": output, "outputs": arrays})
    elif not quiet:
        show_line(f"Wrote {output}: {', '.join(f'{name} {list(array.shape)}' for name, array in results.items())}")


def verify(
    context: typer.Context,
    build: Build,
    model: options.Model,
    inputs: Inputs = None,
    labels: Annotated[
        str | None, text("--labels", "FILE", "A class index for each sample: .txt, .npy or .npz.")
    ] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.Resize = None,
    sample_rate: options.SampleRate = None,
    weights: options.Weights = None,
    code: options.Code = None,
    trust: options.Trust = False,
    reference: Annotated[bool, flag("--reference", "Also demand the TOSA reference model's exact answers.")] = False,
    min_sqnr: Annotated[
        float | None, text("--min-sqnr", "DB", "Exit with 4 if an output or group is below it.")
    ] = None,
    max_top1_drop: Annotated[
        float | None, text("--max-top1-drop", "POINTS", "Exit with 4 if top-1 falls by more.")
    ] = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Measure a build against the float model."""
    from armc.report.verification import verification_report

    with working(quiet) as progress:
        found = armc.verify(build, **options.api_keywords(context), progress=progress)
    if as_json:
        show_json(found.model_dump(mode="json"))
    elif not quiet:
        show(verification_report(found))
    if found.missed:
        raise armc.BudgetError("\n".join(found.missed))


def inspect(
    file: Annotated[Path, argument("FILE", "A .pte or .tflite from any compiler, a .c, - for stdin, or a manifest.")],
    layers: Annotated[bool, flag("--layers", "Report each module, if armc's manifest is beside the file.")] = False,
    as_json: options.Json = False,
) -> None:
    """Describe a compiled file: its tensors, NPU programs, kernels and memory."""
    from armc.artifacts.inspect import describe, open_artifact
    from armc.report.build import build_report
    from armc.report.program import program_report

    if file.suffix.lower() in (".json", ".tosa") or layers:
        manifest = armc.load(file).manifest
        return show_json(manifest.model_dump(mode="json")) if as_json else show(build_report(manifest, layers))
    description = describe(sys.stdin.buffer.read()) if str(file) == "-" else open_artifact(file).description
    return show_json(description.model_dump(mode="json")) if as_json else show(program_report(description))


def diff(
    before: Annotated[Path, argument("BEFORE", "A build, or a .pte or .tflite from another compiler.")],
    after: Annotated[Path, argument("AFTER", "The same.")],
    fail: Annotated[bool, flag("--fail-on-regression", "Exit with 4 if anything got worse.")] = False,
    tolerance: Annotated[float, typer.Option(metavar="PERCENT", help="How much cycles, RAM and flash may grow.")] = 0.0,
    sqnr_tolerance: Annotated[float, typer.Option(metavar="DB", help="How much an output's SQNR may fall.")] = 0.0,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Compare two builds."""
    from armc.artifacts.diff import compare
    from armc.report.comparison import comparison_report

    if not (tolerance >= 0 and sqnr_tolerance >= 0):
        raise armc.InputError("--tolerance and --sqnr-tolerance take a number from 0 up")
    comparison = compare(before, after, tolerance, sqnr_tolerance)
    if as_json:
        show_json(comparison.model_dump(mode="json"))
    elif not quiet:
        show(comparison_report(comparison))
    if fail and comparison.regressions:
        raise armc.BudgetError(f"{after} is worse than {before} in {', '.join(comparison.regressions)}")
