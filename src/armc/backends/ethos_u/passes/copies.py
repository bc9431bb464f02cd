"""Data movement in the forms that take the fewest cycles.

Vela copies by DMA or 1x1 pooling, at about half the speed of the elementwise unit, and transposes slower still.
"""

import itertools
import math
from collections.abc import Iterator

import torch

from armc.backends.ethos_u.passes.rewriter import NARROW, NpuRewriter, Recipe
from armc.lowering.view import grid
from armc.registry import rewrites
from armc.tosa.builder import Builder
from armc.tosa.cleanup import moved_positions, under_reshapes
from armc.tosa.convolution import Convolution
from armc.tosa.ir import Value

WORTH_A_PASS = 512  # elements
_BRICK = 16  # channels, which the NPU moves together
_MAX_PIECES = 16
_MAX_MIXED = 512  # channels


def copied(g: Builder, x: Value) -> Value:
    """The quickest operator that changes nothing. For a narrow tensor, that is MAXIMUM with the lowest value."""
    if x.dtype is torch.bool:
        return g.elementwise("LOGICAL_AND", x, 1)
    if x.dtype is torch.int32:
        return g.elementwise("ADD", x, 0)
    lowest = g.full_like(x, x.encoding.limits[0])
    return g.rescale(g.elementwise("MAXIMUM", g.widen(x), g.widen(lowest)), 1, x.encoding)


def is_fresh(g: NpuRewriter, x: Value) -> bool:
    """Whether one operator computes `x` for one reader, so that it can activate it and write it anywhere."""
    while g.private(x, "CLAMP", "TABLE") or (g.private(x, "RESHAPE") and x.shape == x.inputs[0].shape):
        x = x.inputs[0]
    return g.private(x, "RESCALE", "MAX_POOL2D", "REDUCE_MAX", "RESIZE", "SELECT")


def _is_worth_copying(x: Value) -> bool:
    return x.dtype in NARROW and x.size >= WORTH_A_PASS and x.shape[-1] >= _BRICK // 4 and not x.is_constant


