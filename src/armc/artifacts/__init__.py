"""The files that a build consists of."""
