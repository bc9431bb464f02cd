"""Rewrites that make any TOSA graph smaller. Each keeps every integer as it is."""

import itertools
import math
from dataclasses import replace

import torch

from armc.registry import rewrites
from armc.tosa.builder import replaced
from armc.tosa.convolution import CONVOLUTIONS, Convolution
from armc.tosa.driver import Rewriter
from armc.tosa.executor import ELEMENTWISE
from armc.tosa.ir import Value


def under_reshapes(value: Value) -> Value:
    while value.op == "RESHAPE":
        value = value.inputs[0]
    return value


@rewrites("tosa", "RESHAPE")
def merge_reshapes(g: Rewriter, value: Value) -> Value | None:
    """RESHAPE, RESHAPE -> RESHAPE"""
    (x,) = value.inputs
    if x.op == "RESHAPE":
        return g.repeat(value, x.inputs[0])
    return x if (x.shape, x.encoding) == (value.shape, value.encoding) else None


@rewrites("tosa", "RESHAPE", "TRANSPOSE", "SLICE", "PAD", "TILE", "CAST", "RESCALE")
def share_operators(g: Rewriter, value: Value) -> Value | None:
    """the same operator on the same value twice -> once"""
    if value.dtype is torch.int32 and value.op == "RESCALE":  # it is part of its reader
        return None
    attrs = [tuple(a.flatten().tolist()) if isinstance(a, torch.Tensor) else a for a in value.attrs.values()]
    first = g.seen.setdefault((value.op, value.inputs, value.encoding, *attrs), value)
    return None if first is value else first


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@rewrites("tosa", "TRANSPOSE")
def merge_transposes(g: Rewriter, value: Value) -> Value | None:
    """TRANSPOSE, RESHAPE, TRANSPOSE -> TRANSPOSE"""
    middle, first = value.inputs[0], under_reshapes(value.inputs[0])
    if first.op != "TRANSPOSE" or first.encoding != value.encoding or value.attrs.get("settled"):
        return None
    # Cut the tensor in between wherever either transpose cuts it. That works if each cut divides the next.
    cuts = sorted({middle.size, *_strides(middle.shape), *_strides(first.shape)}, reverse=True)
    if any(outer % inner for outer, inner in itertools.pairwise(cuts)):
        return None

    def pieces(shape: tuple[int, ...], axis: int) -> list[int]:
        low = _strides(shape)[axis]
        return [index for index, cut in enumerate(cuts[1:]) if low <= cut < low * shape[axis]]

    before = [i for axis in range(len(first.shape)) for i in pieces(first.shape, first.attrs["perms"].index(axis))]
    after = [i for axis in value.attrs["perms"] for i in pieces(middle.shape, axis)]
    if len(before) > 6:
        return None
    return g.shuffle(first.inputs[0], [cuts[i] // cuts[i + 1] for i in before], [before.index(i) for i in after])


@rewrites("tosa", "CLAMP", "TABLE")
def hoist_activations(g: Rewriter, value: Value) -> Value | None:
    """RESHAPE or TRANSPOSE, then CLAMP or TABLE -> the other way round"""
    # An activation is free on the result of the operator directly before it.
    (x,) = value.inputs
    if not g.private(x, "RESHAPE", "TRANSPOSE") or value.dtype is torch.int32:
        return None
    source = x.inputs[0]
    if not g.private(source, "RESCALE", "RESHAPE", "TRANSPOSE"):
        return None
    return g.emit(x.op, [g.repeat(value, source, shape=source.shape)], x.shape, value.encoding, **x.attrs)


@rewrites("tosa", "RESCALE")
def hoist_wide_tables(g: Rewriter, value: Value) -> Value | None:
    """RESHAPE, 16-bit TABLE -> the other way round"""
    (table,) = value.inputs
    if not g.private(table, "TABLE") or table.dtype is not torch.int32 or not g.private(table.inputs[0], "RESHAPE"):
        return None
    source = table.inputs[0].inputs[0]
    if not g.private(source, "RESCALE"):
        return None
    return g.repeat(value, g.repeat(table, source, shape=source.shape), shape=source.shape)


@rewrites("tosa", "RESCALE")
def sink_reshapes(g: Rewriter, value: Value) -> Value | None:
    """x + RESHAPE(f(RESHAPE(x))) -> the sum in the inner shape, then RESHAPE"""
    # Then every reader of x sees one shape, and nothing has to be copied.
    (total,) = value.inputs
    if not g.private(total, "ADD", "SUB", "MUL") or value.attrs["per_channel"]:
        return None
    if any(x.op != "RESCALE" or x.shape != value.shape for x in total.inputs):
        return None
    for branch, other in (total.inputs, total.inputs[::-1]):
        inner, shortcut = branch.inputs[0], other.inputs[0]
        shape = under_reshapes(inner).shape
        is_reshaped_already = ("RESHAPE", (under_reshapes(shortcut),), shortcut.encoding, shape) in g.seen
        if g.private(inner, "RESHAPE") and shape != value.shape and is_reshaped_already:
            operands = (g.repeat(x, g.reshape(x.inputs[0], shape), shape=shape) for x in total.inputs)
            return g.repeat(value, g.repeat(total, *operands, shape=shape), shape=shape)
    return None


@rewrites("tosa", "CLAMP", "TABLE", "RESCALE")
def merge_tables(g: Rewriter, value: Value) -> Value | None:
    """8-bit CLAMP, TABLE and RESCALE in a row -> one TABLE"""

    def is_step(x: Value) -> bool:
        is_narrow = x.dtype is torch.int8 and len(x.inputs) == 1 and x.inputs[0].dtype is torch.int8
        return is_narrow and x.op in ELEMENTWISE and not x.attrs.get("per_channel")

    (middle,) = value.inputs
    if not is_step(value) or not is_step(middle) or g.readers[middle] > 1:
        return None
    codes = g.constant(torch.arange(-128, 128, dtype=torch.int8))
    entries = g.repeat(value, g.repeat(middle, codes, shape=(256,)), shape=(256,)).data
    return g.table(middle.inputs[0], entries, value.encoding)


@rewrites("tosa", *CONVOLUTIONS)
def fold_padding(g: Rewriter, value: Value) -> Value | None:
    """PAD, convolution -> a convolution that pads"""
    x, weight, bias = value.inputs
    pad = under_reshapes(x)
    if pad.op != "PAD" or pad.attrs["pad_const"].item() != value.attrs["input_zp"].item():
        return None
    padding = pad.attrs["padding"]
    own = next(axis for axis in range(len(pad.shape)) if padding[2 * axis] or padding[2 * axis + 1])
    place = (pad.shape[own], _strides(pad.shape)[own])
    axis = next((axis for axis in (1, 2) if (x.shape[axis], _strides(x.shape)[axis]) == place), None)
    if axis is None:
        return None
    amounts = list(value.attrs["pad"])
    amounts[2 * axis - 2] += padding[2 * own]
    amounts[2 * axis - 1] += padding[2 * own + 1]
    taps = weight.shape[axis - (value.op != "CONV2D")]
    if max(amounts[2 * axis - 2 : 2 * axis]) > (taps - 1) * value.attrs["dilation"][axis - 1]:
        return None
    source = g.reshape(pad.inputs[0], replaced(x.shape, axis, -1))
    return g.emit(
        value.op, [source, weight, bias], value.shape, value.encoding, **value.attrs | {"pad": tuple(amounts)}
    )


def moved_positions(transpose: Value) -> torch.Tensor:
    """For each element of a transpose's result, where it was."""
    source = transpose.inputs[0]
    return torch.arange(source.size).reshape(source.shape).permute(transpose.attrs["perms"]).reshape(-1)


@rewrites("tosa", "RESCALE")
def transpose_weights(g: Rewriter, value: Value) -> Value | None:
    """TRANSPOSE within the channels, 1x1 convolution -> a convolution with reordered weights"""
    if (found := Convolution.match(value)) is None:
        return None
    layer, x = found
    transpose = under_reshapes(x)
    if transpose.op != "TRANSPOSE" or layer.depthwise:
        return None
    positions = moved_positions(transpose).reshape(-1, x.shape[3])
    if not torch.equal(positions // x.shape[3], torch.arange(len(positions))[:, None].expand_as(positions)):
        return None
    weight = layer.weight[..., positions[0].argsort()]
    return replace(layer, weight=weight).build(g, g.relabel(g.reshape(transpose.inputs[0], x.shape), x.encoding))
