"""Rewrites of a TOSA graph for the NPU. None changes an integer."""
