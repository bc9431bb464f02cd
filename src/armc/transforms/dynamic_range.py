"""Keeps the relative precision of powers, energies and variances that span more than 16 bits hold."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from armc.graph.formulas import Formula, lookup
from armc.graph.powers import SQUARE_ROOT, Site, Step, Term, affine, site_of, then
from armc.graph.primitives import VIEWS, WEIGHTED
from armc.graph.symbol import Symbol, arguments, aten, call, is_constant, set_constant, shape_of, tensor_of
from armc.graph.wide import WideSum, wide_lookup
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware
from armc.registry import transforms
from armc.tosa.ir import Encoding
from armc.transforms.editing import layer_under, replace_node, values_of

_FILTER = Encoding(torch.int8, 1 / 127)
_QUIET = 2**-12  # of the largest sum; 16 bits leave what is below it only a few steps
_QUIET_MAGNITUDE = 2**-7  # below it, rounding a filter bank like any other layer lets the loud bands leak in
_FEW = 0.005
_LOWEST = 2**-30  # of the largest sum; below it the parts themselves are under one step
_WIDEST_FACTOR = 64  # the ratio of the largest to the smallest, up to which 16 bits are precise enough
_MOST_GAIN = 16
_NEIGHBOURS = 9  # a band may get as loud as the loudest of these


def _matters(formula: Formula, values: Tensor, largest: float, quiet: float = _QUIET) -> Tensor:
    """Whether doubling a value moves the function by a fair share of what doubling any other does."""

    def effect(x: Tensor) -> Tensor:
        return (lookup(2 * x.double(), formula) - lookup(x.double(), formula)).abs().nan_to_num(0, 0, 0)

    return effect(values) > effect(largest * torch.logspace(math.log10(quiet), 0, 25)).max() * math.sqrt(quiet) / 4


def _is_wide(site: Site, values: Tensor) -> bool:
    largest = values.max().item()
    if not 0 < largest < math.inf:
        return False
    terms = site.squares.terms if site.squares else ()
    if len(terms) == 2 and not any(term.formula for term in terms):  # a complex magnitude, whatever the samples were
        return bool(_matters(site.formula, torch.tensor(largest * _QUIET), largest))
    is_filter_bank = (
        not site.squares and site.total is not site.terms and any(name == "log" for name, _ in site.formula)
    )
    quiet = _QUIET_MAGNITUDE if is_filter_bank else _QUIET
    return bool(_matters(site.formula, values[values < largest * quiet], largest, quiet).sum() > _FEW * values.numel())


def _moved(x: Tensor, steps: Sequence[Step]) -> Tensor:
    for op, rest in steps:
        x = op(x, *rest)
    return x


def _part(term: Term, gain: float) -> Tensor:
    x = tensor_of(term.source)
    formula = term.formula if term.gain == gain else then(term.formula, affine(math.sqrt(term.gain / gain), 0.0))
    return _moved(call(term.source.graph, lookup, x, formula) if formula else x, term.steps)


def _sum_of(site: Site) -> tuple[WideSum, float]:
    """The sum without the offset that all its channels have, and that offset."""
    parts, degree, gain, offset = [tensor_of(site.terms)], 1, 1.0, 0.0
    if site.squares:
        gain, offset = max(term.gain for term in site.squares.terms), site.squares.offset
        parts, degree = [_part(term, gain) for term in site.squares.terms], 2
    if site.total is site.terms:
        return WideSum(parts, degree, gains=(gain,)), offset
    if site.total.target in WEIGHTED:
        _, weight, bias, *geometry = arguments(site.total)
    else:
        dims: Any = site.total.args[1]
        kept = [dim for dim in range(parts[0].dim()) if dim not in dims]
        rows = [parts[0].shape[dim] for dim in kept] or [1]
        parts = [x.permute([*kept, *dims]).reshape(*rows, -1) for x in parts]
        weight, bias, geometry = torch.ones(1, parts[0].shape[-1]), torch.zeros(1), []
    offsets = bias + offset * weight.flatten(1).sum(1)
    total = WideSum(parts, degree, None, geometry, 1 if geometry else -1, (gain,), (offsets - offsets.min()).tolist())
    return _with_weight(total, weight), offsets.min().item()


def _with_weight(total: WideSum, weight: Tensor) -> WideSum:
    """Each output channel's largest weight goes into its gain."""
    peaks = weight.flatten(1).amax(1)
    peaks = peaks.where(peaks > 0, peaks.max())
    rows = (weight.flatten(1) / peaks[:, None]).reshape(weight.shape)
    return total._replace(weight=rows, gains=(peaks * torch.tensor(total.gains)).tolist())


def _fused(site: Site, fused: list[Node]) -> Tensor:
    total, offset = _sum_of(site)
    result = call(site.node.graph, wide_lookup, *total, then(affine(1.0, offset), site.formula))
    fused.append(result.node)
    if total.weight is not None:
        result.node.args[2].meta["fixed_encoding"] = _FILTER
    return _moved(result if result.shape == shape_of(site.total) else result.reshape(shape_of(site.total)), site.steps)


def _products(node: Node, steps: tuple[Step, ...] = ()) -> list[tuple[Any, Node, tuple[Step, ...]]] | None:
    """If `node` is only ever a factor: each product, its other factor, and the views in between."""
    found = []
    for user in node.users:
        others = [x for x in user.all_input_nodes if x is not node and not is_constant(x)]
        if user.target is aten.mul.Tensor and others:
            found.append((user, others[0], steps))
        elif user.target in VIEWS and (further := _products(user, (*steps, (user.target, user.args[1:])))):
            found += further
        else:
            return None
    return found


