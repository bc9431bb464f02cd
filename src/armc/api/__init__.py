"""The Python API, which the command line calls too. Bad options are refused before torch is imported."""

from armc.api.compiling import check, compile
from armc.api.running import load, run, verify
from armc.artifacts.build import Build

__all__ = ["Build", "check", "compile", "load", "run", "verify"]
