"""Executes the command streams of the Ethos-U55, U65 and U85. docs/emulator.md gives the evidence for each rule."""

from armc.backends.ethos_u.emulator.errors import DataError, StreamError
from armc.backends.ethos_u.emulator.program import Emulator, Placement, Program, run

__all__ = ["DataError", "Emulator", "Placement", "Program", "StreamError", "run"]
