"""Results go to stdout, progress and errors to stderr, and libraries' noise to neither."""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from armc.errors import InputError

if TYPE_CHECKING:
    from rich.console import RenderableType


def debugging() -> bool:
    return os.environ.get("ARMC_DEBUG", "0") not in ("", "0")


@contextmanager
def working(quiet: bool) -> Iterator[Callable[[str], None]]:
    """Gives the function that shows progress. File descriptors are redirected because C++ code prints too."""
    from armc.report.layout import console, plain

    with ExitStack() as stack:
        terminal = console(stack.enter_context(open(os.dup(2), "w", errors="replace")))
        noise = 2 if debugging() else stack.enter_context(open(os.devnull, "w")).fileno()
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(noise, descriptor)
        stack.callback(sys.stdout.flush)
        stack.callback(sys.stderr.flush)
        # A Vela process that dies closes its pipe, which must not end this one.
        stack.callback(signal.signal, signal.SIGPIPE, signal.signal(signal.SIGPIPE, signal.SIG_IGN))
        if quiet or debugging() or not terminal.file.isatty():
            yield lambda step: None
            return

        from rich.live import Live
        from rich.spinner import Spinner

        live = Live(
            console=terminal, transient=True, refresh_per_second=10, redirect_stdout=False, redirect_stderr=False
        )
        stack.enter_context(live)
        terminal.show_cursor()  # a signal would leave it hidden
        yield lambda step: live.update(Spinner("dots", plain(step), style="cyan"), refresh=True)


def show(*parts: RenderableType, on_stderr: bool = False) -> None:
    from armc.report.layout import console

    console(sys.stderr if on_stderr else sys.stdout).print(*parts, sep="")


def show_line(text: str, on_stderr: bool = False) -> None:
    """Unwrapped, so that a path in it can be copied or searched for."""
    from armc.report.layout import console, plain

    console(sys.stderr if on_stderr else sys.stdout).print(plain(text), soft_wrap=True)


def show_error(message: str) -> None:
    from armc.report.layout import console, plain

    console(sys.stderr).print(plain("error:", "bold red"), plain(message), soft_wrap=True)


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def is_stdout(output: str | None, as_json: bool) -> bool:
    """Whether `-o` names stdout, which must then be free for binary data."""
    if output == "-" and as_json:
        raise InputError("-o - and --json both write to stdout; give -o a file")
    if output == "-" and sys.stdout.isatty():
        raise InputError("-o - writes binary data, and stdout is a terminal; redirect it, or give -o a file")
    return output == "-"