@rewrites("npu", "CONCAT")
def copy_pieces(g: NpuRewriter, value: Value) -> Value | None:
    """a piece that CONCAT must copy -> the same through the elementwise unit"""
    pieces = value.inputs
    slow = [x for x in pieces if not is_fresh(g, x) and x.op != "TRANSPOSE"]
    if not g.is_final or value.dtype not in NARROW:
        return None
    if math.prod(value.shape[: value.attrs["axis"]]) == 1 and value.shape[-1] % _BRICK:  # each is one run of bytes
        in_bricks = all(x.size % _BRICK == 0 and x.size >= WORTH_A_PASS // 4 for x in pieces)
        if len(slow) < len(pieces) or not in_bricks or any(g.readers[x] > 1 or x.op == "SLICE" for x in pieces):
            return None
        return g.concat([g.reshape(x, (1, 1, -1, _BRICK)) for x in pieces], 2)
    pieces = tuple(copied(g, x) if x in slow and _is_worth_copying(x) else x for x in pieces)
    return None if pieces == value.inputs else g.repeat(value, *pieces)


@rewrites("npu", "RESHAPE", "TRANSPOSE", "RESIZE")
def copy_operands(g: NpuRewriter, value: Value) -> Value | None:
    """a slice or shared tensor that Vela must copy before it reshapes or transposes it -> an elementwise copy"""
    (x,) = value.inputs
    if value.op == "RESHAPE":
        is_copied = g.readers[x] > 1 if x.op != "SLICE" else x.shape[-2:] != value.shape[-2:]
        is_copied = is_copied and x.shape != value.shape
    else:
        is_copied = x.op == "SLICE"
    return g.repeat(value, copied(g, x)) if g.is_final and is_copied and _is_worth_copying(x) else None


def _by_slices(g: NpuRewriter, shape: list[int], perms: list[int], looped: list[int]) -> Recipe:
    """One copy for each index of the `looped` axes, which are neighbours in the result. The others keep their order."""
    kept = [axis for axis in perms if axis not in looped]
    spans = [range(before + 1, axis + 1) for before, axis in itertools.pairwise([-1, *kept])]
    spare = 4 - len(kept)

    def form(x: Value) -> Value:
        x, pieces = g.reshape(x, [1] * spare + [math.prod(shape[axis] for axis in span) for span in spans]), []
        for indices in itertools.product(*(range(shape[axis]) for axis in looped)):
            index_of, piece = dict(zip(looped, indices, strict=True)), x
            for place, span in enumerate(spans, spare):
                start = sum(index_of[axis] * math.prod(shape[axis + 1 : span.stop]) for axis in span[:-1])
                piece = g.narrow(piece, place, start, shape[span[-1]])
            pieces.append(copied(g, piece))
        return g.concat(pieces, spare + perms.index(looped[0]))

    return form


def _sliced_forms(g: NpuRewriter, transpose: Value) -> Iterator[Recipe]:
    long = [axis for axis, length in enumerate(transpose.inputs[0].shape) if length > 1]
    shape = [transpose.inputs[0].shape[axis] for axis in long]
    perms = [long.index(axis) for axis in transpose.attrs["perms"] if axis in long]
    for start, end in itertools.combinations(range(len(perms)), 2):
        looped, kept = perms[start:end], perms[:start] + perms[end:]
        is_possible = kept == sorted(kept) and len(kept) <= 3 and kept[-1] == len(shape) - 1
        if is_possible and math.prod(shape[axis] for axis in looped) <= _MAX_PIECES and shape[-1] >= _BRICK // 4:
            yield _by_slices(g, shape, perms, looped)


def _mixed_forms(g: NpuRewriter, transpose: Value) -> Iterator[Recipe]:
    """A shuffle of the channels alone is a 1x1 convolution."""
    perms, source = transpose.attrs["perms"], under_reshapes(transpose.inputs[0])
    first = next(place for place, axis in enumerate(perms) if place != axis)
    channels = math.prod(transpose.shape[first:])
    if channels <= min(_MAX_MIXED, transpose.size // 4):
        weight = torch.eye(channels)[moved_positions(transpose)[:channels], None, None]
        is_image = len(source.shape) == 4 and source.shape[::3] == (1, channels)
        shape = source.shape if is_image else (1, *grid(source.size // channels), channels)
        yield lambda x: Convolution.exact(weight, x, x.encoding).build(g, g.reshape(x, shape))


@rewrites("npu", "TRANSPOSE")
def avoid_transposes(g: NpuRewriter, value: Value) -> Value | None:
    """TRANSPOSE -> copies of slices into one CONCAT, a 1x1 convolution, or one apart from the convolution before it"""
    (x,) = value.inputs
    if value.dtype not in NARROW or value.size < WORTH_A_PASS or value.attrs.get("settled"):
        return None
    forms = [lambda x: g.repeat(value, x), *_sliced_forms(g, value), *_mixed_forms(g, value)]
    key: tuple[object, ...] = (value.attrs["perms"],)
    # A convolution that writes transposed works in smaller blocks, and fetches its weights again for each.
    end = x.inputs[0] if g.private(x, "CLAMP", "TABLE") else x
    if g.private(end, "RESCALE") and (found := Convolution.match(end)):
        layer, source = found
        forms.append(lambda x: g.repeat(value, copied(g, x)))
        priced = [lambda x, form=form: form(layer.build(g, x)) for form in forms]
        choice = g.cheapest((*key, layer.geometry), source, priced)
    else:
        fuses = is_fresh(g, x)
        priced = [lambda x, form=form: form(copied(g, x) if fuses else x) for form in forms]
        choice = len(forms) > 1 and g.cheapest((*key, fuses), x, priced)
    return forms[choice](x) if choice else None
