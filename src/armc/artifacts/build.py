"""A finished compile: the .pte, the TOSA graphs and the manifest, and the files that hold them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from armc.artifacts.containers.pte import file as pte
from armc.artifacts.containers.pte.program import Tensor, align, kernel_scratch, plan_memory, runtime_bytes
from armc.artifacts.containers.pte.runtime import verify
from armc.artifacts.containers.pte.wiring import CpuPart, wire
from armc.artifacts.manifest import Estimate, Manifest, TensorSpec
from armc.artifacts.output import write_together
from armc.backends.ethos_u import blob
from armc.backends.ethos_u.vela import Compiled, Placement
from armc.errors import ArmcError, InputError

_SCRATCH_REGION = 1


@dataclass(frozen=True)
class Build:
    manifest: Manifest
    pte: bytes | None = field(repr=False)  # None for the plain TOSA targets
    tosa: list[bytes] = field(repr=False)  # one per partition

    def manifest_for(self, path: str | Path) -> Manifest:
        """The manifest as it is saved beside `path`."""
        manifest = self.manifest.model_copy(deep=True)
        for partition, tosa in zip(manifest.partitions, _tosa_paths(Path(path), len(self.tosa)), strict=True):
            partition.tosa = tosa.name.encode(errors="replace").decode()
        manifest.checksum = _checksum(json.loads(manifest.model_dump_json()))
        return manifest

    def files(self, path: str | Path) -> dict[Path, bytes]:
        """`foo.pte` gives foo.pte, foo.tosa (or foo.0.tosa, foo.1.tosa...) and foo.json."""
        path = Path(path)
        manifest = self.manifest_for(path).model_dump_json(indent=2).encode() + b"\n"
        contents = [*([] if self.pte is None else [self.pte]), *self.tosa, manifest]
        return dict(zip(output_paths(path, self.pte is not None, len(self.tosa)), contents, strict=True))

    def save(self, path: str | Path) -> None:
        write_together(self.files(path), protect=())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """From any one of a build's files. The others are found beside it, and must be from the same compile."""
        path = Path(path)
        names_pte = path.suffix.lower() not in (".json", ".tosa")
        given = read_file(path)
        manifest_path = path.with_suffix(".json")
        if not manifest_path.exists():
            raise InputError(f"{path} has no manifest beside it; keep {manifest_path.name} and the .tosa with the .pte")
        manifest = _read_manifest(manifest_path)

        def belonging(file: Path, sha256: str | None) -> bytes:
            data = given if file == path else read_file(file)
            if _sha256(data) != sha256:
                raise InputError(f"{file} does not belong to {manifest_path}: it is damaged or from another compile")
            return data

        program = None
        if names_pte or manifest.sha256:
            program = belonging(path if names_pte else path.with_suffix(".pte"), manifest.sha256)
        graphs = zip(_tosa_paths(path, len(manifest.partitions)), manifest.partitions, strict=True)
        return cls(manifest, program, [belonging(file, partition.sha256) for file, partition in graphs])


def output_paths(path: Path, has_pte: bool, partitions: int = 1) -> list[Path]:
    """The files of a build that is saved as `path`."""
    if has_pte and path.suffix.lower() in (".json", ".tosa"):
        raise InputError(f"{path} is the name of a file that goes beside the .pte; use -o {path.with_suffix('.pte')}")
    return [*([path] if has_pte else []), *_tosa_paths(path, partitions), path.with_suffix(".json")]


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def package(manifest: Manifest, tosa: bytes, compiled: Compiled | None) -> Build:
    """For a model that is one partition."""
    if compiled is not None:
        return package_parts(manifest, [tosa], [compiled])
    manifest = manifest.model_copy(deep=True)
    manifest.partitions[0].sha256 = _sha256(tosa)
    return Build(manifest, None, [tosa])


def package_parts(
    manifest: Manifest, graphs: list[bytes], results: Sequence[Compiled], cpu_parts: Sequence[CpuPart] = ()
) -> Build:
    """Completes the manifest, and writes and verifies the .pte."""
    manifest = manifest.model_copy(deep=True)
    for partition, tosa, compiled in zip(manifest.partitions, graphs, results, strict=True):
        _check_placements("inputs", compiled.inputs, partition.inputs)
        _check_placements("outputs", compiled.outputs, partition.outputs)
        partition.sha256, partition.vela = _sha256(tosa), dict(compiled.scheduler)
    program = wire(manifest, *map(blob.pack, results), cpu_parts=cpu_parts)
    data = pte.write(program)
    verify(data)
    (_, planned), runtime = plan_memory(program), runtime_bytes(program)
    scratch = max([kernel_scratch(program), *(compiled.scratch for compiled in results)])
    fast_scratch = max((compiled.fast_scratch for compiled in results), default=0)
    manifest.sha256, manifest.kernels = _sha256(data), program.kernels
    manifest.estimate = Estimate(
        cycles=sum(compiled.cycles for compiled in results),
        clock_hz=results[0].clock_hz if results else 0,
        macs=sum(compiled.macs for compiled in results),
        scratch=scratch,
        fast_scratch=fast_scratch,
        planned=planned,
        runtime=runtime,
        ram=align(scratch) + fast_scratch + planned + runtime + len(data) * manifest.pte_in_sram,
        flash=len(data),
    )
    return Build(manifest, data, graphs)


def _check_placements(role: str, placements: list[Placement], specs: list[TensorSpec]) -> None:
    """The runtime binds by position and copies bytes to and from scratch, so any mismatch would be silent."""
    if len(placements) != len(specs):
        raise ArmcError(f"Vela's result has {len(placements)} {role}, but the graph has {len(specs)}")
    for placement, spec in zip(placements, specs, strict=True):
        size, element_size = Tensor(spec.dtype, tuple(spec.shape)).size, Tensor(spec.dtype, ()).size
        if (placement.size, placement.element_size) != (size, element_size):
            raise ArmcError(f"{spec.name} is {spec.dtype}{spec.shape} in the graph, but Vela's result has {placement}")
        if placement.region != _SCRATCH_REGION:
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
    return _sha256(json.dumps(canonical, sort_keys=True).encode())


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
