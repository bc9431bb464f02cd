"""Which samples a search learns from, and which judge it."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Graph

from armc.measure.calibration import Calibration, batch_size

FEWEST_HELD_OUT = 8  # on which a loss is accepted
_MOST_HELD_OUT = 1000  # a tenth of a point each
_FEWEST_JUDGED = 32
_SEARCHED = 64, 512  # every candidate is quantized on these, so a large model gets few


class _Thorough(Calibration):
    def judged(self, graph: Graph) -> Sequence[int]:
        """More for a large model: the error of a cut varies more from sample to sample than that of rounding."""
        usual = super().judged(graph)
        return usual if len(usual) >= _FEWEST_JUDGED else _some(self.held_out, _FEWEST_JUDGED)


class Split(NamedTuple):
    training: Calibration
    searching: Calibration  # with fewer fitted samples


def split(calibration: Calibration, graph: Graph) -> Split:
    """A quarter is held out, which of many samples is more than quantizing alone holds out."""
    held_out = set(calibration.held_out)
    wanted = min((len(calibration.fitted) + len(held_out)) // 4, _MOST_HELD_OUT) if held_out else 0
    held_out.update(_some(calibration.ordinary, max(wanted - len(held_out), 0)))
    fitted = [index for index in calibration.fitted if index not in held_out]
    training = replace(_Thorough(**vars(calibration)), fitted=fitted, held_out=sorted(held_out))
    count = min(max(8 * batch_size(graph), _SEARCHED[0]), _SEARCHED[1])
    return Split(training, replace(training, fitted=sorted({*training.spread(count), *training.rare})))


def _some(indices: Sequence[int], most: int) -> list[int]:
    return sorted(random.Random(0).sample(indices, min(most, len(indices))))
