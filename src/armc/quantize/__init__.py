"""Calibration, precision, weight rounding, and the PT2E quantizer."""
