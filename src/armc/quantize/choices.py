"""The trade of accuracy against cycles and memory: which tensors get 16 bits, and how coarse the weights get."""

import math
from dataclasses import dataclass, replace

from torch.fx import Node

from armc.graph.symbol import shape_of
from armc.measure.hardware import Hardware
from armc.measure.score import noise_of
from armc.quantize.coarsening import Trial, coarsen
from armc.quantize.encodings import encodings
from armc.quantize.groups import Group
from armc.quantize.policy import Policy, Widening
from armc.quantize.precision import Groups, Widener
from armc.quantize.statistics import Statistics
from armc.quantize.weights import Allocation, Rounded
from armc.quantize.widths import fixed_widths, is_inside_a_norm
from armc.tosa.ir import Encoding

_DB = 10 / math.log(10)
_DB_PER_BIT = 6.02
_STEEP_UNTIL = 18.0  # dB; below it a classifier's answers change
_LOSING = 26.0  # dB; an input or output whose 8 bits alone leave less than this may get 16
_AMPLE_FOR_SPEED = 22.0  # dB
_FREE_DB = 6.5  # short of ample, a model of any size spends what this many dB are worth to a small one
_CHANCE = 1.5  # the ratio of two estimates of noise that a few samples can account for
_MOST_DOUBT = 4.0
_BEST = 60.0  # dB; 8-bit weights rarely allow more
_SMALL_MODEL = 10_000  # cycles


@dataclass(frozen=True)
class Choices:
    wide: Groups
    widened: Groups  # those of them that were given 16 bits for their error
    encodings: dict[Node, Encoding]
    coarseness: float | None
    weights: Rounded
    noise: float  # as predicted


def choose(statistics: Statistics, policy: Policy, hardware: Hardware) -> Choices:
    fixed = {
        group: True for group, narrow in statistics.narrow.items() if group.gives_whole_numbers and narrow.step > 1
    }
    fixed |= fixed_widths(statistics.graph, statistics.group_of, policy, hardware)
    first = frozenset(group for group in statistics.groups if fixed.get(group, is_inside_a_norm(group)))
    widener, trial = Widener(statistics, hardware, fixed), Trial(statistics)
    at_first = Allocation(statistics, policy, hardware, encodings(statistics, first))
    trade = _Trade(policy, widener, at_first, trial)
    wide = trade.widen(first) if policy.widening else first
    if (
        policy.widening
        and policy.min_sqnr is None
        and (doubt := _doubt(statistics, widener, trial, wide)) > max(policy.doubt, _CHANCE)
    ):
        trade = _Trade(replace(policy, doubt=doubt), widener, at_first, trial)
        wide = trade.widen(wide)
    chosen = encodings(statistics, wide)
    allocation = Allocation(statistics, policy, hardware, chosen)
    if policy.coarseness or not trade.may_coarsen:
        coarseness, weights = policy.coarseness, allocation.round(policy.coarseness)
    else:
        # Without a figure from the user, plain int8 is the limit for each part on its own.
        tolerance = widener.noise(wide) / 10 if policy.min_sqnr is None else None
        coarseness, weights = coarsen(allocation, trial, trade.weight_noise(wide), tolerance)
    return Choices(wide, wide - first, chosen, coarseness, weights, widener.noise(wide) + sum(weights.noise.values()))


def _doubt(statistics: Statistics, widener: Widener, trial: Trial, wide: Groups) -> float:
    """How many times the predicted noise the activations of a noisy model cause. Large errors do not simply add up."""
    predicted = widener.noise(wide)
    has_codes = any("near" in node.meta for node in statistics.group_of)  # their saturation would count as noise
    if predicted < noise_of(_LOSING) or has_codes or not trial.is_fair:
        return 1.0
    return min(trial.activation_noise(encodings(statistics, wide)) / predicted, _MOST_DOUBT)


