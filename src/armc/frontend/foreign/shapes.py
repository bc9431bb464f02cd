"""Fixes the input shapes that a file leaves open."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from armc.errors import InputError
from armc.frontend.programs import Shape


@dataclass(frozen=True)
class Declared:
    name: str
    sizes: Sequence[int | str] | None  # a name for each that is open; None if even the rank is
    dtype: torch.dtype

    def __str__(self) -> str:
        sizes = "any shape" if self.sizes is None else f"[{', '.join(map(str, self.sizes))}]"
        return f"{self.name} is {sizes} {str(self.dtype).removeprefix('torch.')}"


def fixed_shapes(inputs: Sequence[Declared], shapes: Sequence[Shape], notes: list[str]) -> list[Shape]:
    """As `--input-shape` gives them, or else with a batch of 1."""
    listing = "; ".join(map(str, inputs))
    if shapes:
        if len(shapes) != len(inputs):
            raise InputError(f"The model takes {len(inputs)} inputs: {listing}. Give one --input-shape for each.")
        return list(map(_checked, inputs, shapes, strict=True))
    batches = {x.sizes[0] for x in inputs if x.sizes} - {"?"}
    fixed = []
    for x in inputs:
        open_sizes = [size for size in (x.sizes or ())[1:] if isinstance(size, str)]
        if x.sizes is None or not all(size in batches or "batch" in size.lower() for size in open_sizes):
            raise InputError(f"The file leaves sizes open: {listing}. Add one --input-shape for each input.")
        sizes = [1 if isinstance(size, str) else size for size in x.sizes]
        if sizes != list(x.sizes):
            notes.append(f"Input {x.name} has a dynamic shape, fixed at {sizes}; --input-shape sets another.")
        fixed.append(Shape(tuple(sizes), x.dtype))
    return fixed


def _checked(x: Declared, shape: Shape) -> Shape:
    own = shape.sizes if x.sizes is None else x.sizes
    fits = len(own) == len(shape.sizes) and all(
        isinstance(size, str) or size == wanted for size, wanted in zip(own, shape.sizes, strict=True)
    )
    if not fits or shape.dtype not in (None, x.dtype):
        raise InputError(
            f"Input {x}, which does not allow this --input-shape. "
            "Leave the option out, or export the model again with that shape."
        )
    return Shape(shape.sizes, x.dtype)
