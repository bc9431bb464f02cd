"""The look that all of armc's output shares."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import IO

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.measure import Measurement
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

_CONTROL_CHARACTERS = dict.fromkeys([*range(10), *range(11, 32), *range(127, 160)], "?")


def console(file: IO[str]) -> Console:
    return Console(file=file, markup=False, emoji=False, highlight=False)


def figure(sqnr: float | None, matches: float | None, unit: str = "dB") -> str:
    """An output's error, as far as it is known."""
    known = [] if sqnr is None else [f"{sqnr:.1f} {unit}"]
    known += [] if matches is None else [f"{matches:.1f}% equal"]
    return ", ".join(known) or "not measured"


def plain(text: str, style: str = "") -> Text:
    """Names come from users' files, so neither markup nor terminal escapes in them may take effect."""
    return Text(text.translate(_CONTROL_CHARACTERS), style)


@dataclass(frozen=True)
class ModulePath:
    """Stays on one line. In a narrow column it loses its start, which says least."""

    path: str

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(min(len(self.path), 12), len(self.path))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        fits = len(self.path) <= options.max_width
        yield plain(self.path if fits else "…" + self.path[len(self.path) - options.max_width + 1 :])


def wrapped(header: str = "", style: str = "") -> Column:
    """A column that gives way in a narrow terminal."""
    return Column(header, style=style, overflow="fold")


def whole(header: str = "", style: str = "") -> Column:
    return Column(header, style=style, no_wrap=True)


def number(header: str = "") -> Column:
    return Column(header, justify="right", no_wrap=True)


def section(title: str, columns: Sequence[Column], rows: Iterable[Sequence[RenderableType]]) -> Group:
    """A titled table, or nothing if it has no rows."""
    show_header = any(column.header for column in columns)
    table = Table(*columns, box=None, show_header=show_header, header_style="dim", pad_edge=False)
    for row in rows:
        table.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return Group(plain(title, "bold"), Padding(table, (0, 0, 0, 2), expand=False), "") if table.rows else Group()


def size(count: int) -> str:
    if count < 1024:
        return f"{count} B"
    return f"{count / 1024:.1f} KiB" if count < 1024**2 else f"{count / 1024**2:.2f} MiB"


def some(names: Iterable[str], width: int = 32) -> str:
    """The first names, as many as fit in `width` columns, and a count of the rest."""
    distinct = [name for name in dict.fromkeys(names) if name]
    distinct = [name if len(name) <= width else "…" + name[1 - width :] for name in distinct]
    limit = max(1, sum(end <= width + 2 for end in accumulate(len(name) + 2 for name in distinct)))
    more = f" and {len(distinct) - limit} more" if len(distinct) > limit else ""
    return ", ".join(distinct[:limit]) + more
