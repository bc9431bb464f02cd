"""Applies TOSA passes operator by operator until none applies."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from armc.errors import ArmcError, CannotLowerError
from armc.registry import Pass, Tally
from armc.tosa.bounds import Bounds
from armc.tosa.builder import Builder
from armc.tosa.ir import Graph, Value, count_readers

_MAX_SWEEPS = 200


class Rewriter(Builder):
    """What a pass gets: a builder that also knows the graph. A pass returns a value with the same elements, or None."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.readers: Counter[Value] = Counter()  # as of this sweep
        self.bounds = Bounds()
        self.seen: dict[object, Any] = {}  # for passes to remember things by, within one sweep

    @cached_property
    def users(self) -> dict[Value, list[Value]]:
        """The operators that read each value, when a pass first asks in a sweep."""
        return self.graph.users()

    def private(self, value: Value, *ops: str) -> bool:
        """Whether `value` is one of these operators and has one reader, so that it goes when that reader does."""
        return value.op in ops and self.readers[value] <= 1

    def before(self, value: Value, *ops: str) -> Value:
        """What lies before a row of these operators, of which each has one reader."""
        while self.private(value, *ops):
            value = value.inputs[0]
        return value

    def run(self, passes: Sequence[Pass], tally: Tally) -> None:
        rules_for = cache(lambda op: [rule for rule in passes if not rule.operators or op in rule.operators])
        for _ in range(_MAX_SWEEPS):
            if not self._sweep(rules_for, tally):
                return
        raise ArmcError("the TOSA passes undo one another without end")

    def _sweep(self, rules_for: Callable[[str], Sequence[Pass]], tally: Tally) -> bool:
        operators = self.graph.operators()
        self.readers = count_readers(operators, self.graph.outputs)
        self.seen = {}
        vars(self).pop("users", None)
        replacements: dict[Value, Value] = {}
        for value in operators:
            if not replacements.keys().isdisjoint(value.inputs):
                value.inputs = tuple(replacements.get(operand, operand) for operand in value.inputs)
            self.origin = value.origin
            for rule in rules_for(value.op):
                try:
                    new = rule.function(self, value, **rule.options)
                except CannotLowerError:  # the check of the target's limits reports what is left
                    continue
                if new is not None:
                    new = replacements[value] = self.reshape(new, value.shape)
                    self.bounds.pass_on(value, new)
                    self.readers[new] += self.readers[value]
                    tally.record(rule, value.origin)
                    break
        self.graph.outputs = [replacements.get(value, value) for value in self.graph.outputs]
        return bool(replacements)
