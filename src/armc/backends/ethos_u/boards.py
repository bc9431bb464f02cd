"""Boards: YAML files that name an NPU, its memory timings and the room for a model."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field

from armc.config_files import CONFIGS, Document, nearest, read_yaml
from armc.errors import InputError
from armc.frontend.units import parse_size


def _bytes(size: object) -> object:
    try:
        return parse_size(size) if isinstance(size, str) else size
    except InputError:
        raise ValueError(f"'{size}' is not a size such as 512K or 1.5MiB") from None


Size = Annotated[int, BeforeValidator(_bytes), Field(gt=0, strict=True)]


class Sdk(BaseModel):
    """What the board's own software accepts in the board's container."""

    types: list[str] = []  # of inputs and outputs
    output_rank: Annotated[int, Field(gt=0)] | None = None
    picture_channels: list[int] = []  # of the one picture that it gives


class Board(BaseModel):
    description: str = ""
    source: str = ""  # where the figures come from
    target: str
    system_config: str | None = None
    memory_mode: str | None = None
    vela_config: str | None = None  # relative to the board's file
    timings: dict[str, str | float] = {}  # keys of a [System_Config] section, set on top of `system_config`
    sram: Size | None = None
    flash: Size | None = None
    container: str | None = None  # what its SDK loads
    sdk: Sdk | None = None


def list_boards() -> dict[str, Board]:
    return {name: read_yaml(path, Board).value for name, path in _presets().items()}


def load_board(name: str) -> Document[Board]:
    """A preset by its name, or the user's file."""
    presets = _presets()
    if name.lower() in presets:
        return read_yaml(presets[name.lower()], Board)
    if Path(name).suffix.lower() in (".yaml", ".yml") or Path(name).is_file():
        return read_yaml(Path(name), Board)
    raise InputError(f"unknown board '{name}'; {nearest(name, presets)}")


def _presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / "boards").glob("*.yaml"))}
