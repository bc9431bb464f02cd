"""Whether a rewritten float graph computes what the model does, to within float rounding."""

import copy
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.evaluation import evaluate
from armc.graph.formulas import lookup
from armc.graph.network import Port, in_pytorch
from armc.graph.primitives import COMPARISONS, HUGE
from armc.graph.symbol import as_module, aten, is_float, shape_of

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

    def through(self, port: Port) -> Expected:
        return Expected(
            port.inward(self.values).double(), self.tolerance if port.gain is None else self.tolerance / port.gain
        )

    def misses(self, actual: Tensor) -> Tensor:
        """What is infinite or NaN in the model may be anything, as may the stand-in for infinity in a mask."""
        is_close = (actual.double() - self.values).abs() <= self.tolerance
        return ~is_close & (self.values.abs() < HUGE / 10)


class Equivalence:
    """The reference runs once on the samples and once on inputs moved by one ulp, which shows its own noise."""

    def __init__(self, reference: Function, samples: Sequence[Sequence[Tensor]], imported: Graph) -> None:
        self.inputs = _stacked(samples)
        generator, share = torch.Generator().manual_seed(0), _SPREAD_SHARE + _position_rounding(imported)
        exact = _stacked([reference(sample) for sample in samples])
        moved = _stacked([reference([_nudged(x, generator) for x in sample]) for sample in samples])
        self.expected = [_expected(*pair, share) for pair in zip(exact, moved, strict=True)]

    def through(self, inputs: Mapping[int, Port], outputs: Mapping[int, Port]) -> Equivalence:
        """The same check for a graph that has these ports, by position."""
        twin = copy.copy(self)
        twin.inputs = [inputs[at].inward(x) if at in inputs else x for at, x in enumerate(self.inputs)]
        twin.expected = [each.through(outputs[at]) if at in outputs else each for at, each in enumerate(self.expected)]
        return twin

    @torch.no_grad()
    def fault_in(self, graph: Graph) -> str | None:
        if graph.find_nodes(op="call_function", target=operator.getitem):  # such as an LSTM, which takes no batch
            actual = _stacked(list(map(in_pytorch(as_module(graph)), zip(*self.inputs, strict=True))))
        else:
            actual = evaluate(graph, self.inputs)
        return self.fault(actual, may_flip=any(map(decides, graph.nodes)))

    def fault(self, outputs: Sequence[Tensor], may_flip: bool) -> str | None:
        """What is wrong, if anything. Where the graph makes decisions, rounding `may_flip` one."""
        for index, (expected, actual) in enumerate(zip(self.expected, outputs, strict=True)):
            if actual.is_complex():
                actual = torch.view_as_real(actual.resolve_conj())
            misses = expected.misses(actual)
            if (misses & actual.isnan()).any():
                return f"output {index} to NaN"
            if misses.any() and not (may_flip and _could_be_flips(misses)):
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


def _position_rounding(graph: Graph) -> float:
    """PyTorch works out where to interpolate in float32, so along a long axis its own weights are off by this much."""
    resizes = (node for node in graph.nodes if "upsample" in str(node.target) or "grid_sampler" in str(node.target))
    return sum(16 * _EPSILON * max(*shape_of(node), *shape_of(node.all_input_nodes[0])) for node in resizes)


def _expected(exact: Tensor, moved: Tensor, share: float) -> Expected:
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
    tolerance = _NOISE_MULTIPLE * (noise + usual_noise) + 16 * own_rounding + share * spread
    return Expected(values, tolerance + 1e-6 * (spread == 0))


def decides(node: Node) -> bool:
    """Whether the least change of an operand can change the result by a lot."""
    if node.target is lookup:
        return any(name in _DECISIONS for name, _ in node.args[1])  # type: ignore[union-attr, misc]
    if node.target is aten._to_copy.default:
        return not is_float(node)
    return node.target in (*COMPARISONS, aten.argmax.default, aten.floor.default, aten.ceil.default)


def _could_be_flips(misses: Tensor) -> bool:
    """A flip is rare: it touches a few elements, or, where much depends on it, one sample of several."""
    shares = misses.reshape(len(misses), -1).double().mean(1)
    return 2 * int((shares > _FLIPPED_SHARE).sum()) < len(shares)
