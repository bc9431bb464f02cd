"""The Python API, which the command line calls too. Bad options are refused before torch is imported."""

from armc.api.compiling import check, compile
from armc.api.exploring import explore
from armc.api.running import load, run, verify
from armc.artifacts.build import Build

__all__ = ["Build", "check", "compile", "explore", "load", "run", "verify"]
