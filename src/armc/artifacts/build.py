"""A finished compile: the container's files, the TOSA graphs and the manifest."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from armc.artifacts.containers import container_named, container_of
from armc.artifacts.containers.interface import (
    SCRATCH_REGION,
    Artifact,
    Container,
    Contents,
    Files,
    NpuProgram,
    Vectors,
)
from armc.artifacts.description import sha256
from armc.artifacts.manifest import Estimate, Manifest, TensorSpec
from armc.artifacts.output import write_together
from armc.artifacts.tensors import PIXEL_ZERO_POINT, align, byte_count, encode, model_shape
from armc.backends.ethos_u.vela import Compiled, Placement
from armc.errors import ArmcError, InputError

_BESIDE = (".json", ".tosa")
_SOURCE_SUFFIXES = (".cc", ".cpp", ".cxx", ".hpp")


@dataclass(frozen=True)
class Build:
    manifest: Manifest
    artifact: Files = field(repr=False)  # by suffix; empty for the plain TOSA targets
    tosa: list[bytes] = field(repr=False)  # one per partition

    @property
    def container(self) -> Container | None:
        return container_named(self.manifest.container) if self.artifact else None

    @property
    def pte(self) -> bytes | None:
        return self.artifact.get(".pte")

    def read(self) -> Artifact:
        """What the container's files hold, with the fast scratch that the manifest tells the firmware to give."""
        artifact, estimate = container_named(self.manifest.container).read(self.artifact), self.manifest.estimate
        assert estimate is not None
        programs = [replace(program, fast_scratch=estimate.fast_scratch) for program in artifact.programs]
        return replace(artifact, programs=programs)

    def repacked(self, container: Container, name: str = "model", vectors: Vectors | None = None) -> Build:
        """The same NPU programs, in another container or under another name."""
        manifest, artifact = self.manifest, self.read()
        again = f"compile again with container='{container.name}'"
        if manifest.kernels:
            raise InputError(f"this build has CPU kernels, which {container.title} cannot hold; {again}")
        if (
            container is not self.container
            and container.camera_firmware
            and manifest.pictures
            and manifest.io != "pixels"
        ):
            raise InputError(f"this build takes a normalised picture, and camera firmware gives pixels; {again}")
        contents = Contents(manifest, artifact.programs, name=name, vectors=vectors or artifact.vectors)
        return _pack(container, contents, self.tosa)

    def named(self, path: str | Path) -> Build:
        """The build as it is saved as `path`, whose suffix may name another container."""
        path, build = Path(path), self
        if self.container:
            container = container_of(path) or self.container
            if container is not self.container or container.is_source:
                build = self.repacked(container, path.stem)
        manifest = build.manifest.model_copy(deep=True)
        for partition, tosa in zip(manifest.partitions, _tosa_paths(path, len(self.tosa)), strict=True):
            partition.tosa = tosa.name.encode(errors="replace").decode()
        manifest.checksum = _checksum(json.loads(manifest.model_dump_json()))
        return replace(build, manifest=manifest)

    def manifest_for(self, path: str | Path) -> Manifest:
        """The manifest as it is saved beside `path`."""
        return self.named(path).manifest

    def paths(self, path: str | Path) -> list[Path]:
        return output_paths(Path(path), self.container, len(self.tosa))

    def siblings(self, path: Path) -> list[Path]:
        """Where the build's files are, given any one of them."""
        return self.paths(path.with_suffix(self.container.suffixes[0]) if self.container else path)

    def files(self, path: str | Path) -> dict[Path, bytes]:
        """`foo.pte` gives foo.pte, foo.tosa (or foo.0.tosa, foo.1.tosa...) and foo.json."""
        build = self.named(path)
        manifest = build.manifest.model_dump_json(indent=2).encode() + b"\n"
        return dict(zip(build.paths(path), [*build.artifact.values(), *build.tosa, manifest], strict=True))

    def save(self, path: str | Path) -> None:
        write_together(self.files(path), protect=())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """From any one of a build's files. The others are found beside it, and must be from the same compile."""
        path = Path(path)
        read_file(path)
        manifest_path = path.with_suffix(".json")
        if not manifest_path.exists():
            raise InputError(f"{path} has no manifest beside it; keep {manifest_path.name} and the .tosa with it")
        manifest = _read_manifest(manifest_path)

        def belonging(files: Sequence[Path], expected: str | None) -> list[bytes]:
            contents = list(map(read_file, files))
            if sha256(*contents) != expected:
                names = " or ".join(map(str, files))
                raise InputError(f"{names} does not belong to {manifest_path}: it is damaged or from another compile")
            return contents

        artifact, suffixes = {}, container_named(manifest.container).suffixes
        names_main_file = path.suffix.lower() not in (*_BESIDE, *suffixes[1:])
        if names_main_file or manifest.sha256:
            files = [path if names_main_file else path.with_suffix(suffixes[0]), *map(path.with_suffix, suffixes[1:])]
            artifact = dict(zip(suffixes, belonging(files, manifest.sha256), strict=True))
        graphs = zip(_tosa_paths(path, len(manifest.partitions)), manifest.partitions, strict=True)
        return cls(manifest, artifact, [belonging([file], partition.sha256)[0] for file, partition in graphs])


