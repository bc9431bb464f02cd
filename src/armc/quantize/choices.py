"""The passes that trade accuracy against cycles and memory. Each returns the nodes that it affects."""

import math

from torch.fx import Node

from armc.graph.primitives import WEIGHTED
from armc.measure.score import noise_of
from armc.quantize.plan import Plan
from armc.quantize.precision import Widener
from armc.quantize.weights import Allocation
from armc.registry import policy

_DB = 10 / math.log(10)
_STEEP_UNTIL = 18.0  # dB; below it a classifier's answers change
_BIT_WORTH_SAVING = 0.05  # the share of the cost that one bit of every weight takes


@policy(needs=("real data",))
def clip_ranges(plan: Plan) -> list[Node]:
    """the range between the extremes -> the range with the least error where the tensor is read"""
    plan.clips = True
    plan.forget()
    return [group.members[0] for group in plan.groups if group not in plan.wide]


@policy(needs=("free weights",))
def compensate_rounding(plan: Plan) -> list[Node]:
    """weights rounded to nearest -> each one's error made up by later weights and the bias"""
    plan.compensates = True
    plan.forget()
    return [node for node in plan.graph.nodes if node.target in WEIGHTED]


@policy()
def widen_tensors(plan: Plan, *, ample: float = 32.0, price: float = 0.07, margin: float = 0.7) -> list[Node]:
    """the 8-bit tensors that cause most of the error -> 16 bits, where that is worth its cycles

    A dB is worth `price` of the cycles up to 18 dB, half as much for every 3 dB more, and nothing beyond `ample`.
    Coarser weights may then give back `margin` dB, or all that is beyond `ample`.
    """
    before, allocation, wanted = set(plan.wide), Allocation(plan), plan.wishes.min_sqnr
    weights, ceiling = allocation.finest_noise() + 1e-30, allocation.coarsest_noise() + 1e-30
    enough = noise_of(ample if wanted is None else wanted + 0.5)

    def accuracy(noise: float) -> float:
        sqnr = -_DB * math.log(max(noise + weights, enough))
        if wanted is not None:
            return 100 * sqnr
        return price * (min(sqnr, _STEEP_UNTIL) + _DB * (1 - math.exp(min(_STEEP_UNTIL - sqnr, 0) / _DB)))

    def coarseness(noise: float) -> float:
        """Four times the noise saves a bit of every weight."""
        return sum(allocation.bit_costs) * math.log(min(max(allowed - noise, weights), ceiling), 4)

    def with_margin() -> float:
        return enough if wanted is not None else max(enough, (plan.activation_noise + weights) * noise_of(-margin))

    Widener(plan).widen(accuracy, max(enough - weights, 0), max(enough, noise_of(26)) if wanted is None else enough / 2)
    allowed = with_margin()
    Widener(plan).widen(coarseness, 0, output_noise=math.inf)
    # What the second round removes is shared between the weights and the user.
    is_exacting = plan.wishes.activations == 16 and wanted is None
    plan.allowed_noise = 0 if is_exacting else math.sqrt(allowed * with_margin())
    if wanted is None:  # where weights cost next to nothing, accuracy is not given away
        worth = min(sum(allocation.bit_costs) / _BIT_WORTH_SAVING, 1) ** 2
        plan.allowed_noise -= max(plan.allowed_noise - plan.activation_noise, 0) * (1 - worth)
    return [group.members[0] for group in plan.groups if group in plan.wide - before]


@policy(needs=("real data", "free weights"))
def coarsen_weights(plan: Plan) -> list[Node]:
    """8-bit weights -> coarser steps, which Vela compresses further, as far as the allowed noise goes"""
    plan.coarsens = True
    return [node for node in plan.graph.nodes if node.target in WEIGHTED]


@policy(needs=("free weights", "no training"))
def prune_weights(plan: Plan) -> list[Node]:
    """dense weights -> two zeros in every four input channels, which halves a U85's cycles, if the noise allows"""
    plan.prunes = True
    return []  # the layers are chosen along with the steps
