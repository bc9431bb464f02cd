"""The trade of accuracy against cycles and memory: which tensors get 16 bits, and how coarse the weights get."""

import math
from dataclasses import dataclass

from torch.fx import Node

from armc.measure.hardware import Hardware
from armc.measure.score import noise_of
from armc.quantize.encodings import encodings
from armc.quantize.groups import Group
from armc.quantize.policy import Policy, Widening
from armc.quantize.precision import Widener
from armc.quantize.statistics import Statistics
from armc.quantize.weights import Allocation, Rounded, measured_noise
from armc.quantize.widths import fixed_widths, is_inside_a_norm
from armc.tosa.ir import Encoding

_DB = 10 / math.log(10)
_STEEP_UNTIL = 18.0  # dB; below it a classifier's answers change
_BIT_WORTH_SAVING = 0.05  # the share of the cost that one bit of every weight takes
_CORRECTIONS = 3


@dataclass(frozen=True)
class Choices:
    wide: frozenset[Group]
    widened: frozenset[Group]  # those of them that were given 16 bits for their error
    encodings: dict[Node, Encoding]
    coarseness: float | None
    weights: Rounded


def choose(statistics: Statistics, policy: Policy, hardware: Hardware) -> Choices:
    fixed = fixed_widths(statistics, policy, hardware)
    first = frozenset(group for group in statistics.groups if fixed.get(group, is_inside_a_norm(group)))
    widener, allowed = (
        Widener(statistics, hardware, fixed),
        noise_of(32 if policy.min_sqnr is None else policy.min_sqnr),
    )
    wide = first
    if policy.widening:
        allocation = Allocation(statistics, policy, hardware, encodings(statistics, first))
        wide, allowed = _widen(widener, first, allocation, policy, policy.widening)
    chosen = encodings(statistics, wide)
    allocation = Allocation(statistics, policy, hardware, chosen)
    return Choices(
        wide, wide - first, chosen, *_round_weights(statistics, policy, allocation, allowed - widener.noise(wide))
    )


def _widen(
    widener: Widener, wide: frozenset[Group], allocation: Allocation, policy: Policy, options: Widening
) -> tuple[frozenset[Group], float]:
    """Also gives the noise that the whole may have."""
    wanted = policy.min_sqnr
    weights, ceiling = allocation.finest_noise() + 1e-30, allocation.coarsest_noise() + 1e-30
    enough = noise_of(options.ample if wanted is None else wanted + 0.5)

    def accuracy(noise: float) -> float:
        sqnr = -_DB * math.log(max(noise + weights, enough))
        if wanted is not None:
            return 100 * sqnr
        return options.price * (min(sqnr, _STEEP_UNTIL) + _DB * (1 - math.exp(min(_STEEP_UNTIL - sqnr, 0) / _DB)))

    def coarseness(noise: float) -> float:
        """Four times the noise saves a bit of every weight."""
        return sum(allocation.bit_costs) * math.log(min(max(allowed - noise, weights), ceiling), 4)

    def with_margin() -> float:
        return (
            enough if wanted is not None else max(enough, (widener.noise(wide) + weights) * noise_of(-options.margin))
        )

    wide = widener.widen(
        wide, accuracy, max(enough - weights, 0), max(enough, noise_of(26)) if wanted is None else enough / 2
    )
    allowed = with_margin()
    wide = widener.widen(wide, coarseness, 0, output_noise=math.inf)
    # What the second round removes is shared between the weights and the user.
    is_exacting = policy.activations == 16 and wanted is None
    allowed = 0 if is_exacting else math.sqrt(allowed * with_margin())
    if wanted is None:  # where weights cost next to nothing, accuracy is not given away
        worth = min(sum(allocation.bit_costs) / _BIT_WORTH_SAVING, 1) ** 2
        allowed -= max(allowed - widener.noise(wide), 0) * (1 - worth)
    return wide, allowed


def _round_weights(
    statistics: Statistics, policy: Policy, allocation: Allocation, spare: float
) -> tuple[float | None, Rounded]:
    if policy.coarseness or not policy.coarsens or not allocation.layers:
        return policy.coarseness, allocation.round(policy.coarseness)
    finest, held_out = allocation.finest_noise(), statistics.calibration.held_out
    coarseness = allocation.coarseness_for(spare)
    rounded = allocation.round(coarseness)
    # The prediction is first-order and comes from the fitted samples, so others have the last word.
    for _ in range(_CORRECTIONS if held_out else 0):
        if (predicted := sum(rounded.noise.values())) <= 1.2 * finest:
            break
        excess = measured_noise(statistics, rounded.constants, held_out) / predicted
        if excess * (predicted - finest) <= 1.15 * (spare - finest):
            break
        coarseness = allocation.coarseness_for(finest + (spare - finest) / excess)
        rounded = allocation.round(coarseness)
    return coarseness, rounded
