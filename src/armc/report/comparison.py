"""What changed from one build to another."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Group

from armc.artifacts.manifest import Manifest
from armc.report.layout import number, plain, section, whole, wrapped


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    before: float
    after: float
    regression: bool

    def cells(self) -> tuple[str, str, str]:
        if self.unit == "dB":
            return f"{self.before:.1f}", f"{self.after:.1f}", f"{self.after - self.before:+.1f} dB"
        change = f"{self.after / self.before - 1:+.1%}" if self.before else f"{self.after:+,}"
        return f"{self.before:,}", f"{self.after:,}", change


@dataclass(frozen=True)
class Comparison:
    figures: list[Figure]
    changes: list[str]  # in the set-up, the inputs and outputs, and the passes

    @property
    def regressions(self) -> list[str]:
        return [figure.name for figure in self.figures if figure.regression]


def compare(before: Manifest, after: Manifest, tolerance: float = 0.0, sqnr_tolerance: float = 0.0) -> Comparison:
    """A cost regresses if it grows by more than `tolerance` percent, an SQNR if it falls by more dB than its own."""
    figures = [
        Figure(name, unit, old, new, new > old * (1 + tolerance / 100))
        for name, unit, old, new in _costs(before, after)
    ]
    sqnr = {error.name: error.sqnr for error in after.errors}
    figures += [
        Figure(f"{old.name} SQNR", "dB", old.sqnr, sqnr[old.name], sqnr[old.name] < old.sqnr - sqnr_tolerance)
        for old in before.errors
        if old.name in sqnr
    ]
    old_facts, new_facts = _facts(before), _facts(after)
    changes = [
        f"{name}: {old_facts.get(name, 'none')} -> {new_facts.get(name, 'none')}"
        for name in old_facts | new_facts
        if old_facts.get(name) != new_facts.get(name)
    ]
    return Comparison(figures, changes)


def comparison_report(comparison: Comparison) -> Group:
    rows = [
        (figure.name, figure.unit, *figure.cells(), plain("worse" if figure.regression else "", "red"))
        for figure in comparison.figures
    ]
    columns = [wrapped(), whole(style="dim"), number("before"), number("after"), number("change"), whole()]
    changes = [[change] for change in comparison.changes or ["none"]]
    return Group(section("Figures", columns, rows), section("Other changes", [wrapped()], changes))


def _costs(before: Manifest, after: Manifest) -> Iterator[tuple[str, str, int, int]]:
    if before.estimate and after.estimate:
        yield "cycles", "", before.estimate.cycles, after.estimate.cycles
        yield "RAM", "bytes", before.estimate.ram, after.estimate.ram
        yield "flash", "bytes", before.estimate.flash, after.estimate.flash
    if before.cpu_ops or after.cpu_ops:
        yield "CPU operators", "", len(before.cpu_ops), len(after.cpu_ops)


def _facts(manifest: Manifest) -> dict[str, object]:
    setup = {"armc", "target", "profile", "board", "system_config", "memory_mode", "io"}
    facts = manifest.model_dump(include=setup, exclude_none=True)
    for role, tensors in (("input", manifest.inputs), ("output", manifest.outputs), ("state", manifest.state)):
        for tensor in tensors:
            fields = tensor.model_dump(include={"dtype", "shape", "scale", "zero_point", "permutation"})
            facts |= {f"{role} {tensor.name} {key}": value for key, value in fields.items()}
    return facts | {f"pass {applied.name}": f"{applied.count}x" for applied in manifest.passes}
