"""What the quantizer may do and what it aims at: the user's settings, and the passes that add to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from armc.registry import policy


@dataclass(frozen=True)
class Widening:
    """The options of `widen-tensors`."""

    ample: float = 32.0
    price: float = 0.07
    margin: float = 0.7
    cheap: float = 0.0


@dataclass(frozen=True)
class Policy:
    """As it stands, this is plain per-channel int8."""

    activations: int = 8
    precision: Mapping[str, int] = field(default_factory=dict)  # by pattern of module paths
    min_sqnr: float | None = None
    wide_tensors: Sequence[str] | None = None
    coarseness: float | None = None
    clips: bool = False
    compensates: bool = False
    widening: Widening | None = None
    coarsens: bool = False
    prunes: bool = False
    favours_speed: bool = False  # and so accuracy beyond plain int8's counts for less
    doubt: float = 1.0  # how many times the predicted noise a first build has shown


@policy(needs=("real data",))
def clip_ranges(before: Policy) -> Policy:
    """the range between the extremes -> the range with the least error where the tensor is read"""
    return replace(before, clips=True)


@policy(needs=("free weights",))
def compensate_rounding(before: Policy) -> Policy:
    """weights rounded to nearest -> each one's error made up by later weights and the bias"""
    return replace(before, compensates=True)


@policy()
def widen_tensors(
    before: Policy, *, ample: float = 32.0, price: float = 0.07, margin: float = 0.7, cheap: float = 400.0
) -> Policy:
    """the 8-bit tensors that cause most of the error -> 16 bits, where that is worth its cycles

    A dB is worth `price` of the cost up to 18 dB, and half as much for every 3 dB more, up to `ample`. Besides that,
    it is worth `cheap` cycles to a small model. Coarser weights take at most `margin` dB, or what is beyond `ample`.
    """
    return replace(before, widening=Widening(ample, price, margin, cheap))


@policy(needs=("real data", "free weights"))
def coarsen_weights(before: Policy) -> Policy:
    """8-bit weights -> coarser steps, which Vela compresses further, as far as the allowed noise goes"""
    return replace(before, coarsens=True)


@policy(needs=("free weights", "no training"))
def prune_weights(before: Policy) -> Policy:
    """dense weights -> two zeros in every four input channels, which halves a U85's cycles, if the noise allows"""
    return replace(before, prunes=True)
