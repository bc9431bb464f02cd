"""One thing that is taken out of a model. Manifests and profiles list these, so this module imports no torch."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator


class Cut(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # channels, heads: fewer outputs of the layer, and of all that share them. sparse: two zeros in four inputs.
    # rank: two layers with few channels between them. block: no residual branch that ends in the layer.
    kind: Literal["channels", "heads", "sparse", "rank", "block"]
    layer: str  # a module's path, with #2, #3 and so on if the module has several layers
    keep: PositiveInt | None = None  # channels, heads, or the rank
    of: PositiveInt | None = None

    @model_validator(mode="after")
    def _has_sizes(self) -> Self:
        if self.kind in ("channels", "heads", "rank") and not 1 < (self.keep or 0) < (self.of or 0):
            raise ValueError(f"a cut of {self.kind} needs 'keep', of at least 2, and a larger 'of'")
        return self

    @property
    def place(self) -> tuple[str, str]:
        """Cuts in one place exclude one another."""
        return {"sparse": "weights", "rank": "weights", "heads": "channels"}.get(self.kind, self.kind), self.layer

    @property
    def removes_channels(self) -> bool:
        return self.place[0] == "channels"

    def __str__(self) -> str:
        return {
            "channels": f"{self.keep} of {self.of} channels kept",
            "heads": f"{self.keep} of {self.of} attention heads kept",
            "sparse": "2 of every 4 weights kept",
            "rank": f"factored, rank {self.keep} of {self.of}",
            "block": "residual branch removed",
        }[self.kind]
