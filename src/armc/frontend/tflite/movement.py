"""Operators that make, describe or move tensors."""

from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from armc.frontend.foreign import indexing, windows
from armc.frontend.foreign.layout import channels_first, channels_last
from armc.frontend.foreign.operands import counted, new_shape, numbers, require
from armc.frontend.tflite.table import OPERATORS, Operator, reads, without_options

_PLAIN: dict[str, Operator] = {
    "SHAPE": lambda x: torch.tensor(x.shape),
    "RANK": lambda x: torch.tensor(x.dim()),
    "RANGE": counted,
    "FILL": lambda shape, value: value.reshape(()).expand(new_shape(shape)).contiguous(),
    "ZEROS_LIKE": lambda x: torch.zeros(x.shape),
    "BROADCAST_TO": lambda x, shape: x.expand(new_shape(shape)),
    "BROADCAST_ARGS": lambda a, b: torch.tensor(torch.broadcast_shapes(new_shape(a), new_shape(b))),
    "EXPAND_DIMS": lambda x, axis: x.unsqueeze(numbers(axis, "axis")[0]),
    "TRANSPOSE": lambda x, order: x.permute(numbers(order, "order")),
    "TILE": lambda x, repeats: x.repeat(numbers(repeats, "repeats")),
    "REVERSE_V2": lambda x, axes: x.flip(numbers(axes, "axes")),
    "GATHER_ND": lambda x, indices: indexing.gathered_by_tuples(x, indices),
    "EMBEDDING_LOOKUP": lambda indices, table: table.index_select(0, indices.long()),
}
OPERATORS |= {name: without_options(function) for name, function in _PLAIN.items()}
OPERATORS |= {
    "CONCATENATION": lambda options, *pieces: torch.cat(pieces, options.axis if options else 0),
    "PACK": lambda options, *pieces: torch.stack(pieces, options.axis),
    "UNPACK": lambda options, x: list(x.unbind(options.axis)),
    "SQUEEZE": lambda options, x: x.squeeze(options.squeezeDims) if options and options.squeezeDims else x.squeeze(),
    "DEPTH_TO_SPACE": lambda options, x: channels_last(indexing.depth_to_space(channels_first(x), options.blockSize)),
    "SPACE_TO_DEPTH": lambda options, x: channels_last(indexing.space_to_depth(channels_first(x), options.blockSize)),
}


def _pairs(amounts: Tensor) -> list[tuple[int, int]]:
    flat = numbers(amounts, "amounts")
    return list(zip(flat[::2], flat[1::2], strict=True))


@reads("RESHAPE")
def reshape(options: Any, x: Tensor, shape: Tensor | None = None) -> Tensor:
    if shape is not None and shape.dim() == 1:
        return x.reshape(numbers(shape, "shape"))
    return x.reshape([] if options.newShape == [0] else options.newShape or [])  # older files' way to write a scalar


@reads("PAD", "PADV2")
def pad(_: Any, x: Tensor, amounts: Tensor, value: Tensor | None = None) -> Tensor:
    return windows.padded(x, _pairs(amounts), value=(numbers(value, "value") or [0])[0])


@reads("MIRROR_PAD")
def mirror_pad(options: Any, x: Tensor, amounts: Tensor) -> Tensor:
    if options.mode == schema.MirrorPadMode.REFLECT:
        return windows.padded(x, _pairs(amounts), "reflect")
    for axis, (before, after) in enumerate(_pairs(amounts)):
        first, last = x.narrow(axis, 0, before), x.narrow(axis, x.shape[axis] - after, after)
        x = torch.cat([first.flip(axis), x, last.flip(axis)], axis) if before or after else x
    return x


@reads("SPLIT")
def split(options: Any, axis: Tensor, x: Tensor) -> list[Tensor]:
    (dim,) = numbers(axis, "axis")
    return indexing.pieces(x, [x.shape[dim] // options.numSplits] * options.numSplits, dim)


@reads("SPLIT_V")
def split_by_sizes(_: Any, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    (dim,), given = numbers(axis, "axis"), numbers(sizes, "sizes")
    return indexing.pieces(x, [x.shape[dim] - sum(given) - 1 if size == -1 else size for size in given], dim)


@reads("SLICE")
def slice_(_: Any, x: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
    for axis, (start, size) in enumerate(zip(numbers(starts, "bounds"), numbers(sizes, "bounds"), strict=True)):
        x = indexing.sliced(x, axis, start, None if size == -1 else start + size, 1)
    return x


@reads("STRIDED_SLICE")
def strided_slice(options: Any, x: Tensor, *bounds: Tensor) -> Tensor:
    """Bit n of each mask says what entry n of the bounds means."""
    entries = list(zip(*(numbers(each, "bounds") for each in bounds), strict=True))
    axis = 0
    for index, (start, end, step) in enumerate(entries):
        bit = 1 << index
        if options.ellipsisMask & bit:
            axis = x.dim() - (len(entries) - index - 1) + (options.newAxisMask >> index + 1).bit_count()
        elif options.newAxisMask & bit:
            x = x.unsqueeze(axis)
            axis += 1
        elif options.shrinkAxisMask & bit:
            x = x.select(axis, 0 if options.beginMask & bit else start)
        else:
            end = None if options.endMask & bit else start + end if options.offset else end
            x = indexing.sliced(x, axis, None if options.beginMask & bit else start, end, step)
            axis += 1
    return x


@reads("DYNAMIC_UPDATE_SLICE")
def update_slice(_: Any, x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    return _updated(x, update, numbers(starts, "bounds"), 0)


def _updated(x: Tensor, update: Tensor, starts: list[int], axis: int) -> Tensor:
    if x.shape == update.shape:
        return update
    size = update.shape[axis]
    start = min(max(starts[axis], 0), x.shape[axis] - size)
    before, old, after = indexing.pieces(x, [start, size, x.shape[axis] - start - size], axis)
    return torch.cat([before, _updated(old, update, starts, axis + 1), after], axis)


@reads("GATHER")
def gather(options: Any, x: Tensor, indices: Tensor) -> Tensor:
    require(not options.batchDims, "a batch of indices")
    return indexing.gathered(x, options.axis, indices, may_be_negative=False)


@reads("ONE_HOT")
def one_hot(options: Any, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    return indexing.one_hot(indices, numbers(depth, "depth")[0], on, off, options.axis)


@reads("SPACE_TO_BATCH_ND")
def space_to_batch(_: Any, x: Tensor, block: Tensor, amounts: Tensor) -> Tensor:
    x = windows.padded(x, [*_pairs(amounts), (0, 0)])
    for axis, size in reversed(list(enumerate(numbers(block, "block"), 1))):
        x = x.unflatten(axis, (-1, size)).movedim(axis + 1, 0).flatten(0, 1)
    return x


@reads("BATCH_TO_SPACE_ND")
def batch_to_space(_: Any, x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    for axis, (size, (before, after)) in enumerate(zip(numbers(block, "block"), _pairs(crops), strict=True), 1):
        x = x.unflatten(0, (size, -1)).movedim(0, axis + 1).flatten(axis, axis + 1)
        x = indexing.sliced(x, axis, before, x.shape[axis] - after, 1)
    return x
