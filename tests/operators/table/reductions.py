"""Reductions and normalisation."""

import torch
import torch.nn.functional as F
from torch import nn

from ..case import Case, distinct, flags, integers, uniform

X, IMAGE = (3, 4, 5), (2, 4, 5, 6)
WHOLE = integers(-1000, 1000, *X)

CASES = [
    Case("sum", lambda x: (x.sum(), x.sum(1), x.sum((0, -1), keepdim=True), x.sum(-1)), X),
    Case("sum_long", lambda x: (x.sum(), x.sum(0), x.t().sum(1)), uniform(0, 1, 40000, 2)),
    Case("sum_wide", lambda x: (x.sum(0), x.mean(1)), uniform(0, 1, 2, 70000)),
    Case(
        "sum_of_integers", lambda x, b: (x.sum(1), x.sum(), b.sum(-1), x.sum(0, dtype=torch.float32)), WHOLE, flags(*X)
    ),
    Case("mean", lambda x: (x.mean((2, 3)), x.mean(1, True), x.mean(0), x.abs().mean()), IMAGE),
    Case("mean_rank_7", lambda x: x.mean((0, 2, 4, 6)), (2, 3, 2, 2, 2, 2, 3)),
    Case("var", lambda x: (x.var(), x.var(1, correction=0), x.var((0, 2), keepdim=True), *torch.var_mean(x, -1)), X),
    Case("std", lambda x: (x.std(), x.std(1, False), *torch.std_mean(x, -1)), X),
    Case("prod", lambda x: (x.prod(1), x.prod(-1, True), x[0, 0].prod()), uniform(0.6, 1.4, *X)),
    Case("amax", lambda x: (x.amax(1), x.amax((0, 2), True), x.max(), x.amin(-1), x.min(), *x.aminmax(dim=0)), X),
    Case("amax_long", lambda x: (x.amax(0), x.amax(), x.t().amin(1)), (40000, 2)),
    Case("max_with_indices", lambda x: (*x.max(1), *x.min(-1, True)), distinct(*X)),
    Case("argmax", lambda x: (x.argmax(), x.argmax(0), x.argmax(-1, True), x.argmin(1), x.argmin()), distinct(*X)),
    Case("argmax_long", lambda x: x.argmax(-1), integers(-128, 127, 2, 40000, dtype=torch.int8)),
    Case("extremes_of_integers", lambda x: (x.amax(1), x.amin(), x.argmax(-1), x.argmin(0)), integers(-3, 3, *X)),
    Case("any_all", lambda b: (b.any(), b.any(0), b.all(0, True), b.all(), b.any((0, 1)), b.amax(0)), flags(*X)),
    Case("any_of_numbers", lambda x: (x.any(0), x.all(-1), x.count_nonzero(1)), integers(0, 2, *X)),
    Case("cumsum", lambda x, n: (x.cumsum(1), x.clone().cumsum_(-1), n.cumsum(0)), X, WHOLE),
    Case("cumsum_long", lambda x: x.cumsum(0), uniform(0, 1, 600)),
    Case("topk", lambda x: (*x.topk(3), *x.topk(2, 0, largest=False)), distinct(*X)),
    Case("topk_rank_0", lambda x: x.topk(1), ()),
    Case("topk_many", lambda x: x.topk(7).values, (1, 4, 8, 8), only=("u55",)),
    Case("topk_of_integers", lambda x: x.topk(5).values, WHOLE),
    Case("softmax", lambda x: (x.softmax(-1), x.softmax(0), F.softmin(x, 1)), X),
    Case("softmax_long", lambda x: (x * 3).softmax(-1), (2, 5000), slack=9),
    Case("log_softmax", lambda x: (x.log_softmax(-1), x.log_softmax(0), x.logsumexp(1)), X),
    Case(
        "vector_norm",
        lambda x: [torch.linalg.vector_norm(x, p, 1) for p in (2, 1, 3, torch.inf)] + [x.norm()],
        X,
        slack=2,
    ),
    Case("normalize", lambda x: F.normalize(x, dim=-1), X),
    Case("cosine_similarity", lambda x, y: F.cosine_similarity(x, y, -1), X, (4, 5)),
    Case("batch_norm", nn.BatchNorm2d(4), IMAGE),
    Case("batch_norm_1d", nn.BatchNorm1d(4, affine=False), (3, 4)),
    Case("batch_norm_untracked", nn.BatchNorm1d(4, track_running_stats=False), X),
    Case("layer_norm", nn.LayerNorm(16), (2, 3, 16)),
    Case("layer_norm_2d", nn.LayerNorm((5, 6), elementwise_affine=False), IMAGE),
    Case("group_norm", nn.GroupNorm(2, 4), IMAGE),
    Case("instance_norm", nn.InstanceNorm2d(4, affine=True), IMAGE),
    Case("instance_norm_tracked", nn.InstanceNorm1d(4, track_running_stats=True), X),
    Case("rms_norm", nn.RMSNorm(16), (2, 3, 16)),
    Case("local_response_norm", nn.LocalResponseNorm(3, 0.5), IMAGE),
]
