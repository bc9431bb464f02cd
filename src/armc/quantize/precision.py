"""Which tensors get 16 bits, and how much noise the model may have."""

import math
from collections.abc import Callable, Iterable

from torch.fx import Node

from armc.graph.formulas import formula_of
from armc.graph.primitives import ARITHMETIC, VIEWS
from armc.graph.symbol import aten, is_constant
from armc.measure.hardware import elements
from armc.quantize.groups import Group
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

    def widen(self, value: Callable[[float], float], enough: float, output_noise: float) -> None:
        """Follow the best moves until the noise is low `enough`, and go back to where its `value` less the cost peaked.

        An output keeps its 8 bits unless they alone cause more than `output_noise`.
        """
        plan = self.plan
        kept = {group for group in plan.groups if group.is_output and plan.noise([group]) <= output_noise} - plan.wide
        noise, spent = plan.activation_noise, 0.0
        best = value(noise), set(plan.wide)
        while noise > enough and spent < value(enough) - best[0]:
            offers = [
                (removed / self.cost(move), move) for move, removed in self.moves if removed > 0 and not move & kept
            ]
            if not offers:
                break
            move = max(offers, key=lambda offer: offer[0])[1]
            spent += self.cost(move)
            self._apply(move)
            noise = plan.activation_noise
            best = max(best, (value(noise) - spent, set(plan.wide)), key=lambda state: state[0])
        plan.wide = best[1]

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
