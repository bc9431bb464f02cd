"""What `armc explore` found."""

from pydantic import BaseModel
from rich.console import Group

from armc.artifacts.compression import Figures, Recipe
from armc.report.compression import cells_of
from armc.report.layout import number, plain, section, whole, wrapped

_MEANS = {"channels": "channels", "heads": "heads", "sparse": "2:4", "rank": "low rank", "block": "blocks"}


class Point(Figures):
    profile: str | None  # the file that rebuilds it, if one was written
    recipe: Recipe

    @property
    def means(self) -> str:
        means = [_MEANS[cut.kind] for cut in self.recipe.cuts]
        if self.recipe.quantization_sqnr is not None and self.weight_bits:
            means.append(f"{self.weight_bits:.1f} bits")
        return ", ".join(dict.fromkeys(means)) or "exact"


class Frontier(BaseModel):
    target: str
    held_out: int  # the samples behind each SQNR
    points: list[Point]  # the exact build, and then the others from the most accurate down


def frontier_report(frontier: Frontier) -> Group:
    first = frontier.points[0]
    columns = [whole(style="cyan"), *map(number, cells_of(first)), wrapped("by", "dim")]
    rows = [(str(place), *cells_of(point).values(), point.means) for place, point in enumerate(frontier.points)]
    basis = f"Cycles are Vela's estimates. Error is measured on {frontier.held_out} held-out samples."
    if first.float_top1 is not None:
        basis += f" Top-1 is measured on {first.classified}, where float has {first.float_top1:.1f}%."
    return Group(section(f"Accuracy against cost on {frontier.target}", columns, rows), plain(basis, "dim"))