def output_paths(path: Path, container: Container | None, partitions: int = 1) -> list[Path]:
    """The files of a build that is saved as `path`."""
    beside = [*_tosa_paths(path, partitions), path.with_suffix(".json")]
    if container is None:
        return beside
    main, *others = container.suffixes
    if path.suffix.lower() in (*_BESIDE, *others):
        raise InputError(f"{path} is the name of a file that goes beside the {main}; use -o {path.with_suffix(main)}")
    if path.suffix.lower() in _SOURCE_SUFFIXES or (container.is_source and path.suffix != main):
        raise InputError(f"armc writes source as C, which is valid C++ too; use -o {path.with_suffix('.c')}")
    return [path, *map(path.with_suffix, others), *beside]


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def package(manifest: Manifest, tosa: bytes, compiled: Compiled | None) -> Build:
    """For a model that is one partition."""
    if compiled is not None:
        return package_parts(manifest, [tosa], [compiled])
    _check_pixels(manifest)
    manifest = manifest.completed(container=None)
    manifest.partitions[0].sha256 = sha256(tosa)
    return Build(manifest, {}, [tosa])


def package_parts(
    manifest: Manifest, graphs: list[bytes], results: Sequence[Compiled], cpu_parts: Sequence[Any] = ()
) -> Build:
    """Completes the manifest, and writes the container that it names."""
    _check_pixels(manifest)
    manifest = manifest.model_copy(deep=True)
    for partition, tosa, compiled in zip(manifest.partitions, graphs, results, strict=True):
        _check_placements("inputs", compiled.inputs, partition.inputs)
        _check_placements("outputs", compiled.outputs, partition.outputs)
        partition.sha256, partition.vela = sha256(tosa), dict(compiled.scheduler)
    manifest.estimate = Estimate(
        cycles=sum(compiled.cycles for compiled in results),
        clock_hz=results[0].clock_hz if results else 0,
        macs=sum(compiled.macs for compiled in results),
        scratch=0,
        fast_scratch=max((compiled.fast_scratch for compiled in results), default=0),
    )
    contents = Contents(manifest, list(map(NpuProgram.of, results)), cpu_parts)
    return _pack(container_named(manifest.container), contents, graphs)


def _pack(container: Container, contents: Contents, graphs: list[bytes]) -> Build:
    written = container.write(contents)
    manifest = contents.manifest.completed(
        container=container.name, sha256=sha256(*written.files.values()), kernels=list(written.kernels)
    )
    estimate = manifest.estimate
    assert estimate is not None
    estimate.scratch = written.scratch
    estimate.planned = written.planned
    estimate.runtime = written.runtime
    estimate.flash = written.flash
    estimate.ram = align(written.scratch) + estimate.fast_scratch + written.planned + written.runtime
    if manifest.pte_in_sram:
        estimate.ram += written.flash
    return Build(manifest, written.files, graphs)


def _check_pixels(manifest: Manifest) -> None:
    """Camera firmware reads no scale, so anything else than `pixel - 128`, channels last, would be silently wrong."""
    specs = {spec.name: spec for spec in manifest.inputs}
    for picture in manifest.pictures if manifest.io == "pixels" else []:
        spec = specs[picture.input]
        if spec.scale is None:
            raise InputError(f"--io pixels needs {spec.name} to be read by one NPU partition alone; use --io native")
        pixels = np.arange(math.prod(spec.shape)) % 256
        x = np.moveaxis(np.empty(model_shape(spec)), picture.channel_axis, -1)
        x = np.moveaxis((pixels.reshape(x.shape) / 255 - picture.mean) / picture.std, -1, picture.channel_axis)
        is_channels_last = spec.permutation[-1] == picture.channel_axis % len(spec.shape)
        if (
            spec.dtype != "int8"
            or not is_channels_last
            or not np.array_equal(encode(x, spec).ravel(), pixels + PIXEL_ZERO_POINT)
        ):
            raise ArmcError(f"{spec.name} did not come out as pixel - 128, channels last; use --io native")


def _check_placements(role: str, placements: list[Placement], specs: list[TensorSpec]) -> None:
    """Runtimes bind by position and move bytes to and from scratch, so any mismatch would be silent."""
    if len(placements) != len(specs):
        raise ArmcError(f"Vela's result has {len(placements)} {role}, but the graph has {len(specs)}")
    for placement, spec in zip(placements, specs, strict=True):
        if (placement.size, placement.element_size) != (byte_count(spec.dtype, spec.shape), byte_count(spec.dtype, [])):
            raise ArmcError(f"{spec.name} is {spec.dtype}{spec.shape} in the graph, but Vela's result has {placement}")
        if placement.region != SCRATCH_REGION:
            raise ArmcError(f"Vela placed {spec.name} outside the scratch area, where the runtime does not look")


def _tosa_paths(path: Path, count: int) -> list[Path]:
    if path.name in ("", ".."):
        raise InputError(f"{path} is a folder; name a file, such as {path / 'model.pte'}")
    return [path.with_suffix(".tosa" if count == 1 else f".{index}.tosa") for index in range(count)]


def _read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(read_file(path))
        manifest = Manifest.model_validate(fields)
    except ValueError, RecursionError:
        raise InputError(f"{path} is damaged, or not a manifest that this version of armc reads") from None
    if manifest.checksum != _checksum(fields):
        raise InputError(f"{path} was changed after armc wrote it, so it does not belong to the build; compile again")
    return manifest


def _checksum(fields: dict[str, Any]) -> str:
    """Of the values and not the text, so that other spacing or line ends make no difference."""
    canonical = json.loads(json.dumps(fields | {"checksum": ""}), parse_int=float)
    return sha256(json.dumps(canonical, sort_keys=True).encode())
