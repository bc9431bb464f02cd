"""The forms in which firmware takes a compiled model. Each has a folder, and a place in `CONTAINERS`."""

from pathlib import Path

from armc.artifacts.containers.c import CSource
from armc.artifacts.containers.interface import Container
from armc.artifacts.containers.pte import Pte
from armc.artifacts.containers.tflite import TfLite
from armc.config_files import nearest
from armc.errors import InputError

CONTAINERS: dict[str, Container] = {container.name: container for container in (Pte(), TfLite(), CSource())}
DEFAULT = "pte"


def container_named(name: str | None) -> Container:
    spelling = (name or DEFAULT).lower().removeprefix(".")
    if spelling not in CONTAINERS:
        raise InputError(f"unknown container '{name}'; {nearest(spelling, CONTAINERS)}")
    return CONTAINERS[spelling]


def container_of(path: Path) -> Container | None:
    """The one that a file of this name belongs to."""
    return next((each for each in CONTAINERS.values() if path.suffix.lower() in each.suffixes), None)


def container_holding(data: bytes) -> Container:
    """Whatever the file is called."""
    for container in CONTAINERS.values():
        if container.recognizes(data):
            return container
    raise InputError(f"this is not {' or '.join(container.title for container in CONTAINERS.values())}")


def choose_container(name: str | None, output: Path | None, boards_own: str | None) -> Container:
    """The option and the output's suffix take precedence over the board."""
    by_suffix = container_of(output) if output else None
    if name and by_suffix and by_suffix is not container_named(name):
        raise InputError(f"--container {name} does not write {output}; leave it out, or change -o")
    return by_suffix or container_named(name or boards_own)
