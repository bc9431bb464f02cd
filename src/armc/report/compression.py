"""What a build gave up to fit, and what that cost."""

from collections.abc import Iterator

from rich.console import Group

from armc.artifacts.compression import Compression, Figures
from armc.report.layout import figure, number, section, size, whole, wrapped


def cells_of(figures: Figures) -> dict[str, str]:
    """By their heading."""
    cells = {"cycles": f"{figures.cycles:,}", "SRAM": size(figures.sram), "flash": size(figures.flash)}
    cells["against float"] = figure(figures.sqnr, figures.matches)
    if figures.top1 is not None:
        cells["top-1"] = f"{figures.top1:.1f}%"
    elif figures.agreement is not None:
        cells["float's class"] = f"{figures.agreement:.1f}%"
    return cells


def losses(compression: Compression) -> Iterator[tuple[str, str]]:
    """Each layer, and what was done to it."""
    recipe, exact, fitted = compression.recipe, compression.exact, compression.fitted
    yield from ((cut.layer, str(cut)) for cut in recipe.cuts)
    if recipe.quantization_sqnr is not None:
        terms = [f"quantized for {recipe.quantization_sqnr:g} dB"]
        if exact and exact.weight_bits and fitted.weight_bits:
            terms.append(f"weights from {exact.weight_bits:.1f} to {fitted.weight_bits:.1f} bits")
        if exact and exact.wide_tensors > fitted.wide_tensors:
            terms.append(f"16-bit tensors from {exact.wide_tensors} to {fitted.wide_tensors}")
        yield "(all)", ", ".join(terms)


def terms_of(compression: Compression) -> Iterator[tuple[str, str]]:
    recipe, fitted = compression.recipe, compression.fitted
    yield "Floor", compression.floor
    if fitted.classified:
        in_float = "" if fitted.float_top1 is None else f", where float has {fitted.float_top1:.1f}%"
        yield "Top-1", f"on {fitted.classified} held-out samples{in_float}"
    if recipe.float_steps or recipe.quantized_steps:
        yield "Distillation", f"{recipe.float_steps} steps in float, {recipe.quantized_steps} quantized"


def compression_report(compression: Compression | None) -> Group:
    if compression is None:
        return Group()
    builds = {"exact": compression.exact, "this build": compression.fitted}
    columns = [whole(), *map(number, cells_of(compression.fitted))]
    rows = [(name, *cells_of(figures).values()) for name, figures in builds.items() if figures]
    return Group(
        section("Given up to fit", [wrapped(style="cyan"), wrapped(style="yellow")], losses(compression)),
        section("What that cost, on held-out samples", columns, rows),
        section("Fitting", [whole(), wrapped()], terms_of(compression)),
    )
