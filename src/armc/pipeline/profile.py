"""Profiles: the passes that each stage runs, their options, and how to quantize."""

import os
import pkgutil
import runpy
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, PositiveFloat, TypeAdapter, ValidationError

from armc.artifacts.compression import Recipe
from armc.config_files import CONFIGS, Document, Keys, nearest, read_yaml
from armc.errors import InputError
from armc.pipeline.catalog import builtin_passes
from armc.registry import STAGES, Pass, Stage, pass_name

if TYPE_CHECKING:
    from armc.artifacts.manifest import Manifest


class Quantization(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    activations: Literal[8, 16] = 8
    precision: dict[str, Literal[8, 16]] = {}  # by glob pattern of module paths
    min_sqnr: float | None = None
    wide_tensors: list[str] | None = None
    coarseness: PositiveFloat | None = None


class ProfileFile(BaseModel):
    format: Literal[1] = 1
    extends: str | None = None
    stages: dict[str, list[str]] = {}
    add: dict[str, list[str]] = {}
    disable: list[str] = []
    options: dict[str, dict[str, Any]] = {}
    quantization: Quantization = Quantization()
    cpu: list[str] = []
    compression: Recipe | None = None


@dataclass(frozen=True)
class Entry:
    """One pass of a profile. Its module is imported on first use."""

    name: str
    source: str | Path  # a module's name, or a Python file
    function: str
    defaults: dict[str, Any]

    @cached_property
    def declared(self) -> Any:
        if isinstance(self.source, Path):
            return runpy.run_path(str(self.source)).get(self.function)
        return pkgutil.resolve_name(f"{self.source}:{self.function}")

    def spelling(self, folder: Path) -> str:
        """How a profile in `folder` names this pass."""
        if self.name in builtin_passes():
            return self.name
        source = os.path.relpath(self.source, folder) if isinstance(self.source, Path) else self.source
        return f"{source}:{self.function}"


@dataclass(frozen=True)
class Profile:
    name: str = ""
    stages: dict[str, list[Entry]] = field(default_factory=lambda: {stage: [] for stage in STAGES})
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    quantization: Quantization = field(default_factory=Quantization)
    cpu: tuple[str, ...] = ()  # glob patterns of the modules that stay on the CPU
    files: tuple[Path, ...] = ()  # its own file and those that it extends
    compression: Recipe | None = None

    def passes(self, stage: Stage) -> list[Pass]:
        return [entry.declared.with_options(self.options.get(entry.name, {})) for entry in self.stages[stage]]

    def entries(self) -> dict[str, Entry]:
        return {entry.name: entry for entries in self.stages.values() for entry in entries}


def builtin_profiles() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("*.yaml"))


def load_profile(name_or_path: str | Path, default: str = "tosa-int") -> Profile:
    """Read a built-in profile or a file. One that has neither `extends` nor `stages` extends `default`."""
    path = _locate(str(name_or_path), Path())
    if path is None:
        raise InputError(_no_such_profile(str(name_or_path)))
    return _read(path, default, ())


def saved_profile(profile: Profile, manifest: Manifest, folder: Path = Path()) -> str:
    """The YAML, for a file in `folder`, that extends nothing and repeats the precision choices of a build."""
    quantization = profile.quantization.model_dump(exclude_defaults=True)
    if manifest.quantization and not manifest.cpu_ops and not manifest.compression:
        # Each partition has its own, which a profile cannot hold, and a recipe finds them again.
        quantization |= manifest.quantization.model_dump(include={"wide_tensors", "coarseness"}, exclude_none=True)
    stages = {stage: [entry.spelling(folder) for entry in entries] for stage, entries in profile.stages.items()}
    options = {name: values for name, values in profile.options.items() if name in profile.entries()}
    content = {"format": 1, "stages": stages, "options": options, "quantization": quantization}
    if profile.cpu:
        content["cpu"] = list(profile.cpu)
    if manifest.compression:
        content["compression"] = manifest.compression.recipe.model_dump(mode="json", exclude_defaults=True)
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def _locate(name: str, folder: Path) -> Path | None:
    if name.lower() in builtin_profiles():
        return CONFIGS / f"{name.lower()}.yaml"
    return folder / name if os.path.isfile(folder / name) else None


def _no_such_profile(name: str) -> str:
    return f"'{name}' is neither a file nor a built-in profile; {nearest(name, builtin_profiles())}"


