"""Operators that make, describe or move tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from armc.frontend.foreign import indexing, windows
from armc.frontend.foreign.operands import (
    counted,
    new_shape,
    numbers,
    require,
)
from armc.frontend.onnx.table import OPERATORS, Context, reads
from armc.graph.symbol import is_constant

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}

OPERATORS |= {
    "Identity": lambda x: [x],
    "Size": lambda x: torch.tensor(x.numel()),
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Concat": lambda *pieces, axis: torch.cat(pieces, axis),
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.dim())))),
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Range": lambda start, limit, delta, *, stash_type=1: counted(start, limit, delta),
    "SpaceToDepth": lambda x, *, blocksize: indexing.space_to_depth(x, blocksize),
    "Tile": lambda x, repeats: x.repeat(numbers(repeats, "repeats")),
    "Gather": lambda x, indices, *, axis=0: indexing.gathered(x, axis, indices),
    "GatherElements": lambda x, indices, *, axis=0: x.gather(axis, indexing.wrapped(indices, x.shape[axis])),
    "SequenceConstruct": lambda *items: [list(items)],
    "SequenceEmpty": lambda *, dtype=None: [[]],
    "SequenceAt": lambda items, position: items[numbers(position, "position")[0]],
    "SequenceLength": lambda items: torch.tensor(len(items)),
    "ConcatFromSequence": lambda items, *, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(items, axis),
}


@reads("Constant")
def constant(
    *,
    value: Tensor | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    if value is not None:
        return value
    if value_int is None and value_ints is None:
        return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32)
    return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)


@reads("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(new_shape(shape)).contiguous()


@reads("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, new_shape(shape)))


@reads("Reshape")
def reshape(x: Tensor, shape: Any, *, allowzero: int = 0) -> Tensor:
    sizes = numbers(shape, "shape")
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)])


@reads("Squeeze")
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    return x.squeeze(numbers(axes, "axes")) if numbers(axes, "axes") else x.squeeze()


@reads("Unsqueeze")
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    new = numbers(axes, "axes")
    for axis in sorted(axis % (x.dim() + len(new)) for axis in new):
        x = x.unsqueeze(axis)
    return x


@reads("Slice")
def slice_(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends = numbers(starts, "bounds"), numbers(ends, "bounds")
    axes, steps = numbers(axes, "axes") or range(len(starts)), numbers(steps, "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = indexing.sliced(x, axis, max(start, -x.shape[axis]), end, step)
    return x


@reads("Split")
def split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, context: Context) -> list[Tensor]:
    size = math.ceil(x.shape[axis] / context.outputs)
    equal = [min(size, max(x.shape[axis] - index * size, 0)) for index in range(context.outputs)]
    return indexing.pieces(x, numbers(split, "sizes") or equal, axis)


@reads("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    if split is None:
        return [list(x.split(1, axis) if keepdims else x.unbind(axis))]
    sizes = numbers(split, "sizes")
    return [indexing.pieces(x, sizes, axis) if split.dim() else list(x.split(sizes[0], axis))]


@reads("SequenceInsert")
def sequence_insert(items: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Any]:
    (at,) = numbers(position, "position") or [len(items)]
    return [[*items[:at], x, *items[at:]]]


@reads("Pad")
def pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Tensor:
    amounts, pairs = numbers(pads, "amounts"), [(0, 0)] * x.dim()
    for index, axis in enumerate(numbers(axes, "axes") or range(x.dim())):
        pairs[axis] = amounts[index], amounts[index + len(amounts) // 2]
    return windows.padded(x, pairs, _PAD_MODES[mode], (numbers(value, "value") or [0])[0])


@reads("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return (indexing.depth_to_space if mode == "DCR" else torch.pixel_shuffle)(x, blocksize)


@reads("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        return torch.stack([gather_nd(*pair, batch_dims=batch_dims - 1) for pair in zip(x, indices, strict=True)])
    return indexing.gathered_by_tuples(x, indices)


@reads("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    require(reduction in ("none", "add"), f"the reduction {reduction}")
    return x.index_put(indexing.columns(indices, x.shape), updates, accumulate=reduction == "add")


@reads("ScatterElements", "Scatter")
def scatter(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    require(reduction in ("none", "add"), f"the reduction {reduction}")
    put = torch.scatter_add if reduction == "add" else torch.scatter
    return put(x, axis, indexing.wrapped(indices, x.shape[axis]), updates)


@reads("Trilu")
def triangle(x: Tensor, diagonal: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, *numbers(diagonal, "diagonal"))


@reads("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count = int(numbers(depth, "depth")[0])
    return indexing.one_hot(indexing.wrapped(indices, count), count, values[1], values[0], axis)


@reads("NonZero")
def nonzero(x: Tensor) -> Tensor:
    require(is_constant(x), "a result whose shape depends on the data")
    return x.nonzero().t()
