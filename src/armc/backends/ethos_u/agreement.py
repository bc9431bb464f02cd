"""Executes a command stream and holds its outputs to those of the TOSA graph, because Vela can miscompile silently."""

import bisect
from collections.abc import Sequence

import numpy as np

from armc.backends.ethos_u.emulator import Emulator, StreamError
from armc.backends.ethos_u.vela import Compiled, Scheduler, Vela, VelaError
from armc.errors import Origin
from armc.tosa.executor import Executor
from armc.tosa.flatbuffer import serialize
from armc.tosa.ir import INT48, Graph, Value, ancestors
from armc.tosa.noise import Example, Sample, real_and_noise

_MAX_EXAMPLES = 4  # of each kind
_BUDGET = 1 << 22  # elements; a graph with more gets one example of each kind
_OPERATOR_COST = 1 << 14  # in elements


def examples_for(graph: Graph, real: Sequence[Sample]) -> list[Example]:
    """As many real samples as the time allows, then as many of noise."""
    cost = sum(value.size + _OPERATOR_COST for value in graph.operators() if value.inputs)
    count = max(min(_BUDGET // cost, _MAX_EXAMPLES), 1)
    return list(real_and_noise(graph, real[:count], count))


def difference(compiled: Compiled, examples: Sequence[Example]) -> str | None:
    """What is wrong with the stream, if anything."""
    inputs = [np.stack(column) for column in zip(*(example.inputs for example in examples), strict=True)]
    outputs = [np.stack(column) for column in zip(*(example.outputs for example in examples), strict=True)]
    for tensors, placements in ((inputs, compiled.inputs), (outputs, compiled.outputs)):
        if [x[0].nbytes for x in tensors] != [placement.size for placement in placements]:
            return "its inputs or outputs are not those of the graph"
    try:
        results = Emulator(compiled)(inputs)
    except StreamError as error:
        return f"the NPU could not run it: {error}"
    for index, (expected, actual) in enumerate(zip(outputs, results, strict=True)):
        if wrong := np.count_nonzero(expected[: len(actual)].ravel() != actual.ravel()):
            return f"{wrong} of {actual.size} values of output {index} were wrong"
    return None


def first_wrong_layer(graph: Graph, vela: Vela, scheduler: Scheduler, examples: Sequence[Example]) -> Origin:
    """Found by compiling ever nearer guesses at the shortest start of the graph whose stream is wrong."""
    users = graph.users()
    ends = [value for value in graph.operators() if value in graph.outputs or _is_stored(value, users[value])]

    def is_wrong(last: int) -> bool:
        read = {x for value in ancestors(ends[: last + 1]) for x in value.inputs}
        places = [place for place, x in enumerate(graph.inputs) if x in read]
        part = Graph([graph.inputs[place] for place in places], [y for y in ends[: last + 1] if y not in read])
        try:
            compiled = vela.submit(serialize(part).content, scheduler).result()
        except VelaError:
            return False
        executor, given = Executor(part), ([example.inputs[place] for place in places] for example in examples)
        return difference(compiled, [Example(inputs, executor(*inputs)) for inputs in given]) is not None

    return ends[bisect.bisect_left(range(len(ends) - 1), True, key=is_wrong)].origin


def _is_stored(value: Value, users: Sequence[Value]) -> bool:
    """An accumulator or a widened operand is not: as an output it would change how Vela compiles its operator."""
    if value.dtype.itemsize < 4:
        return bool(value.inputs)
    is_widened = value.op == "RESCALE" and value.inputs[0].dtype.itemsize < 4
    is_accumulator = value.dtype is INT48 or all(user.op == "RESCALE" for user in users)
    return bool(value.inputs) and not is_widened and not is_accumulator
