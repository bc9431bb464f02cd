"""What `armc verify` finds, and its report."""

from pydantic import BaseModel
from rich.console import Group

from armc.measure.score import OutputScore
from armc.report.layout import figure, number, plain, section, whole, wrapped

_LAYERS_SHOWN = 10


class LayerShare(BaseModel):
    module: str
    noise_share: float
    activation_bits: int


class Verification(BaseModel):
    samples: int
    outputs: list[OutputScore]
    layers: list[LayerShare]  # where the error arose on the calibration data, worst first
    reference_samples: int  # on which the TOSA reference model gave the same bits
    missed: list[str]  # a sentence for each threshold that is missed


def verification_report(found: Verification) -> Group:
    scores = [
        (name, figure(score.sqnr, score.matches), f"{score.cosine:.5f}", f"{score.max_error:.3g}")
        for output in found.outputs
        for name, score in [(output.name, output), *((f"  {group.name}", group) for group in output.groups)]
    ]
    classes = [
        (output.name, *("-" if x is None else f"{x:.1f}%" for x in (output.agreement, output.top1, output.float_top1)))
        for output in found.outputs
        if output.agreement is not None
    ]
    layers = [
        (
            layer.module or "(top)",
            f"{layer.noise_share:.0%}",
            "━" * round(20 * layer.noise_share),
            str(layer.activation_bits),
        )
        for layer in found.layers[:_LAYERS_SHOWN]
    ]
    exact = f"Bit-exact with the TOSA reference model on {_samples(found.reference_samples)}."
    return Group(
        section(
            f"Error against float, on {_samples(found.samples)}",
            [wrapped("output", "cyan"), number("SQNR"), number("cosine"), number("max error")],
            scores,
        ),
        section(
            "Top-1",
            [wrapped("output", "cyan"), number("same as float"), number("correct"), number("float correct")],
            classes,
        ),
        section(
            "Where the error arises, as measured when compiling",
            [wrapped("module", "cyan"), number("share"), whole(style="yellow"), number("bits")],
            layers,
        ),
        plain(exact, "green") if found.reference_samples else Group(),
    )


def _samples(count: int) -> str:
    return f"{count} sample{'s' * (count != 1)}"
