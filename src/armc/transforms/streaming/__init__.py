"""Turns a causal model into one that takes a few new positions a call, and keeps the rest as state."""
