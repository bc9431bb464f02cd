"""What an NPU pass gets: a rewriter that knows the target, and can ask Vela what a form costs."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch

from armc.backends.ethos_u.vela import Compiled, Vela, VelaError
from armc.registry import Pass, rewrites
from armc.tosa.driver import Rewriter
from armc.tosa.flatbuffer import serialize
from armc.tosa.ir import Graph, Value

Recipe = Callable[[Value], Value]

NARROW = (torch.int8, torch.int16)  # the types of tensors in memory; wider ones stay inside an operation
# In place of an operator. The pass gets a size in bytes and a least count of parts, and returns what it changed.
WHOLE_GRAPH = "GRAPH"

_FLASH_CYCLES = 0.25  # what a byte of flash counts for
_MIN_GAIN = 0.95


def repairs(*operators: str) -> Callable[[Callable[..., Value | None]], Pass]:
    """Declare a pass that a right stream needs. It runs under every profile, and no profile names it."""
    return rewrites("npu", *operators)


class NpuRewriter(Rewriter):
    def __init__(self, graph: Graph, vela: Vela, choices: dict[object, int], reshapes: bool, is_final: bool) -> None:
        super().__init__(graph)
        self.vela, self.target, self._choices = vela, vela.target, choices
        self.reshapes = reshapes  # whether to buy cycles with a RESHAPE, which stops cascading and so can cost SRAM
        self.is_final = is_final  # whether each value's readers are settled
        self.has_reshaped = False

    def cheapest(self, key: object, x: Value, forms: Sequence[Recipe]) -> int:
        """Which way to compute one thing from `x` costs least. The first wins unless another is clearly better.

        `key` is what the answer depends on, so that like layers are priced once.
        """
        if (key := (key, x.shape, x.dtype)) not in self._choices:
            jobs = [self._submit(form, x) for form in forms]
            costs = [_cost(job) / (_MIN_GAIN if index else 1) for index, job in enumerate(jobs)]
            self._choices[key] = costs.index(min(costs))
        return self._choices[key]

    def _submit(self, form: Recipe, x: Value) -> Future[Compiled]:
        stand_in = self.input(x.shape, x.encoding)
        return self.vela.submit(serialize(Graph([stand_in], [form(stand_in)])).content, {})


def _cost(job: Future[Compiled]) -> float:
    try:
        compiled = job.result()
    except VelaError:
        return math.inf
    return compiled.cycles + _FLASH_CYCLES * (len(compiled.weights) + len(compiled.command_stream))
