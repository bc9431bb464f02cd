"""The built-in passes, read from the sources so that listing them imports no torch."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from armc.errors import ArmcError
from armc.registry import Stage, pass_name

_PACKAGE = Path(__file__).resolve().parents[1]
_DECORATORS = ("rewrites", "decomposes", "transforms", "adapts", "policy")
# From the decorator to the end of the docstring. Parsing the bodies too would take five times as long.
_HEADER = re.compile(rf'^@(?:{"|".join(_DECORATORS)})\(.*?^def .*?:(?:  #[^\n]*)?\n(?:    """.*?"""\n)?', re.M | re.S)


@dataclass(frozen=True)
class PassInfo:
    name: str
    stage: Stage
    summary: str  # before -> after
    options: dict[str, Any]  # each with its default
    module: str
    function: str


@cache
def builtin_passes() -> dict[str, PassInfo]:
    passes: dict[str, PassInfo] = {}
    for path in sorted(_PACKAGE.rglob("*.py")):
        for info in _declared_in(path):
            if info.name in passes:
                raise ArmcError(f"the pass {info.name} is declared in {passes[info.name].module} and {info.module}")
            passes[info.name] = info
    return passes


def _declared_in(path: Path) -> Iterator[PassInfo]:
    source = path.read_text(encoding="utf-8")
    if not any(f"\n@{name}(" in source for name in _DECORATORS):
        return
    source = "".join(f"{header}    pass\n" for header in _HEADER.findall(source))
    module = ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for function in (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)):
        summary = (ast.get_docstring(function) or "").partition("\n")[0]
        match function.decorator_list:
            case [ast.Call(func=ast.Name("rewrites"), args=[stage, *_]), *_]:
                options = _options(function.args)
                yield PassInfo(
                    pass_name(function.name), ast.literal_eval(stage), summary, options, module, function.name
                )
            case [ast.Call(func=ast.Name("transforms" | "adapts" | "policy")), *_]:
                options = _options(function.args)
                yield PassInfo(pass_name(function.name), "quantize", summary, options, module, function.name)
            case [ast.Call(func=ast.Name("decomposes")), *_]:
                yield PassInfo(pass_name(function.name), "aten", summary, {}, module, function.name)


def _options(arguments: ast.arguments) -> dict[str, Any]:
    pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return {argument.arg: ast.literal_eval(default) for argument, default in pairs if default}
