"""Compares two builds and finds what got worse."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, computed_field

from armc.artifacts.build import Build
from armc.artifacts.containers import container_named
from armc.artifacts.description import Description
from armc.artifacts.inspect import has_manifest, open_artifact
from armc.artifacts.manifest import Manifest
from armc.artifacts.tensors import describe_values
from armc.errors import InputError


class Figure(BaseModel):
    name: str
    unit: str  # "", "bytes" or "dB"
    before: int | float
    after: int | float
    regression: bool


class Change(BaseModel):
    name: str
    before: str
    after: str
    regression: bool  # firmware written for the first build would be wrong for the second


class Comparison(BaseModel):
    figures: list[Figure]
    changes: list[Change]
    notes: list[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def regressions(self) -> list[str]:
        rows: list[Figure | Change] = [*self.figures, *self.changes]
        return [row.name for row in rows if row.regression]


@dataclass
class _Values:
    """Compared in full, and shown in brief."""

    values: Any
    style: str

    def __str__(self) -> str:
        return describe_values(self.values, self.style)


@dataclass
class _Summary:
    costs: dict[tuple[str, str], int] = field(default_factory=dict)  # by name and unit
    sqnr: dict[str, float] = field(default_factory=dict)
    contract: dict[str, object] = field(default_factory=dict)
    setup: dict[str, object] = field(default_factory=dict)


def compare(before: Path, after: Path, tolerance: float = 0.0, sqnr_tolerance: float = 0.0) -> Comparison:
    """A cost regresses if it grows by more than `tolerance` percent, an SQNR if it falls by more than its own in dB.

    If either file has no manifest from armc beside it, both are judged by their containers alone.
    """
    bare = [path for path in (before, after) if not has_manifest(path)]
    old, new = (
        _from_file(_describe(path)) if bare else _from_manifest(Build.load(path).manifest) for path in (before, after)
    )
    figures = [
        Figure(name=name, unit=unit, before=a, after=b, regression=b > a * (1 + tolerance / 100))
        for (name, unit), a in old.costs.items()
        if (b := new.costs.get((name, unit))) is not None
    ]
    figures += [
        Figure(name=f"{name} SQNR", unit="dB", before=db, after=now, regression=now < db - sqnr_tolerance)
        for name, db in old.sqnr.items()
        if (now := new.sqnr.get(name)) is not None
    ]
    changes = [
        Change(name=name, before=str(a.get(name, "none")), after=str(b.get(name, "none")), regression=breaks)
        for a, b, breaks in ((old.contract, new.contract, True), (old.setup, new.setup, False))
        for name in a | b
        if a.get(name) != b.get(name)
    ]
    notes = [f"{path} has no manifest, so cycles, error and scales are not compared" for path in bare]
    return Comparison(figures=figures, changes=changes, notes=notes)


def _from_manifest(manifest: Manifest) -> _Summary:
    summary = _Summary(sqnr={error.name: error.sqnr for error in manifest.errors if error.sqnr is not None})
    if estimate := manifest.estimate:
        summary.costs["cycles", ""] = estimate.cycles
        sizes = {"RAM": estimate.ram, "fast scratch": estimate.fast_scratch, "flash": estimate.flash}
        summary.costs |= {(name, "bytes"): size for name, size in sizes.items()}
    summary.costs |= {("partitions", ""): len(manifest.partitions), ("CPU operators", ""): len(manifest.cpu_ops)}
    summary.setup = manifest.model_dump(include={"armc", "target", "profile", "board", "system_config", "memory_mode"})
    for role, specs in (("input", manifest.inputs), ("output", manifest.outputs)):
        for index, spec in enumerate(specs):
            summary.contract[f"{role} {index}"] = _signature(spec.dtype, spec.shape, "permutation", spec.permutation)
            if spec.per_feature and not manifest.takes_pixels(spec):
                summary.contract[f"{role} {index}"] = f"{summary.contract[f'{role} {index}']}, a scale for each feature"
            # Scales move with every calibration, and the header carries them to the firmware.
            summary.setup[f"{role} {index} name"] = spec.name
            if spec.scale is not None:
                summary.setup[f"{role} {index} scale"] = _Values(spec.scale, ".6g")
                summary.setup[f"{role} {index} zero_point"] = _Values(spec.zero_point, ".10g")
    for index, spec in enumerate(manifest.inputs):
        if manifest.takes_pixels(spec):
            summary.contract[f"input {index} values"] = "pixel - 128"
    for picture in manifest.pictures:
        summary.setup |= {
            f"{picture.input} {key}": value for key, value in picture.model_dump(exclude={"input"}).items()
        }
    if manifest.sha256:
        summary.setup["container"] = container_named(manifest.container).name
    summary.setup |= {f"state {spec.name}": f"{spec.dtype}{spec.shape}" for spec in manifest.state}
    summary.setup |= {f"kernel {kernel}": "linked" for kernel in manifest.kernels}
    summary.setup |= {f"pass {applied.name}": f"{applied.count}x" for applied in manifest.passes}
    return summary


def _describe(path: Path) -> Description:
    if not has_manifest(path):
        return open_artifact(path).description
    build = Build.load(path)
    if build.container is None:
        raise InputError(f"{path}: this build has no .pte to compare")
    return build.read().description


def _from_file(description: Description) -> _Summary:
    method = description.main
    summary = _Summary()
    summary.costs = {("RAM", "bytes"): method.ram, ("flash", "bytes"): description.size}
    summary.costs |= {("partitions", ""): len(method.delegates), ("kernel calls", ""): method.kernel_calls}
    summary.setup = {"target": next((delegate.target for delegate in method.delegates if delegate.target), "none")}
    summary.setup["container"] = description.container
    summary.setup |= {f"kernel {kernel}": "linked" for kernel in method.kernels}
    for role, tensors in (("input", method.inputs), ("output", method.outputs)):
        for index, tensor in enumerate(tensors):
            signature = _signature(tensor.dtype, tensor.shape, "dim order", tensor.dim_order or [])
            summary.contract[f"{role} {index}"] = signature
    return summary


def _signature(dtype: str, shape: list[int], label: str, order: list[int]) -> str:
    return f"{dtype}{shape}" + ("" if order == sorted(order) else f", {label} {order}")
