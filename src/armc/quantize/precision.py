"""The search for the tensors whose error is worth 16 bits."""

import math
from collections.abc import Callable, Collection, Iterable

from torch.fx import Node

from armc.graph.formulas import formula_of
from armc.graph.primitives import ARITHMETIC, VIEWS
from armc.graph.symbol import aten, is_constant
from armc.measure.hardware import Hardware, elements
from armc.quantize.encodings import headroom
from armc.quantize.groups import Group
from armc.quantize.statistics import Statistics

_SRAM_WORTH = 0.3  # halving the SRAM counts as much as this power of halving the cycles
_PEAK_POWER = 4  # the sum of this power of each operator's bytes is a smooth stand-in for their maximum

Groups = frozenset[Group]
Load = tuple[float, float]  # cycles, and the stand-in for the peak of memory


class Widener:
    """Greedy choice among moves, each of which widens a few tensors, by noise removed per cost added."""

    def __init__(self, statistics: Statistics, hardware: Hardware, fixed: Collection[Group]) -> None:
        self.hardware, self.group_of = hardware, statistics.group_of
        self.operators: dict[Group, set[Node]] = {group: set() for group in statistics.groups}
        for node, group in self.group_of.items():
            self.operators[group] |= {n for n in (node, *node.users) if n.op == "call_function" and n in self.group_of}
        self.moves = self._moves([group for group in statistics.groups if group not in fixed])
        self.narrow_noise = statistics.narrow_noise
        self.wide_noise = {g: noise * (headroom(statistics, g) / 128) ** 2 for g, noise in self.narrow_noise.items()}

    def _moves(self, free: list[Group]) -> list[Groups]:
        """Single tensors, and tensors that one operator needs at one width, alone and in connected sets."""
        moves, connected = [frozenset([group]) for group in free], {group: frozenset([group]) for group in free}
        for node in self.group_of:
            if node.target in (*ARITHMETIC, aten.bmm.default) or formula_of(node):
                tied = [self.group_of.get(x) for x in (*node.all_input_nodes, *([node] if formula_of(node) else []))]
                moves.append(move := frozenset(group for group in tied if group in connected))
                joined = frozenset().union(*(connected[group] for group in move))
                connected |= dict.fromkeys(joined, joined)
        return [move for move in dict.fromkeys([*moves, *connected.values()]) if move]

    def noise(self, wide: Groups) -> float:
        """What all activations add to the output."""
        return math.fsum(self.wide_noise[g] if g in wide else noise for g, noise in self.narrow_noise.items())

    def _load(self, groups: Iterable[Group], wide: Groups) -> Load:
        """Of the operators that touch `groups`."""
        cycles, peaks = [], []
        for node in set().union(*(self.operators[group] for group in groups)):
            variables = [x for x in node.all_input_nodes if x in self.group_of and not is_constant(x)]
            inputs = {x: self.group_of[x] in wide for x in variables}
            cycles.append(self.hardware.cycles(node, inputs, self.group_of[node] in wide))
            if node.target not in VIEWS:
                sizes = (elements(x) * (2 if self.group_of[x] in wide else 1) for x in (node, *inputs))
                peaks.append(float(sum(sizes)) ** _PEAK_POWER)
        return math.fsum(cycles), math.fsum(peaks)

    def widen(
        self, wide: Groups, value: Callable[[float], float], enough: float, kept: Groups, free: float = 0.0
    ) -> Groups:
        """Follow the best moves until the noise is low `enough`, and go back to where `value` less cost peaked.

        Those `kept` stay as they are, and the first `free` share of the cost does not count.
        """
        moves = [move for move in self.moves if not move & (kept - wide)]
        cycles, peak = self._load(self.operators, wide)
        effects: dict[Groups, tuple[float, Load]] = {}  # the noise that a move removes, and the load that it adds

        def cost(move: Groups) -> float:
            """As a share of the whole."""
            more_cycles, more_peak = effects[move][1]
            return max(
                more_cycles / (cycles + 1) + _SRAM_WORTH / _PEAK_POWER * math.log1p(more_peak / (peak + 1)), 1e-4
            )

        noise, spent = self.noise(wide), -free
        best = value(noise), wide
        while noise > enough and spent < value(enough) - best[0]:
            effects |= {move: self._effect(move, wide) for move in moves if move not in effects}
            if not (moves := [move for move in moves if effects[move][0] > 0]):
                break
            move = max(moves, key=lambda move: effects[move][0] / cost(move))
            spent += cost(move)
            cycles += effects[move][1][0]
            peak += effects[move][1][1]
            wide |= move
            touched = {self.group_of.get(x) for g in move for n in self.operators[g] for x in (n, *n.all_input_nodes)}
            touched |= move
            effects = {other: effect for other, effect in effects.items() if other.isdisjoint(touched)}
            noise = self.noise(wide)
            best = max(best, (value(noise) - max(spent, 0), wide), key=lambda state: state[0])
        return best[1]

    def _effect(self, move: Groups, wide: Groups) -> tuple[float, Load]:
        after, before = self._load(move, wide | move), self._load(move, wide)
        removed = math.fsum(self.narrow_noise[group] for group in move - wide)
        return removed, (after[0] - before[0], after[1] - before[1])
