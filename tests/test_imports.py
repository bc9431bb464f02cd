"""Imports point one way."""

import ast
from collections.abc import Iterator
from pathlib import Path

import pytest

import armc

PACKAGE = Path(armc.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in sorted(PACKAGE.rglob("*.py"))
    if path != PACKAGE / "__init__.py"
}
# Each part may import itself and the parts before it.
LAYERS = [
    "errors",
    "registry",
    "config_files",
    "flatbuffer",
    "tosa",
    "passes",
    "frontend",
    "lowering",
    "quantize",
    "backends",
    "artifacts",
    "report",
    "pipeline",
    "qat",
    "api",
    "cli",
]
BACKEND_NEUTRAL = {"frontend": {"errors", "config_files"}, "passes": {"errors", "registry"}}


def imports(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path}:{node.lineno} is a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted({name.partition(".")[0] for name in MODULES}))
def test_a_part_imports_only_the_parts_below_it(part):
    allowed = BACKEND_NEUTRAL.get(part, set(LAYERS[: LAYERS.index(part)])) | {part, "__version__"}
    upward = [
        f"{module} imports {name}"
        for module, path in MODULES.items()
        if module.partition(".")[0] == part
        for name in imports(path)
        if name.startswith("armc.") and name.split(".")[1] not in allowed
    ]
    assert not upward


def test_nothing_imports_executorchs_arm_backend():
    names = {name for path in MODULES.values() for name in imports(path)}
    assert not [name for name in names if name.startswith("executorch.backends.arm")]
