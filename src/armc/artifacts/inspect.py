"""Opens a compiled file from its bytes alone, whichever compiler wrote it."""

from pathlib import Path

from armc.artifacts.build import read_file
from armc.artifacts.containers import container_holding, container_of
from armc.artifacts.containers.interface import Artifact
from armc.artifacts.description import Description
from armc.errors import InputError


def describe(data: bytes) -> Description:
    container = container_holding(data)
    if len(container.suffixes) > 1:
        raise InputError(f"{container.title} is several files; give the name of one")
    return container.read({container.suffixes[0]: data}).description


def open_artifact(path: Path) -> Artifact:
    data = read_file(path)
    try:
        container = container_of(path)
        if container and len(container.suffixes) > 1:
            return container.read({suffix: read_file(path.with_suffix(suffix)) for suffix in container.suffixes})
        container = container_holding(data)
        return container.read({container.suffixes[0]: data})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def has_manifest(path: Path) -> bool:
    """Another compiler's file may have a .json of its own beside it."""
    if path.suffix.lower() in (".json", ".tosa"):
        return True
    return path.is_file() and path.with_suffix(".json").is_file() and b'"armc"' in read_file(path.with_suffix(".json"))
