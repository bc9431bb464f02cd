"""What a manifest and a profile say about a build that gave up accuracy to fit."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from armc.transforms.compression.cut import Cut


class Recipe(BaseModel):
    """With the same model and samples, this gives the same build without a search."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    cuts: tuple[Cut, ...] = ()
    quantization_sqnr: float | None = None  # what is asked of the quantizer, against the model after the cuts
    float_steps: NonNegativeInt = 0
    quantized_steps: NonNegativeInt = 0
    # These steer Vela's schedule. Options take precedence.
    optimize: Literal["balanced", "speed", "size"] = "balanced"
    max_sram: NonNegativeInt | None = None
    max_flash: NonNegativeInt | None = None
    max_cycles: NonNegativeInt | None = None
    # What a rebuild must reach, since the weights or the samples may have changed.
    min_sqnr: float | None = None
    min_matches: float | None = None


class Figures(BaseModel):
    """Accuracy is on held-out samples, and against the float model as the user gave it."""

    sram: int
    flash: int
    cycles: int
    sqnr: float | None  # dB, of the worst part of any output
    matches: float | None = None  # of indices and decisions, the percentage that equal float's
    agreement: float | None = None  # in percent, of the top class with the float model's
    top1: float | None = None  # in percent, against the labels
    float_top1: float | None = None
    classified: int = 0  # the samples behind those three
    weight_bits: float | None = None
    wide_tensors: int = 0


class Compression(BaseModel):
    recipe: Recipe
    floor: str  # that the build was held to
    exact: Figures | None  # of the build that gives up nothing; None after a rebuild from a profile
    fitted: Figures
