"""The operator table. A new operator is one row in the file of its family."""

from . import elementwise, layers, models, movement, reductions, spectral

CASES = [*elementwise.CASES, *layers.CASES, *movement.CASES, *reductions.CASES, *spectral.CASES, *models.CASES]