def _multiply_by_roots(node: Any, formula: Formula, values: Tensor) -> None:
    """x * f -> x * sqrt(f) * sqrt(f), for a factor that is largest where x is smallest and so must be exact in both."""
    values = values.double()
    ends = torch.stack([max(values[values > 0].min() / 16, values.max() * _LOWEST), values.max()])
    highest, lowest = lookup(ends, formula).tolist()
    in_silence = lookup(values.min(), formula).item()
    if not 0 < lowest * _WIDEST_FACTOR < max(highest, in_silence) or not (products := _products(node)):
        return
    node.update_arg(len(node.args) - 1, then(node.args[-1], SQUARE_ROOT))
    # In silence the factor may be far larger. It then multiplies zeros, so it is left to saturate.
    node.meta["fixed_encoding"] = Encoding(torch.int16, torch.tensor(math.sqrt(highest) / 32767).item())
    for product, other, steps in products:

        def twice(x: Node = other, steps: Sequence[Step] = steps) -> Tensor:
            root = _moved(Symbol(node), steps)
            half: Any = Symbol(x) * root
            x.meta["wide"] = half.node.meta["wide"] = True
            return half * root

        replace_node(product, twice)


@transforms(needs=("no checkpoint",))
def keep_dynamic_range(graph: Graph, calibration: Calibration, hardware: Hardware) -> list[Node]:
    """squares, a sum or filter bank, then a logarithm, root or reciprocal -> one operator with a 32-bit sum"""
    sites = [site for node in graph.nodes if (site := site_of(node))]
    values = values_of(graph, calibration, {site.total for site in sites})
    fused: list[Node] = []
    for site in reversed(sites):  # a later site may read an earlier one's result, or leave it unused
        if site.node.users and _is_wide(site, values[site.total]):
            replace_node(site.node, partial(_fused, site, fused))
            _multiply_by_roots(fused[-1], site.formula, values[site.total])
    return fused


def _with_band_gains(total: WideSum, axis: int, gains: Tensor) -> WideSum | None:
    """The same sum, for parts whose channels on `axis` were multiplied by `gains`."""
    losses = gains**-total.degree
    if total.weight is None:
        return total._replace(axis=axis, gains=(losses * total.gains[0]).tolist())
    if axis != total.axis % total.parts[0].dim() or total.weight.shape[1] != len(gains):
        return None
    return _with_weight(total, (total.weight.movedim(1, -1) * losses).movedim(-1, 1))


def _in_integers(total: WideSum, parts: list[Tensor], formula: Formula) -> Tensor:
    """What 16-bit parts and an 8-bit filter would give."""
    encoding = Encoding(torch.int16, max(x.abs().max().item() for x in parts) / 16384)
    weight = None if total.weight is None else _FILTER.rounded(total.weight)
    rounded = [encoding.rounded(x) for x in parts]
    return torch.vmap(lambda parts: wide_lookup(*total._replace(parts=parts, weight=weight), formula))(rounded)


@transforms(needs=("real data", "free weights", "no checkpoint"))
def amplify_quiet_bands(graph: Graph, calibration: Calibration, hardware: Hardware) -> list[Node]:
    """a filter bank, then its power -> a gain for each band in the bank's weights, undone in the 32-bit sum"""
    sources: dict[Any, list[tuple[Any, int]]] = {}
    for node in graph.find_nodes(op="call_function", target=wide_lookup):
        found = [layer_under(part) for part in node.args[0]]
        if None not in found and len({each[1] for each in found if each}) == 1:
            sources[node] = [each for each in found if each]
    values = values_of(graph, calibration, {x for node in sources for x in (node, *node.args[0])}, most=32)
    changed = []
    for node, layers in sources.items():
        total, formula, axis = WideSum(*map_arg(node.args[:-1], tensor_of)), node.args[-1], layers[0][1]
        parts = [values[part].movedim(axis + 1, -1) for part in node.args[0]]
        peaks = torch.stack(parts).abs().flatten(0, -2).amax(0)
        peaks = F.max_pool1d(peaks[None], _NEIGHBOURS, 1, _NEIGHBOURS // 2)[0]
        gains = 2 ** (peaks.max() / peaks / 2).clamp(1, _MOST_GAIN).log2().floor()
        if (amplified := _with_band_gains(total, axis, gains)) is None:
            continue
        plain = _in_integers(total, [x.movedim(-1, axis + 1) for x in parts], formula)
        better = _in_integers(amplified, [(x * gains).movedim(-1, axis + 1) for x in parts], formula)
        before, after = ((y - values[node]).nan_to_num(0, 0, 0).abs().mean() for y in (plain, better))
        if not after < 0.7 * before or before < 1e-3 * values[node].nan_to_num(0, 0, 0).std():
            continue
        for constant in (constant for layer, _ in layers for constant in layer.args[1:3]):
            set_constant(constant, (constant.meta["val"].movedim(0, -1) * gains).movedim(-1, 0))
        if amplified.weight is not None:
            set_constant(node.args[2], amplified.weight)
        node.args = (*node.args[:4], amplified.axis, amplified.gains, *node.args[6:])
        changed.append(layers[0][0])
    return changed
