"""Options in, exit code out. Commands import what they need when they run, so that `--help` is instant."""

import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import Annotated, Any, NoReturn

import typer

from armc import __version__
from armc.cli import builds, compiling, exploring, listings
from armc.cli.streams import debugging, show_error
from armc.errors import ArmcError, InputError

app = typer.Typer(
    help="Compile PyTorch models for Arm Ethos-U NPUs.",
    epilog="Exit codes: 0 done, 1 a fault in armc, 2 bad usage or input, 3 the target cannot run the model, "
    "4 a budget is missed.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(compiling.compile)
app.command()(compiling.check)
app.command()(exploring.explore)
app.command()(builds.run)
app.command()(builds.verify)
app.command()(builds.inspect)
app.command()(builds.diff)
app.command()(listings.targets)
app.command()(listings.ops)
app.command()(listings.passes)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"armc {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> NoReturn:
    # Dying at once is safe: files are replaced with signals held back, and Vela's processes end with this one.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    gc.set_threshold(20_000)  # the default spends a tenth of a short command on looking through fresh imports
    stdout: Any = sys.stdout
    stdout.reconfigure(errors="replace")
    try:
        code = _run()
    except Exception as error:
        code = _report(error)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)  # the interpreter would spend half a second taking torch apart


def _run() -> int:
    try:
        app(prog_name="armc")
    except SystemExit as finished:
        sys.stdout.flush()
        return int(finished.code or 0)
    return 0


def _report(error: Exception) -> int:
    if debugging():
        traceback.print_exception(error)
    if isinstance(error, OSError) and error.strerror:
        error = InputError(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    elif not isinstance(error, ArmcError):
        cause = str(error).strip().partition("\n")[0]
        error = ArmcError(f"a fault in armc ({type(error).__name__}: {cause}); ARMC_DEBUG=1 shows the traceback")
    show_error(str(error))
    return error.exit_code
