"""A compiler from PyTorch to Arm Ethos-U NPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from armc.errors import ArmcError, BudgetError, InputError, UnsupportedError

if TYPE_CHECKING:
    from armc.api import Build, check, compile, explore, load, run, verify
    from armc.pipeline.quantizer import Quantizer
    from armc.qat import prepare_qat

__version__ = "0.2.0"
__all__ = [
    "ArmcError",
    "BudgetError",
    "Build",
    "InputError",
    "Quantizer",
    "UnsupportedError",
    "check",
    "compile",
    "explore",
    "load",
    "prepare_qat",
    "run",
    "verify",
]
_HOMES = {"prepare_qat": "armc.qat", "Quantizer": "armc.pipeline.quantizer"}


def __getattr__(name: str) -> Any:
    """The API is imported on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'armc' has no attribute '{name}'")
    return getattr(import_module(_HOMES.get(name, "armc.api")), name)


def __dir__() -> list[str]:
    return __all__
