"""Which samples a search learns from, and which judge it."""

import random
from dataclasses import replace
from typing import NamedTuple

from armc.measure.calibration import Calibration

_MOST_HELD_OUT = 1000  # a tenth of a point each
_MOST_SEARCHED = 512  # every candidate is quantized on these


class Split(NamedTuple):
    training: Calibration
    searching: Calibration  # with fewer fitted samples


def split(calibration: Calibration) -> Split:
    """A quarter is held out, which of many samples is more than quantizing alone holds out."""
    ordinary, held_out = calibration.ordinary, set(calibration.held_out)
    wanted = min((len(calibration.fitted) + len(held_out)) // 4, _MOST_HELD_OUT) if held_out else 0
    held_out.update(random.Random(0).sample(ordinary, max(wanted - len(held_out), 0)))
    fitted = [index for index in calibration.fitted if index not in held_out]
    training = replace(calibration, fitted=fitted, held_out=sorted(held_out))
    return Split(training, replace(training, fitted=sorted({*training.spread(_MOST_SEARCHED), *training.rare})))
