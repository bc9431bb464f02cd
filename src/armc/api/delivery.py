"""Which container a compile writes, and which files go with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from armc.artifacts.build import Build, output_paths
from armc.artifacts.containers import DEFAULT, choose_container
from armc.artifacts.containers.interface import Container
from armc.artifacts.header import c_header
from armc.artifacts.tensors import model_shape
from armc.backends.ethos_u.targets import Target
from armc.config_files import nearest
from armc.errors import InputError
from armc.pipeline.settings import Settings

if TYPE_CHECKING:
    import torch

Io = Literal["native", "float", "pixels"]


@dataclass(frozen=True)
class Delivery:
    container: Container
    has_npu: bool  # plain TOSA targets write no container
    output: Path | None
    header: Path | None
    packages: dict[Path, bytes]
    test_vectors: bool

    @classmethod
    def choose(
        cls,
        target: Target,
        name: str | None,
        output: Path | None,
        header: Path | None,
        packages: Sequence[str],
        test_vectors: bool,
    ) -> Self:
        container = choose_container(name, output, target.container)
        if target.family is None and container.name != DEFAULT:
            raise InputError(f"{container.title} needs an Ethos-U target, and {target.name} is not one")
        if header and container.is_source:
            raise InputError(f"{container.title} has its own header; leave out --header, or add -o model.{DEFAULT}")
        if test_vectors and not (header or container.is_source):
            raise InputError("test vectors go into the header; add --header model.h")
        files: dict[Path, bytes] = {}
        for kind in packages:
            if not container.packages or output is None:
                raise InputError("--package writes the files that build C source; add -o model.c")
            if kind not in container.packages:
                raise InputError(f"unknown package '{kind}'; {nearest(kind, container.packages)}")
            files |= container.packages[kind](output)
        return cls(container, target.family is not None, output, header, files, test_vectors)

    def refuse_cpu_work(self, settings: Settings) -> None:
        if self.container.cpu_kernels:
            return
        if settings.io == "float":
            raise InputError(
                f"{self.no_cpu_kernels('--io float')} Or leave it out: the header has helpers that convert."
            )
        if settings.profile.cpu:
            raise InputError(self.no_cpu_kernels("The profile's `cpu`"))

    def no_cpu_kernels(self, feature: str) -> str:
        return f"{feature} needs CPU kernels, which {self.container.title} cannot hold. Use -o model.{DEFAULT}."

    def destinations(self) -> list[Path]:
        own = output_paths(self.output, self.container if self.has_npu else None) if self.output else []
        return [*own, *filter(None, [self.header]), *self.packages]

    def files(self, build: Build, sample: Sequence[torch.Tensor]) -> tuple[Build, dict[Path, bytes]]:
        """With the build as they hold it. `sample` is the input of the test vectors."""
        from armc.pipeline.runner import Runner

        # A streamed build takes the start of the model's own window.
        pairs = zip(sample, build.manifest.inputs, strict=True)
        first_call = (x[tuple(map(slice, model_shape(spec)))].numpy() for x, spec in pairs)
        vectors = Runner(build).vectors(list(first_call)) if self.test_vectors else None
        if self.container.is_source:
            build = build.repacked(self.container, self.output.stem if self.output else "model", vectors)
        files = (build.files(self.output) if self.output else {}) | self.packages
        if self.header:
            files[self.header] = c_header(build, self.header.stem, vectors).encode()
        return build, files
