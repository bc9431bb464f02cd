"""Compares two builds and finds what got worse."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, computed_field

from armc.artifacts.build import Build, read_file
from armc.artifacts.inspect import describe
from armc.artifacts.manifest import Manifest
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
class _Summary:
    costs: dict[tuple[str, str], int] = field(default_factory=dict)  # by name and unit
    sqnr: dict[str, float] = field(default_factory=dict)
    contract: dict[str, object] = field(default_factory=dict)
    setup: dict[str, object] = field(default_factory=dict)


def compare(before: Path, after: Path, tolerance: float = 0.0, sqnr_tolerance: float = 0.0) -> Comparison:
    """A cost regresses if it grows by more than `tolerance` percent, an SQNR if it falls by more than its own in dB.

    If either file is a .pte with no manifest from armc beside it, both are judged by their .pte alone.
    """
    bare = [path for path in (before, after) if not _has_manifest(path)]
    old, new = (
        _from_pte(path, path in bare) if bare else _from_manifest(Build.load(path).manifest) for path in (before, after)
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


def _has_manifest(path: Path) -> bool:
    """Another compiler's .pte may have a .json of its own beside it."""
    if path.suffix.lower() in (".json", ".tosa"):
        return True
    return path.is_file() and path.with_suffix(".json").is_file() and b'"armc"' in read_file(path.with_suffix(".json"))


def _from_manifest(manifest: Manifest) -> _Summary:
    summary = _Summary(sqnr={error.name: error.sqnr for error in manifest.errors})
    if estimate := manifest.estimate:
        summary.costs["cycles", ""] = estimate.cycles
        sizes = {"RAM": estimate.ram, "fast scratch": estimate.fast_scratch, "flash": estimate.flash}
        summary.costs |= {(name, "bytes"): size for name, size in sizes.items()}
    summary.costs |= {("partitions", ""): len(manifest.partitions), ("CPU operators", ""): len(manifest.cpu_ops)}
    summary.setup = manifest.model_dump(include={"armc", "target", "profile", "board", "system_config", "memory_mode"})
    for role, specs in (("input", manifest.inputs), ("output", manifest.outputs)):
        for index, spec in enumerate(specs):
            summary.contract[f"{role} {index}"] = _signature(spec.dtype, spec.shape, "permutation", spec.permutation)
            # Scales move with every calibration, and the header carries them to the firmware.
            details = spec.model_dump(include={"name", "scale", "zero_point"}, exclude_none=True)
            summary.setup |= {f"{role} {index} {key}": value for key, value in details.items()}
    summary.setup |= {f"state {spec.name}": f"{spec.dtype}{spec.shape}" for spec in manifest.state}
    summary.setup |= {f"kernel {kernel}": "linked" for kernel in manifest.kernels}
    summary.setup |= {f"pass {applied.name}": f"{applied.count}x" for applied in manifest.passes}
    return summary


def _from_pte(path: Path, bare: bool) -> _Summary:
    data = read_file(path) if bare else Build.load(path).pte
    try:
        if data is None:
            raise InputError("this build has no .pte to compare")
        description = describe(data)
        if not description.methods:
            raise InputError("the .pte has no method")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    method = next((method for method in description.methods if method.name == "forward"), description.methods[0])
    summary = _Summary()
    summary.costs = {("RAM", "bytes"): method.ram, ("flash", "bytes"): description.size}
    summary.costs |= {("partitions", ""): len(method.delegates), ("kernel calls", ""): method.kernel_calls}
    summary.setup = {"target": next((delegate.target for delegate in method.delegates if delegate.target), "none")}
    summary.setup |= {f"kernel {kernel}": "linked" for kernel in method.kernels}
    for role, tensors in (("input", method.inputs), ("output", method.outputs)):
        for index, tensor in enumerate(tensors):
            signature = _signature(tensor.dtype, tensor.shape, "dim order", tensor.dim_order or [])
            summary.contract[f"{role} {index}"] = signature
    return summary


def _signature(dtype: str, shape: list[int], label: str, order: list[int]) -> str:
    return f"{dtype}{shape}" + ("" if order == sorted(order) else f", {label} {order}")
