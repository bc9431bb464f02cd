"""Ethos-U targets and limits, NPU rewrites, and Vela."""