class _Trade:
    """What a dB is worth, as a share of the model's cost."""

    def __init__(self, policy: Policy, widener: Widener, allocation: Allocation, trial: Trial) -> None:
        self.policy, self.widener, self.trial = policy, widener, trial
        self.options = policy.widening or Widening()
        if policy.favours_speed:
            self.options = replace(self.options, ample=min(self.options.ample, _AMPLE_FOR_SPEED), cheap=0)
        self.wanted = policy.min_sqnr
        self.finest = allocation.finest_noise() + 1e-30
        self.coarsest = allocation.coarsest_noise() + 1e-30
        self.cycles = allocation.cycles
        self.bit_cost = sum(allocation.bit_costs)  # of one more bit for every weight
        inputs = [node for node in widener.group_of if node.op == "placeholder"]
        takes_images = any(len(shape_of(node)) > 3 for node in inputs)
        self.is_small = allocation.cycles < _SMALL_MODEL and self.options.cheap > 0 and not takes_images
        self.least_price = self.options.cheap / (allocation.cycles + 1) / (1 + (allocation.cycles / _SMALL_MODEL) ** 2)
        is_offered = self.wanted is not None or (policy.activations == 8 and trial.is_fair)
        self.may_coarsen = policy.coarsens and bool(allocation.layers) and is_offered
        self.allowed = noise_of(self.options.ample if self.wanted is None else self.wanted + 0.5)

    def widen(self, wide: Groups) -> Groups:
        enough = noise_of(_BEST) if self.wanted is None else self.allowed
        kept = frozenset(filter(self._keeps_8_bits, self.widener.narrow_noise))
        is_short = self.wanted is None and self.widener.noise(wide) + self.finest > self.allowed
        free = _FREE_DB * self.options.cheap / (self.cycles + 1) if is_short else 0
        wide = self.widener.widen(wide, self._accuracy, max(enough - self.finest, 0), kept, free)
        self.allowed = self._with_margin(wide)
        if self.may_coarsen:  # 16 bits may cost less than the weights then save
            kept = frozenset(group for group in self.widener.narrow_noise if group.is_input or group.is_output)
            self.coarsest = min(self.coarsest, self._most_for_weights(wide))
            wide = self.widener.widen(wide, self._coarseness, 0, kept)
        # What that removes is shared between the weights and the user.
        self.allowed = math.sqrt(self.allowed * self._with_margin(wide))
        return wide

    def _keeps_8_bits(self, group: Group) -> bool:
        """Firmware has to follow the width of an input or output, so a small gain does not change it."""
        if not group.is_input and not group.is_output:
            return False
        noise = self.widener.narrow_noise[group] * self.policy.doubt
        if self.wanted is not None:
            return noise <= self.allowed / 2
        if self.policy.favours_speed:
            return noise <= noise_of(_STEEP_UNTIL)
        return noise <= noise_of(_BEST if self.is_small else _LOSING)

    def _accuracy(self, noise: float) -> float:
        sqnr = -_DB * math.log(noise * self.policy.doubt + self.finest)
        if self.wanted is not None:
            return 100 * min(sqnr, self.wanted + 0.5)
        priced = min(sqnr, self.options.ample)
        tapered = min(priced, _STEEP_UNTIL) + _DB * (1 - math.exp(min(_STEEP_UNTIL - priced, 0) / _DB))
        return self.options.price * tapered + self.least_price * min(sqnr, _BEST)

    def _coarseness(self, noise: float) -> float:
        """Four times the noise saves a bit of every weight."""
        return self.bit_cost * math.log(min(max(self.allowed - noise, self.finest), self.coarsest), 4)

    def _with_margin(self, wide: Groups) -> float:
        if self.wanted is not None:
            return self.allowed
        reached = self.widener.noise(wide) + self.finest
        return max(noise_of(self.options.ample), reached * noise_of(-self.options.margin))

    def _most_for_weights(self, wide: Groups) -> float:
        """Unless the user offers more: what plainly rounded weights add, and less where they cost next to nothing."""
        if self.wanted is not None:
            return math.inf
        # Where the weights cause this share of the noise, one more bit is worth what it costs.
        share = self.bit_cost / (_DB_PER_BIT * self.least_price + 1e-30)
        worthwhile = self.widener.noise(wide) * share / (1 - share) if share < 1 else math.inf
        return min(self.trial.plain.sum().item(), worthwhile) + 1e-30

    def weight_noise(self, wide: Groups) -> float:
        """How much they may add."""
        return min(self.allowed - self.widener.noise(wide), self._most_for_weights(wide))
