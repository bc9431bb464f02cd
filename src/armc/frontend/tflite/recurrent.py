"""The LSTM operator, which keeps its state in two of its inputs."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.frontend.foreign.operands import check_steps, require
from armc.frontend.foreign.rounding import grid_for, grid_of, rounded
from armc.frontend.tflite.table import activated, reads

# The integer kernel's own formats, Q3.12 before a gate's function and Q0.15 after it.
_BEFORE_GATE, _AFTER_GATE = (grid_for(2**-bits, 0, torch.int16) for bits in (12, 15))


@reads("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(options: Any, x: Tensor, *operands: Any) -> list[Tensor]:
    """Gives all steps, and then the new state."""
    weights, recurrences, peepholes, biases = operands[:4], operands[4:8], operands[8:11], operands[11:15]
    projection, (hidden, cell), norms = operands[15:17], operands[17:19], operands[19:]
    require(all(each is None for each in (*peepholes, *projection, *norms)), "a peephole, projection or layer norm")
    require(weights[0] is not None and not options.diagonalRecurrentTensors, "a coupled gate or a diagonal matrix")
    hidden_grid, cell_grid, shapes = grid_of(hidden), grid_of(cell), (hidden.shape, cell.shape)
    before, after = (functools.partial(rounded, grid=cell_grid and grid) for grid in (_BEFORE_GATE, _AFTER_GATE))
    time = 0 if options.timeMajor else 1
    check_steps(x.shape[time])
    hidden, cell = (state.reshape(-1, len(weights[0])) for state in (hidden, cell))
    from_input = [before(F.linear(x, weight, bias)) for weight, bias in zip(weights, biases, strict=True)]
    steps = []
    for step in range(x.shape[time]):
        write, keep, candidate, read = (
            before(part.select(time, step) + before(F.linear(hidden, weight)))
            for part, weight in zip(from_input, recurrences, strict=True)
        )
        kept = rounded(after(keep.sigmoid()) * cell, cell_grid)
        cell = kept + rounded(after(write.sigmoid()) * after(activated(options, candidate)), cell_grid)
        cell = rounded(cell.clamp(-options.cellClip, options.cellClip) if options.cellClip else cell, cell_grid)
        hidden = rounded(after(read.sigmoid()) * after(activated(options, cell)), hidden_grid)
        steps.append(hidden)
    return [torch.stack(steps, time), hidden.reshape(shapes[0]), cell.reshape(shapes[1])]
