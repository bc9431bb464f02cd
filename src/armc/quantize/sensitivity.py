"""Moved to `armc.measure.sensitivity`."""

from armc.measure.sensitivity import parts_of  # noqa: F401
