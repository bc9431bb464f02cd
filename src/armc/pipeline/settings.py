"""Everything that steers one compile, after options, profile and board have been resolved."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from armc.artifacts.manifest import Picture
from armc.backends.ethos_u.targets import Target
from armc.pipeline.profile import Profile


@dataclass(frozen=True)
class Settings:
    target: Target
    profile: Profile
    container: str = "pte"
    io: Literal["native", "float", "pixels"] = "native"
    pictures: tuple[Picture, ...] = ()
    sample_rate: int | None = None  # of sound, in Hz
    optimize: Literal["balanced", "speed", "size"] = "balanced"
    min_sqnr: float | None = None
    max_top1_drop: float | None = None
    labels: Any = None  # a file or a sequence, with a class for each sample
    max_sram: int | None = None
    max_flash: int | None = None
    max_cycles: int | None = None
    cpu_fallback: bool = False
    state: tuple[str, ...] = ()  # each INPUT:OUTPUT
    stream: str | None = None  # AXIS:STEP
    qat_steps: int = 0
    trains_later: bool = False  # the quantized graph goes to the user, who calls it with the model's own tensors
    dump: Path | None = None
    notes: tuple[str, ...] = ()  # what was assumed so far
    progress: Callable[[str], None] = lambda step: None

    @property
    def is_for_training(self) -> bool:
        return self.trains_later or self.qat_steps > 0
