"""Which tensors get 16 bits, and how much noise the model may have."""

import math
from collections.abc import Callable, Iterable

from torch.fx import Node

from armc.passes.graph import aten, is_constant
from armc.passes.primitives import ARITHMETIC, VIEWS
from armc.passes.tables import formula_of
from armc.quantize.groups import Group
from armc.quantize.hardware import elements
from armc.quantize.plan import Plan

_SRAM_WORTH = 0.3  # halving the SRAM counts as much as this power of halving the cycles
_PEAK_POWER = 4  # the sum of this power of each operator's bytes is a smooth stand-in for their maximum

Move = frozenset[Group]


class Widener:
    """Greedy choice among moves, each of which widens a few tensors, by noise removed per cost added."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.operators: dict[Group, set[Node]] = {group: set() for group in plan.groups}
        for node, group in plan.group_of.items():
            self.operators[group] |= {n for n in (node, *node.users) if n.op == "call_function" and n in plan.group_of}
        self.outputs = [group for group in plan.groups if group.is_output]
        self.moves = [(move, plan.noise(move - plan.wide)) for move in self._moves()]
        self.cycles, self.peak = self._load({n for nodes in self.operators.values() for n in nodes}, frozenset())
        self._increases: dict[Move, tuple[float, float]] = {}

    def _moves(self) -> list[Move]:
        """Single tensors, and tensors that one operator needs at one width, alone and in connected sets."""
        free = [group for group in self.plan.groups if group not in self.plan.fixed]
        moves, connected = [frozenset([group]) for group in free], {group: frozenset([group]) for group in free}
        for node in self.plan.group_of:
            if node.target in (*ARITHMETIC, aten.bmm.default) or formula_of(node):
                tied = [
                    self.plan.group_of.get(x) for x in (*node.all_input_nodes, *([node] if formula_of(node) else []))
                ]
                moves.append(move := frozenset(group for group in tied if group in connected))
                joined = frozenset().union(*(connected[group] for group in move))
                connected |= dict.fromkeys(joined, joined)
        return [move for move in dict.fromkeys([*moves, *connected.values()]) if move]

    def _load(self, nodes: Iterable[Node], move: Move) -> tuple[float, float]:
        def is_wide(node: Node) -> bool:
            return self.plan.group_of[node] in self.plan.wide or self.plan.group_of[node] in move

        cycles, peaks = [], []
        for node in nodes:
            inputs = {x: is_wide(x) for x in node.all_input_nodes if x in self.plan.group_of and not is_constant(x)}
            cycles.append(self.plan.hardware.cycles(node, inputs, is_wide(node)))
            if node.target not in VIEWS:
                peaks.append(float(sum(elements(x) * (1 + is_wide(x)) for x in (node, *inputs))) ** _PEAK_POWER)
        return math.fsum(cycles), math.fsum(peaks)

    def _increase(self, move: Move) -> tuple[float, float]:
        if move not in self._increases:
            nodes = set().union(*(self.operators[group] for group in move))
            after, before = self._load(nodes, move), self._load(nodes, frozenset())
            self._increases[move] = after[0] - before[0], after[1] - before[1]
        return self._increases[move]

    def cost(self, move: Move) -> float:
        """As a share of the whole."""
        cycles, peak = self._increase(move)
        return max(cycles / (self.cycles + 1) + _SRAM_WORTH / _PEAK_POWER * math.log1p(peak / (self.peak + 1)), 1e-4)

    def widen(self, worth: Callable[[float], float], output_noise: float) -> None:
        """Make moves while the noise that they remove is worth their cost.

        An output keeps its 8 bits unless they alone cause more than `output_noise`.
        """
        while True:
            kept = {g for g in self.outputs if g not in self.plan.wide and self.plan.noise([g]) <= output_noise}
            offers = [(noise, self.cost(move), move) for move, noise in self.moves if noise > 0 and not move & kept]
            # The last of a few large errors is worth more than its size suggests, so the largest is offered too.
            ranked = [max(offers, key=key) for key in (lambda o: o[0] / o[1], lambda o: o[0]) if offers]
            move = next((move for noise, cost, move in ranked if cost < worth(noise)), None)
            if move is None:
                return
            self._apply(move)

    def _apply(self, move: Move) -> None:
        cycles, peak = self._increase(move)
        self.cycles, self.peak = self.cycles + cycles, self.peak + peak
        self.plan.wide |= move
        touched = {self.plan.group_of.get(x) for g in move for n in self.operators[g] for x in (n, *n.all_input_nodes)}
        self._increases = {other: increase for other, increase in self._increases.items() if not other & touched}
        self.moves = [
            (
                other,
                self.plan.noise(other - self.plan.wide) if other & move else noise,
            )
            for other, noise in self.moves
        ]
