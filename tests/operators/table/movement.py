"""Moving, indexing and creating tensors."""

import torch
import torch.nn.functional as F

from ..case import Case, fixed, flags, indices, integers

X, IMAGE = (3, 4, 5), (2, 4, 6, 6)
SCATTERED = torch.arange(300) * 7 % 300


def assigned(x, index, new):
    x = x.clone()
    x[index] = new
    return x


def moved(x):
    return (
        x.permute(2, 0, 1),
        torch.cat([x, x], 1)[:, 1::3],
        x.flip(-1),
        x[:, :1].expand(X),
        F.pad(x, (1, 2)),
        x[[2, 0]],
    )


def unique(length, count):
    return lambda: torch.randperm(length)[:count]


CASES = [
    Case("view", lambda x: (x.view(-1, 10), x.flatten(1), x.unflatten(1, (2, 2)), x.reshape(5, 12).t()), X),
    Case("squeeze", lambda x: (x.squeeze(), x.squeeze(0), x.unsqueeze(-1), x.clone().unsqueeze_(1)), (1, 4, 1, 5)),
    Case("permute", lambda x: (x.permute(3, 1, 0, 2), x.transpose(1, 2), x.movedim(0, -1), x.mT), IMAGE),
    Case("permute_in_place", lambda x: (x * 2).transpose_(0, 1), X),
    Case("permute_rank_8", lambda x: x.permute(7, 5, 3, 1, 6, 4, 2, 0), (2,) * 8),
    Case("permute_long", lambda x: x.t(), (70000, 2)),
    Case("expand", lambda x: (x.expand(2, 3, 4, 5), x.expand(-1, 2, -1), x.repeat(2, 3, 1), x.tile(2)), (3, 1, 5)),
    Case("repeat_interleave", lambda x: (x.repeat_interleave(2, 1), x.repeat_interleave(3)), X),
    Case("cat", lambda x, y: (torch.cat([x, y]), torch.cat([x, fixed(3, 4, 2), y], -1), torch.cat([x[:0], y])), X, X),
    Case("cat_many", lambda x: torch.cat([x] * 70, 1), (2, 3)),
    Case("stack", lambda x, y: (torch.stack([x, y]), torch.stack([x, y, x], -1), torch.hstack([x, y])), X, X),
    Case("split", lambda x: (*x.split(2, -1), *x.split([1, 3], 1), *x.chunk(2), *x.unbind(), *x.tensor_split(2)), X),
    Case(
        "slice", lambda x: (x[1:], x[..., -3:-1], x[:, ::2, 1::3], x[:, 1:99], x.narrow(2, 1, 2), x[1], x[..., -1]), X
    ),
    Case("flip_roll", lambda x: (x.flip(0), x.flip(1, 3), x.roll(2, -1), x.roll((1, -2), (1, 2)), x.roll(7)), IMAGE),
    Case("unfold", lambda x: (x.unfold(2, 3, 1), x.unfold(1, 2, 2), x.unfold(-1, 2, 3)), X),
    Case("im2col", lambda x: F.unfold(x, 2, 1, 1, 2), (1, 2, 4, 4)),
    Case("as_strided", lambda x: (x.as_strided((3, 3), (5, 2), 1), x.diagonal(1, 1, 2)), X),
    Case("triangles", lambda x: (x.tril(), x.triu(1), x.clone().tril_(-1)), X),
    Case("pad", lambda x: (F.pad(x, (1, 2)), F.pad(x, (0, 1, 2, 0, 1, 1), value=1.5), F.pad(x, (-1, 2, 1, -2))), X),
    Case("pad_modes", lambda x: [F.pad(x, (1, 2, 3, 0), mode) for mode in ("reflect", "replicate", "circular")], IMAGE),
    Case("pad_1d_long", lambda x: F.pad(x, (40, 40), "reflect"), (1, 2, 100)),
    Case("shuffles", lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3), F.channel_shuffle(x, 2)), IMAGE),
    Case(
        "copies",
        lambda x, y: (x.clone(), x.detach().contiguous(), x.clone().copy_(y), F.dropout(x, 0.5, False)),
        X,
        (5,),
    ),
    Case("move_bools", moved, flags(*X)),
    Case("move_int64", moved, integers(-(10**6), 10**6, *X, dtype=torch.int64)),
    Case("move_uint8", moved, integers(0, 255, *X, dtype=torch.uint8)),
    Case(
        "gather",
        lambda x, i: (x.gather(1, i), x.gather(-1, i), x.take_along_dim(i[:1, :, :1], 1)),
        X,
        indices(4, 2, 3, 5),
    ),
    Case("index_select", lambda x, i: (x.index_select(0, i), x.index_select(-1, i)), X, indices(3, 4)),
    Case("index", lambda x, i, j: (x[i], x[:, i, j], x[i, :, j], x[i - 3]), X, indices(3, 2), indices(5, 3, 1)),
    Case(
        "index_integers", lambda x, b, i: (x[i], b[:, i]), integers(-(2**31), 2**31 - 1, *X), flags(*X), indices(3, 2)
    ),
    Case("index_constant", lambda x: (x[[2, 0, 0]], x[:, [0, 1], [4, 2]], x[..., torch.tensor([[1], [3]])]), X),
    Case("index_constant_scattered", lambda x: x[:, SCATTERED], (2, 300)),
    Case("index_put", lambda x, i, y: (assigned(x, i, y), x.index_put((i,), y, True)), X, unique(3, 2), (2, 4, 5)),
    Case("index_put_points", lambda x, i: assigned(x, (i, i + 1), 2.0), X, unique(3, 2)),
    Case("index_put_mask", lambda x, m: assigned(x, m, 0.5), X, flags(3, 4)),
    Case(
        "index_copy",
        lambda x, i, y: (x.index_copy(1, i, y), x.clone().index_copy_(1, torch.tensor([3, 0]), y)),
        X,
        unique(4, 2),
        (3, 2, 5),
    ),
    Case("index_copy_rank_0", lambda x, y: x.index_copy(0, torch.tensor([0]), y) + x, (), ()),
    Case("index_add", lambda x, i, y: (x.index_add(1, i, y), x.index_fill(1, i, -1)), X, indices(4, 2), (3, 2, 5)),
    Case("scatter", lambda x, i: (x.scatter(1, i, 1.0), x.scatter_add(1, i, x)), (3, 5), indices(5, 3, 1)),
    Case("one_hot", lambda i: F.one_hot(i, 5), indices(5, 2, 3)),
    Case("slice_scatter", lambda x, y: (x.slice_scatter(y, 1, 1, 3), x.slice_scatter(y, 1, step=2)), X, (3, 2, 5)),
    Case("select_scatter", lambda x, y: (x.select_scatter(y, 1, -1), assigned(x, (slice(None), 0), y)), X, (3, 5)),
    Case("full", lambda x: (x + torch.full(X, 2.0), torch.full_like(x, 3), x.new_full((2,), 1), x.clone().fill_(2)), X),
    Case("zeros_ones", lambda x: (x + torch.zeros(5), x * torch.ones(4, 1), torch.zeros_like(x), x.new_ones(2)), X),
    Case("ranges", lambda x: (x + torch.arange(5), x * torch.linspace(0, 1, 5), x + torch.eye(4, 5)), X),
    Case("scalar_tensor", lambda x: x * torch.scalar_tensor(2.5), X),
]
