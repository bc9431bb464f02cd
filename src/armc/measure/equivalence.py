"""Whether a rewritten float graph computes what the model does, to within float rounding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.evaluation import evaluate
from armc.graph.formulas import lookup
from armc.graph.primitives import COMPARISONS, HUGE
from armc.graph.symbol import aten, is_float

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_EPSILON = torch.finfo(torch.float32).eps
_NOISE_MULTIPLE = 64  # a rewrite rounds in other places, and some forms, such as a sum of squares, lose a few bits
_SPREAD_SHARE = 1e-4  # 80 dB below the signal, which 16-bit integers do not resolve either
_FLIPPED_SHARE = 0.02
_DECISIONS = ("eq", "gt", "ge", "floor", "ceil", "round", "_to_copy", "fake_quantize_per_tensor_affine")


@dataclass(frozen=True)
class Expected:
    """One output on all samples, and how far rounding alone can move each element."""

    values: Tensor
    tolerance: Tensor

    def misses(self, actual: Tensor) -> Tensor:
        """What is infinite or NaN in the model may be anything, as may the stand-in for infinity in a mask."""
        is_close = (actual.double() - self.values).abs() <= self.tolerance
        return ~is_close & (self.values.abs() < HUGE / 10)


class Equivalence:
    """The reference runs once on the samples and once on inputs moved by one ulp, which shows its own noise."""

    def __init__(self, reference: Function, samples: Sequence[Sequence[Tensor]]) -> None:
        self.inputs = _stacked(samples)
        generator = torch.Generator().manual_seed(0)
        exact = _stacked([reference(sample) for sample in samples])
        moved = _stacked([reference([_nudged(x, generator) for x in sample]) for sample in samples])
        self.expected = list(map(_expected, exact, moved, strict=True))

    @torch.no_grad()
    def fault_in(self, graph: Graph) -> str | None:
        actual = evaluate(graph, self.inputs)
        return self.fault(actual, decides=any(map(_decides, graph.nodes)))

    def fault(self, outputs: Sequence[Tensor], decides: bool) -> str | None:
        """What is wrong, if anything. If the graph `decides`, rounding may have flipped a decision."""
        for index, (expected, actual) in enumerate(zip(self.expected, outputs, strict=True)):
            if actual.is_complex():
                actual = torch.view_as_real(actual.resolve_conj())
            misses = expected.misses(actual)
            if (misses & actual.isnan()).any():
                return f"output {index} to NaN"
            if misses.any() and not (decides and _could_be_flips(misses)):
                largest = (actual.double() - expected.values).abs()[misses].max()
                return f"output {index} by up to {largest:.3g}"
        return None


def _stacked(rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def _nudged(x: Tensor, generator: torch.Generator) -> Tensor:
    """Zeros stay, since they are exact and often stand for "nothing"."""
    if not x.is_floating_point():
        return x
    directions = torch.randn(x.shape, generator=generator).sign() * math.inf
    return x.nextafter(directions.to(x.dtype)).where((x != 0) & x.isfinite(), x)


def _expected(exact: Tensor, moved: Tensor) -> Expected:
    if exact.is_complex():
        exact, moved = (torch.view_as_real(y.resolve_conj()) for y in (exact, moved))
    values = exact.double()
    is_usable = values.abs() < HUGE / 10
    if not exact.is_floating_point() or not is_usable.any():
        return Expected(values, torch.zeros(()))
    usable = values[is_usable]
    noise = (moved.double() - values).abs().nan_to_num(0, 0, 0).where(is_usable, 0)
    usual_noise = noise.flatten().kthvalue(math.ceil((1 - _FLIPPED_SHARE) * noise.numel())).values
    own_rounding = _EPSILON * values.abs().where(is_usable, 0).clamp(min=min(usable.abs().max().item(), 1.0))
    spread = usable.std(correction=0)
    tolerance = _NOISE_MULTIPLE * (noise + usual_noise) + 16 * own_rounding + _SPREAD_SHARE * spread
    return Expected(values, tolerance + 1e-6 * (spread == 0))


def _decides(node: Node) -> bool:
    if node.target is lookup:
        return any(name in _DECISIONS for name, _ in node.args[1])  # type: ignore[union-attr, misc]
    if node.target is aten._to_copy.default:
        return not is_float(node)
    return node.target in (*COMPARISONS, aten.argmax.default, aten.floor.default, aten.ceil.default)


def _could_be_flips(misses: Tensor) -> bool:
    """A flip is rare: it touches a few elements, or, where much depends on it, one sample of several."""
    shares = misses.reshape(len(misses), -1).double().mean(1)
    return 2 * int((shares > _FLIPPED_SHARE).sum()) < len(shares)
