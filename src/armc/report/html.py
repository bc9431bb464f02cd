"""One page with the frontier, and with cycles, error and SRAM by layer. It loads nothing and runs no script."""

import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import accumulate

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from armc.artifacts.compression import Figures
from armc.artifacts.manifest import Layer, Manifest
from armc.report.compression import cells_of, losses, terms_of

_MOST_LAYERS = 40
_BLUE = "#2a6fb0"
_ORANGE = "#d9772b"
_COSTS = (("cycles", "cycles", 1), ("sram", "SRAM, KiB", 1024), ("flash", "flash, KiB", 1024))
_LOOK = {
    "svg.fonttype": "none",
    "svg.hashsalt": "armc",  # for the same bytes each time
    "text.parse_math": False,  # a module's name may hold a dollar sign
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem }
svg { width: 100%; height: auto }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .2rem 1.4rem .2rem 0; text-align: left; border-bottom: 1px solid #e6e6e6; overflow-wrap: anywhere }
details { border-top: 1px solid #ccc; padding: .6rem 0 }
summary { font-size: 1.15rem; font-weight: 600; cursor: pointer }
p { color: #555 }
"""


def page(builds: Mapping[str, Manifest], points: Mapping[str, Figures]) -> str:
    """Both are by the names that the page shows. The first build's part is open."""
    target = escape(next(iter(builds.values())).target)
    with matplotlib.style.context(["default", _LOOK]):
        rows = [(name, *cells_of(figures).values()) for name, figures in points.items()]
        parts = [_frontier(points), _table(rows, ["build", *cells_of(next(iter(points.values())))])]
        for place, (name, manifest) in enumerate(builds.items()):
            state = "" if place else " open"
            parts.append(f"<details{state}><summary>{escape(name)}</summary>{_details(manifest)}</details>")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>armc: {target}</title><style>{_STYLE}</style><h1>Accuracy against cost on {target}</h1>"
        f"<p>Cycles are Vela's estimates. Accuracy is measured on held-out samples.</p>{''.join(parts)}</html>\n"
    )


def _details(manifest: Manifest) -> str:
    parts = [f"<p>{escape(note)}</p>" for note in manifest.notes]
    if manifest.compression and (given_up := list(losses(manifest.compression))):
        parts += [_table(given_up, ["layer", "given up to fit"]), _table(terms_of(manifest.compression), [])]
    if manifest.layers:
        parts += [_by_layer(manifest.layers), _over_time(manifest.layers)]
    return "".join(parts)


def _table(rows: Iterable[Sequence[str]], headings: Sequence[str]) -> str:
    lines = ["".join(f"<th>{escape(heading)}</th>" for heading in headings)]
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines if line)}</table>"


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of glyphs, which the browser draws
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _frontier(points: Mapping[str, Figures]) -> str:
    measures = {"top1": "top-1, %", "sqnr": "SQNR against float, dB", "matches": "answers equal to float's, %"}
    known = [name for name in measures if all(getattr(point, name) is not None for point in points.values())]
    if not known:
        return "<p>The samples support no figure for accuracy.</p>"
    figure = Figure((10, 0.5 + 2.5 * len(known)), layout="constrained")
    for row, measure in zip(figure.subplots(len(known), 3, sharey="row", squeeze=False), known, strict=True):
        accuracies = [getattr(point, measure) for point in points.values()]
        row[0].set_ylabel(measures[measure])
        for axes, (cost, label, unit) in zip(row, _COSTS, strict=True):
            costs = [getattr(point, cost) / unit for point in points.values()]
            axes.plot(costs, accuracies, "o-", color=_BLUE, linewidth=1)
            for name, *place in zip(points, costs, accuracies, strict=True):
                axes.annotate(name, place, xytext=(-5, 4), textcoords="offset points", ha="right")
            axes.margins(y=0.15)
            axes.set(xlabel=label, xlim=(0, 1.08 * max(costs) + 1e-3))
            axes.xaxis.set_major_locator(MaxNLocator(5))
        row[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    return _svg(figure)


def _by_layer(layers: Sequence[Layer]) -> str:
    total = sum(layer.cycles for layer in layers) or 1
    ranked = sorted(range(len(layers)), key=lambda at: -layers[at].cycles / total - layers[at].noise_share)
    shown = [layers[at] for at in sorted(ranked[:_MOST_LAYERS])]
    figure = Figure((10, 0.9 + 0.2 * len(shown)), layout="constrained")
    cycles, errors = figure.subplots(1, 2, sharey=True)
    names = [layer.module or "(top)" for layer in shown]
    cycles.barh(range(len(shown)), [layer.cycles for layer in shown], color=_BLUE)
    cycles.set_yticks(range(len(shown)), [name if len(name) <= 40 else "…" + name[-39:] for name in names])
    cycles.set_ylim(len(shown) - 0.4, -0.6)
    some = f", the {len(shown)} of {len(layers)} that count most" if len(shown) < len(layers) else ""
    cycles.set_title(f"Cycles by layer{some}", loc="left")
    cycles.xaxis.set_major_formatter(EngFormatter(sep=""))
    errors.barh(range(len(shown)), [layer.noise_share for layer in shown], color=_ORANGE)
    errors.set_title("Share of the quantization error", loc="left")
    errors.xaxis.set_major_formatter(PercentFormatter(1))
    errors.set_xlim(left=0)
    return _svg(figure)


def _over_time(layers: Sequence[Layer]) -> str:
    figure = Figure((10, 2.4), layout="constrained")
    axes, edges = figure.subplots(), list(accumulate((layer.cycles for layer in layers), initial=0))
    axes.stairs([layer.sram / 1024 for layer in layers], edges, fill=True, color=_BLUE, alpha=0.75)
    peak = max(layers, key=lambda layer: layer.sram)
    axes.set_title(f"SRAM over time, by each layer's peak: most in {peak.module or '(top)'}", loc="left")
    axes.set(xlabel="cycles", ylabel="KiB", xlim=(0, max(edges[-1], 1)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _svg(figure)
