"""Finds accesses whose result on the NPU would depend on timing, which running one operation at a time would hide."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from armc.backends.ethos_u.emulator.errors import StreamError
from armc.backends.ethos_u.emulator.memory import Block

KERNELS_IN_FLIGHT = 2
DMAS_IN_FLIGHT = {"u55": 1, "u65": 2, "u85": 4}


def overlap(these: Iterable[Block], those: Iterable[Block]) -> bool:
    """Whether any byte is in both."""
    for a, b in product(these, those):
        if a.region == b.region and a.low < b.high and b.low < a.high:
            low = min(a.low, b.low)
            marks = np.zeros(max(a.high, b.high) - low, bool)
            _bytes_of(a, marks, low)[...] = True
            if _bytes_of(b, marks, low).any():
                return True
    return False


def _bytes_of(where: Block, marks: np.ndarray, origin: int) -> np.ndarray:
    return np.ndarray((*where.shape, where.run.itemsize), bool, marks, where.start - origin, (*where.strides, 1))


@dataclass
class Accesses:
    reads: list[Block] = field(default_factory=list)
    writes: list[Block] = field(default_factory=list)

    def conflict(self, other: Accesses) -> bool:
        return overlap(self.writes, other.reads + other.writes) or overlap(self.reads, other.writes)


class Queues:
    """The DMA and the kernel unit run side by side, and only a wait makes one of them see the other's work."""

    def __init__(self, family: str) -> None:
        self.dmas: deque[Accesses] = deque(maxlen=DMAS_IN_FLIGHT[family])
        self.kernels: deque[Accesses] = deque(maxlen=KERNELS_IN_FLIGHT)
        self.chain = Accesses()

    def start_dma(self, accesses: Accesses) -> None:
        if any(map(accesses.conflict, self.kernels)):
            raise StreamError("a KERNEL_WAIT is missing: an operation that uses the same memory may still be running")
        self.dmas.append(accesses)

    def start_kernel(self, accesses: Accesses, chained: bool) -> None:
        """A chain of operations is one entry of the queue."""
        if any(map(accesses.conflict, self.dmas)):
            raise StreamError("a DMA_WAIT is missing: a DMA that uses the same memory may still be running")
        self.chain.reads += accesses.reads
        self.chain.writes += accesses.writes
        if not chained:
            self.kernels.append(self.chain)
            self.chain = Accesses()


def wait(queue: deque[Accesses], left: int) -> None:
    while len(queue) > left:
        queue.popleft()