@cache
def _builtin_document(path: Path) -> Document[ProfileFile]:
    return read_yaml(path, ProfileFile)


def _read(path: Path, default: str, extended_by: tuple[Path, ...]) -> Profile:
    document = _builtin_document(path) if path.parent == CONFIGS else read_yaml(path, ProfileFile)
    if document.root is None:
        raise document.error((), "the profile is empty; leave out --profile to use the target's own")
    file = document.value
    base = _base(document, default, (*extended_by, path.resolve()))
    stages = base.stages | _listed(document, "stages", file.stages)
    for stage, added in _listed(document, "add", file.add).items():
        stages[stage] = [*stages[stage], *added]

    known = {name: info.options for name, info in builtin_passes().items()}
    known |= {entry.name: entry.defaults for entries in stages.values() for entry in entries}
    for index, name in enumerate(file.disable):
        _require(document, ("disable", index), "pass", name, known)
    for stage, entries in stages.items():
        stages[stage] = list({entry.name: entry for entry in entries if entry.name not in file.disable}.values())
    options = dict(base.options)
    for name in file.options:
        _require(document, ("options", name), "pass", name, known)
        options[name] = options.get(name, {}) | _checked_options(document, name, known[name])

    quantization = base.quantization.model_copy(update=file.quantization.model_dump(exclude_unset=True))
    compression = file.compression if "compression" in file.model_fields_set else base.compression
    return Profile(path.stem, stages, options, quantization, (*base.cpu, *file.cpu), (path, *base.files), compression)


def _base(document: Document[ProfileFile], default: str, visited: tuple[Path, ...]) -> Profile:
    if document.value.stages and not document.value.extends:
        return Profile()
    name = document.value.extends or default
    path = _locate(name, document.path.parent)
    if path is None:
        raise document.error(("extends",), _no_such_profile(name))
    if path.resolve() in visited:
        raise document.error(("extends",), f"extending '{name}' leads back to this profile")
    return _read(path, default, visited)


def _require(document: Document[ProfileFile], keys: Keys, kind: str, name: str, choices: Any) -> None:
    if name not in choices:
        raise document.error(keys, f"unknown {kind} '{name}'; {nearest(name, choices)}")


def _listed(document: Document[ProfileFile], key: str, stages: dict[str, list[str]]) -> dict[str, list[Entry]]:
    for stage in stages:
        _require(document, (key, stage), "stage", stage, STAGES)
    return {
        stage: [_entry(document, (key, stage, index), name, stage) for index, name in enumerate(names)]
        for stage, names in stages.items()
    }


def _entry(document: Document[ProfileFile], keys: Keys, name: str, stage: str) -> Entry:
    if ":" in name:
        entry = _user_entry(document, keys, name)
        declared_stage = entry.declared.stage
    else:
        _require(document, keys, "pass", name, builtin_passes())
        info = builtin_passes()[name]
        entry, declared_stage = Entry(name, info.module, info.function, info.options), info.stage
    if declared_stage != stage:
        raise document.error(keys, f"'{name}' belongs to the stage '{declared_stage}', not '{stage}'")
    return entry


def _user_entry(document: Document[ProfileFile], keys: Keys, name: str) -> Entry:
    module, _, function = name.rpartition(":")
    source = (document.path.parent / module).resolve() if module.endswith(".py") else module
    entry = Entry(pass_name(function), source, function, {})
    if entry.name in builtin_passes():
        raise document.error(keys, f"a built-in pass is called '{entry.name}' too; rename the function")
    try:
        declared = entry.declared
    except Exception as error:
        raise document.error(keys, f"cannot import '{name}': {type(error).__name__}: {error}") from error
    if not isinstance(declared, Pass):
        raise document.error(keys, f"{module} has no function '{function}' under @decomposes or @rewrites")
    if not declared.traced:
        entry.defaults.update(declared.function.__kwdefaults__ or {})
    return entry


def _checked_options(document: Document[ProfileFile], name: str, defaults: dict[str, Any]) -> dict[str, Any]:
    checked = {}
    for key, value in document.value.options[name].items():
        _require(document, ("options", name, key), "option", key, defaults)
        kind: Any = Any if defaults[key] is None else type(defaults[key])
        try:
            checked[key] = TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise document.error(("options", name, key), f"{name}.{key}: {error.errors()[0]['msg']}") from None
    return checked
