"""Inputs of noise over their whole range, or over as much of it as leaves a graph's result defined."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from armc.tosa.bounds import Bounds, Interval, within
from armc.tosa.executor import Executor, Kernel, kernel_for
from armc.tosa.ir import INT32, Graph, Value, ancestors

_MAY_OVERFLOW = ("ADD", "SUB", "MUL", "ABS", "INTDIV", "REDUCE_SUM")
_SHIFTS = ("LOGICAL_LEFT_SHIFT", "ARITHMETIC_RIGHT_SHIFT")


Sample = Sequence[Tensor]  # a stored tensor for each of a graph's inputs


class Example(NamedTuple):
    inputs: Sample
    outputs: Sequence[Tensor]


class _UndefinedError(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


def real_and_noise(graph: Graph, real: Sequence[Sample], count: int) -> Iterator[Example]:
    """The real samples, then `count` of noise, each with the graph's outputs.

    An index out of range or an int32 that overflows has no defined result, and only the model's user knows that the
    data cannot lead there. So the inputs that cause one get narrower noise: int32 first, and the others only if that
    is not enough. The last resort is a real sample's values.
    """
    bounds, generator = Bounds(), torch.Generator().manual_seed(0)
    plain = Executor(graph)
    yield from (Example(sample, plain(*sample)) for sample in real)
    executor = Executor(graph, lambda value: _guarded(value, plain.kernel(value), bounds))
    columns = zip(graph.inputs, zip(*real, strict=True), strict=True)
    ranges = {x: _ranges(bounds(x), column) for x, column in columns}

    def drawn(x: Value, sample: Tensor) -> Tensor:
        if not ranges[x]:
            return sample
        low, high = ranges[x][0]
        return torch.randint(low, high + 1, x.shape, generator=generator).to(x.dtype)

    while count:
        inputs = list(map(drawn, graph.inputs, real[0], strict=True))
        try:
            outputs = executor(*inputs)
        except _UndefinedError as error:
            causes = [x for x in ancestors([error.value]) if ranges.get(x)]
            if not causes:
                return
            for x in [x for x in causes if x.dtype is torch.int32] or causes:
                del ranges[x][0]
        else:
            yield Example(inputs, outputs)
            count -= 1


def first_undefined(graph: Graph, samples: Sequence[Sample]) -> Value | None:
    """The operator at which a sample has no defined result any more."""
    bounds = Bounds()
    executor = Executor(graph, lambda value: _guarded(value, kernel_for(value), bounds))
    try:
        for sample in samples:
            executor(*sample)
    except _UndefinedError as error:
        return error.value
    return None


def _ranges(whole: Interval, samples: Sequence[Tensor]) -> list[Interval]:
    """From the widest to that of the samples."""
    seen = min(int(x.min()) for x in samples), max(int(x.max()) for x in samples)
    between = [limits for bits in (29, 15, 7) if within(seen, limits := (-(2**bits), 2**bits - 1))]
    return list(dict.fromkeys([whole, *(limits for limits in between if within(limits, whole)), seen]))


def _guarded(value: Value, kernel: Kernel, bounds: Bounds) -> Kernel:
    may_overflow = value.op in _MAY_OVERFLOW and value.dtype is torch.int32 and bounds(value) == INT32.limits
    if not may_overflow and "bounds" not in value.attrs and value.op not in (*_SHIFTS, "GATHER"):
        return kernel

    def guarded(*operands: Tensor) -> Tensor:
        if not _is_defined(value, kernel, *operands):
            raise _UndefinedError(value)
        return kernel(*operands)

    return guarded


def _is_defined(value: Value, kernel: Kernel, *operands: Tensor) -> bool:
    def fits(x: Tensor, limits: Interval) -> bool:
        return within((int(x.min()), int(x.max())), limits)

    if value.op == "GATHER":
        return fits(operands[1], (0, operands[0].shape[1] - 1))
    if value.op in _SHIFTS:
        return fits(operands[1], (0, 31))
    if value.op == "REDUCE_SUM":  # in any order of the terms
        return fits(operands[0].long().abs().sum(value.attrs["axis"]), INT32.limits)
    if value.op == "INTDIV" and not operands[1].all():
        return False
    return fits(kernel(*(x.long() for x in operands)), value.attrs.get("bounds", INT32.limits))
