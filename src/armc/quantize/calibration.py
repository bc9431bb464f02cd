"""Moved to `armc.measure.calibration`."""

from armc.measure.calibration import Sample, calibration_for  # noqa: F401
