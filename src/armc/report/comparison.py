"""The report on what changed from one build to another."""

from rich.console import Group

from armc.artifacts.diff import Comparison, Figure
from armc.report.layout import number, plain, section, whole, wrapped


def comparison_report(comparison: Comparison) -> Group:
    figures = [
        (figure.name, figure.unit, *_cells(figure), plain("worse" if figure.regression else "", "red"))
        for figure in comparison.figures
    ]
    # In one column, because three would cut long names apart in a narrow terminal.
    changes = [
        [
            plain(f"{change.name}: ", "cyan")
            + plain(f"{change.before} -> {change.after}", "default")
            + plain("  breaks callers" if change.regression else "", "red")
        ]
        for change in comparison.changes
    ]
    numbers = map(number, ("before", "after", "change"))
    return Group(
        section("Figures", [wrapped(), whole(style="dim"), *numbers, whole()], figures),
        section("Other changes", [wrapped()], changes),
        section("Notes", [wrapped(style="yellow")], ([note] for note in comparison.notes)),
    )


def _cells(figure: Figure) -> tuple[str, str, str]:
    before, after = figure.before, figure.after
    if figure.unit == "dB":
        return f"{before:.1f}", f"{after:.1f}", f"{after - before:+.1f}"
    return f"{before:,}", f"{after:,}", f"{after / before - 1:+.1%}" if before else f"{after:+,}"
