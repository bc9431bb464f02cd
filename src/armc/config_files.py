"""The validating reader for the YAML that people write: profiles and boards."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from armc.errors import InputError

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries the folder inside the package; a checkout has it at the top.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"

Keys = tuple[str | int, ...]


def nearest(name: str, choices: Iterable[str]) -> str:
    """The phrase "did you mean 'x'?" for the closest choice, or all the choices if none is close."""
    spellings = {choice.lower(): choice for choice in choices}
    if matches := difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.5):
        return f"did you mean '{spellings[matches[0]]}'?"
    return f"choose from {', '.join(spellings.values())}" if spellings else "there is none to choose from"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").replace("\N{NO-BREAK SPACE}", " ")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@dataclass(frozen=True)
class Document[T: BaseModel]:
    path: Path
    value: T
    root: yaml.Node | None

    def error(self, keys: Keys, message: str) -> InputError:
        """An error that names the line of the entry that `keys` lead to."""
        return InputError(f"{self.path}:{_line(self.root, keys)}: {message}")


def read_yaml[T: BaseModel](path: Path, model: type[T]) -> Document[T]:
    root, data = _parse(path)
    # A key that is left empty, or whose entries are all commented out, reads as null.
    data = {key: value for key, value in data.items() if value is not None or key not in model.model_fields}
    try:
        return Document(path, model.model_validate(data, extra="forbid"), root)
    except ValidationError as failure:
        # A misspelt key also shows as a missing one, and the misspelling is the cause.
        problem = min(failure.errors(), key=lambda error: (error["type"] != "extra_forbidden", -len(error["loc"])))
    keys = problem["loc"]
    if problem["type"] == "extra_forbidden":
        message = f"unknown key '{keys[-1]}'; {nearest(str(keys[-1]), _valid_keys(model, keys[:-1]))}"
    elif problem["type"] == "missing":
        message = f"the key '{keys[-1]}' is missing"
    else:
        message = f"{'.'.join(map(str, keys))}: {problem['msg'].removeprefix('Value error, ')}"
    raise InputError(f"{path}:{_line(root, keys)}: {message}")


class _UniqueKeyLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


def _parse(path: Path) -> tuple[yaml.Node | None, dict[Any, Any]]:
    try:
        loader = _UniqueKeyLoader(read_text(path))
        root = loader.get_single_node()
        data = loader.construct_document(root) if root else {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path}:1: expected lines of the form 'key: value'")
    return root, data


def _line(node: yaml.Node | None, keys: Keys) -> int:
    """Keys that are not in the file, such as pydantic's labels for union members, are passed over."""
    line = node.start_mark.line if node else 0
    for key in keys:
        if isinstance(node, yaml.MappingNode):
            for name, value in node.value:
                if name.value == str(key):
                    line, node = name.start_mark.line, value
        elif isinstance(node, yaml.SequenceNode) and isinstance(key, int) and key < len(node.value):
            node = node.value[key]
            line = node.start_mark.line
    return line + 1


def _valid_keys(model: type[BaseModel], keys: Keys) -> list[str]:
    fields = _fields(model)
    for key in keys:
        if key in fields:
            fields = _fields(fields[str(key)])
    return list(fields)


def _fields(annotation: Any) -> dict[str, Any]:
    """The keys and types of the models anywhere in a type annotation."""
    if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    return {name: inner for argument in get_args(annotation) for name, inner in _fields(argument).items()}
