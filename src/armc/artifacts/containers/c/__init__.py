"""C source that calls the Ethos-U core driver and nothing else."""

from types import MappingProxyType

from armc.artifacts import c_text
from armc.artifacts.containers.arena import Arena
from armc.artifacts.containers.c import packages, reader
from armc.artifacts.containers.c.source import Source
from armc.artifacts.containers.execution import carrying
from armc.artifacts.containers.interface import Artifact, Container, Contents, Files, Written
from armc.artifacts.description import Description, sha256
from armc.artifacts.tensors import initial_state


class CSource(Container):
    name = "c"
    title = "C source from armc"
    suffixes = (".c", ".h")
    feature_scales = True
    keeps_state = True
    camera_firmware = True
    is_source = True
    packages = MappingProxyType({"cmake": packages.cmake_library, "zephyr": packages.zephyr_module})

    def write(self, contents: Contents) -> Written:
        initial = [initial_state(spec) for spec in contents.manifest.state]
        source = Source(Arena.of(contents), initial, contents.vectors)
        files = source.files(contents.name, contents.manifest)
        return Written(files, source.flash, source.arena.scratch, source.planned, source.runtime)

    def recognizes(self, data: bytes) -> bool:
        return data.startswith(f"/* {c_text.NOTICE} */".encode())

    def read(self, files: Files) -> Artifact:
        name, source = reader.read(files[".c"], files[".h"])
        arena = source.arena
        method = arena.describe(name, len(source.initial), source.planned, source.runtime)
        description = Description(
            container=self.name, size=source.flash, sha256=sha256(*files.values()), methods=[method]
        )
        return Artifact(
            description, [arena.program], lambda npus: carrying(arena.step(*npus), source.initial), source.vectors
        )
