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
    return [node for node in plan.graph.nodes if node.target in WEIGHTED]


def allowed_noise(plan: Plan, ample: float = 32.0, poor: float = 20.0, margin: float = 1.0) -> float:
    """That of plain 8-bit quantization and a margin, but no less than is ample, and no more than is poor."""
    if plan.wishes.min_sqnr is not None:
        return noise_of(plan.wishes.min_sqnr + 0.5)
    plain = (plan.activation_noise + Allocation(plan).finest_noise(compensated=False)) * noise_of(-margin)
    return plain if plan.wishes.activations == 16 else min(max(plain, noise_of(ample)), noise_of(poor))


@rewrites("quantize")
def widen_tensors(
    plan: Plan, *, ample: float = 32.0, poor: float = 20.0, margin: float = 1.0, price: float = 0.04
) -> list[Node]:
    """the 8-bit tensors that cause most of the error -> 16 bits, where a dB costs at most `price` of the cycles"""
    allowed, before = allowed_noise(plan, ample, poor, margin), set(plan.wide)
    widener, allocation = Widener(plan), Allocation(plan)
    weights, weight_cost = allocation.finest_noise(plan.compensates), sum(allocation.bit_costs)
    price = price if plan.wishes.min_sqnr is None else math.inf
    while candidate := widener.best(output_noise=allowed / 2):
        move, removed, cost = candidate
        noise = plan.activation_noise
        removed = min(removed, noise)
        if noise + weights > allowed:
            worth = price * _DB * math.log((noise + weights + 1e-30) / (noise - removed + weights + 1e-30))
            worth = worth if removed > (noise + weights) / 1000 else 0
        else:  # the noise that is removed here can go into coarser weights: a bit for each factor of four
            worth = weight_cost * math.log((allowed - noise + removed + 1e-30) / (allowed - noise + 1e-30), 4)
        if cost >= worth:
            break
        widener.apply(move)
    reached = (plan.activation_noise + weights) * noise_of(-margin)
    plan.allowed_noise = allowed if plan.wishes.min_sqnr is not None else max(allowed, reached)
    return [group.members[0] for group in plan.groups if group in plan.wide - before]


@rewrites("quantize")
def coarsen_weights(plan: Plan) -> list[Node]:
    """8-bit weights -> coarser steps, which Vela compresses further, as far as the allowed noise goes"""
    plan.coarsens = True
    return [node for node in plan.graph.nodes if node.target in WEIGHTED]
