"""Running a container's contents on this computer. Every tensor is a stored one, with samples along a first axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

Step = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


@dataclass
class Executable:
    step: Step
    has_state: bool = False  # then it takes one sample at a time
    state: list[np.ndarray] = field(default_factory=list)  # what it passes to `step` after the inputs

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = self.step([*inputs, *self.state])
        count = len(results) - len(self.state)
        self.state = results[count:]
        return results[:count]


def carrying(step: Step, initial: Sequence[np.ndarray]) -> Executable:
    """For a step whose last outputs are its last inputs of the next call."""
    return Executable(step, has_state=bool(initial), state=[x[None] for x in initial])


def sample_count(inputs: Sequence[np.ndarray]) -> int:
    return len(inputs[0]) if inputs else 1


def typed(result: np.ndarray, dtype: str, shape: Sequence[int], count: int) -> np.ndarray:
    """An NPU gives bytes, and just one sample if it reads no input."""
    rows = np.ascontiguousarray(result).reshape(len(result), -1).view(dtype)
    return np.broadcast_to(rows.reshape(len(result), *shape), (count, *shape))
