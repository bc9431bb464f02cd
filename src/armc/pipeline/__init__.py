"""Profiles, and the order of the compiler's stages."""
