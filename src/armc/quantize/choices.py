"""The passes that trade accuracy against cycles and memory. Each returns the nodes that it affects."""

import math

from torch.fx import Node

from armc.passes.primitives import WEIGHTED
from armc.quantize.plan import Plan, noise_of
from armc.quantize.precision import Widener
from armc.quantize.weights import Allocation
from armc.registry import rewrites

_DB = 10 / math.log(10)


@rewrites("quantize")
def clip_ranges(plan: Plan) -> list[Node]:
    """the range between the extremes -> the range with the least error where the tensor is read"""
    plan.clips = True
    plan.__dict__.pop("sensitivity", None)
    return [group.members[0] for group in plan.groups if group not in plan.wide]


@rewrites("quantize")
def compensate_rounding(plan: Plan) -> list[Node]:
    """weights rounded to nearest -> each one's error made up by later weights and the bias"""
    plan.compensates = True
    plan.__dict__.pop("sensitivity", None)
    return [node for node in plan.graph.nodes if node.target in WEIGHTED]


@rewrites("quantize")
def widen_tensors(plan: Plan, *, ample: float = 32.0, price: float = 0.04, margin: float = 1.0) -> list[Node]:
    """the 8-bit tensors that cause most of the error -> 16 bits, where that is worth its cycles

    A dB is worth `price` of the cycles up to 20 dB, half as much for every 4 dB more, and nothing beyond `ample`.
    Coarser weights may then give back `margin` dB, or all that is beyond `ample`.
    """
    before, widener, allocation = set(plan.wide), Widener(plan), Allocation(plan)
    weights, wanted = allocation.finest_noise() + 1e-30, plan.wishes.min_sqnr
    enough = noise_of(ample if wanted is None else wanted + 0.5)

    def worth_in_accuracy(removed: float) -> float:
        noise = plan.activation_noise + weights
        if noise <= enough or removed < noise / 1000:
            return 0
        left = max(noise - removed, weights)
        rate = price * min(1, 2 ** ((20 + _DB * math.log(noise)) / 4)) if wanted is None else math.inf
        return rate * _DB * math.log(noise / left)

    def worth_in_weights(removed: float) -> float:
        """Four times the noise saves a bit."""
        spare = max(allowed - plan.activation_noise, weights)
        return sum(allocation.bit_costs) * math.log(min(spare + removed, ceiling) / spare, 4) if spare < ceiling else 0

    widener.widen(worth_in_accuracy, output_noise=max(enough, noise_of(26)) if wanted is None else enough / 2)
    allowed = enough if wanted is not None else max(enough, (plan.activation_noise + weights) * noise_of(-margin))
    if plan.wishes.activations == 16 and wanted is None:
        allowed = weights
    ceiling, plan.allowed_noise = allocation.coarsest_noise(), allowed
    widener.widen(worth_in_weights, output_noise=math.inf)
    return [group.members[0] for group in plan.groups if group in plan.wide - before]


@rewrites("quantize")
def coarsen_weights(plan: Plan) -> list[Node]:
    """8-bit weights -> coarser steps, which Vela compresses further, as far as the allowed noise goes"""
    plan.coarsens = True
    return [node for node in plan.graph.nodes if node.target in WEIGHTED]


@rewrites("quantize")
def correct_bias(plan: Plan) -> list[Node]:
    """the shift that rounded activations give a channel's mean -> taken out of its bias"""
    plan.corrects = True
    return [node for node in plan.graph.nodes if node.target in WEIGHTED]
