"""The lists of passes, targets and operators, from the rows that `--json` prints."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rich.console import Group
from rich.table import Column
from rich.text import Text

from armc.report.layout import plain, section, size, whole, wrapped

Row = dict[str, Any]


def passes_report(passes: list[Row], profiles: list[str]) -> Group:
    def cells(row: Row) -> tuple[str, Text, str]:
        options = "".join(f"\noption {name}: {default}" for name, default in row["options"].items())
        users = "all" if row["profiles"] == profiles else " ".join(row["profiles"])
        return row["name"], plain(row["summary"]) + plain(options, "dim"), users

    def columns(rows: list[Row]) -> list[Column]:
        """Rich measures every cell several times, unless its column has a width."""
        names = replace(whole("pass", "cyan"), width=max(len(row["name"]) for row in rows))
        return [names, wrapped("rewrites"), replace(wrapped("profiles"), width=len("u55 u65 u85"))]

    return Group(
        *(section(f"Stage {stage}", columns(rows), map(cells, rows)) for stage, rows in _grouped(passes, "stage"))
    )


def targets_report(targets: list[Row], boards: list[Row]) -> Group:
    target_rows = [
        (", ".join([row["name"], *row["aliases"]]), row["system_config"] or "-", row["memory_mode"] or "-")
        for row in targets
    ]
    target_columns = [whole("--target", "cyan"), wrapped("default system config"), wrapped("and memory mode")]
    return Group(
        section("Targets", target_columns, target_rows),
        section("Boards", [whole("--board", "cyan"), wrapped()], ((row["name"], _board(row)) for row in boards)),
    )


def operators_report(operators: list[Row]) -> Group:
    def cells(row: Row) -> tuple[str, Text, str]:
        return row["name"], plain("yes", "green") if row["supported"] else plain("no", "red"), row["how"]

    return Group(
        *(
            section(family, [wrapped(style="cyan"), whole(), wrapped()], map(cells, rows))
            for family, rows in _grouped(operators, "family")
        )
    )


def _board(board: Row) -> Text:
    budgets = [f"{size(board[memory.lower()])} {memory}" for memory in ("SRAM", "flash") if board[memory.lower()]]
    figures = ", ".join([board["target"], f"{board['clock_hz'] / 1e6:g} MHz", *budgets, f".{board['container']}"])
    return plain(figures) + plain(f"\n{board['description']}", "dim")


def _grouped(rows: list[Row], key: str) -> Iterator[tuple[str, list[Row]]]:
    for value in dict.fromkeys(row[key] for row in rows):
        yield value, [row for row in rows if row[key] == value]
