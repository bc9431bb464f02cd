"""The names that the docs promise, and the peer's that the product must not use."""

from importlib import import_module
from pathlib import Path

import pytest

import armc

DOCUMENTED = {
    "armc": armc.__all__,
    "armc.registry": ["decomposes", "rewrites"],
    "armc.errors": ["CannotLowerError"],
    "armc.passes.graph": ["arguments", "aten", "is_constant"],
    "armc.tosa.builder": ["Builder"],
    "armc.artifacts.build": ["Build"],
    "armc.artifacts.tensors": ["encode", "decode"],
    "armc.artifacts.manifest": ["Manifest"],
    "armc.artifacts.diff": ["compare"],
}


@pytest.mark.parametrize("module", DOCUMENTED)
def test_documented_names_stay(module):
    assert set(DOCUMENTED[module]) <= set(dir(import_module(module)))


def test_nothing_imports_executorchs_arm_backend():
    sources = Path(armc.__file__).parent.rglob("*.py")
    assert not [path for path in sources if "executorch.backends.arm" in path.read_text(encoding="utf-8")]
