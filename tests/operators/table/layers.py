"""Convolutions, matrix products, pooling, resizing, attention and recurrent layers."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from ..case import Case, Function, fixed, flags, indices

IMAGE, SIGNAL, VOLUME, TOKENS, HEADS = (1, 4, 9, 10), (1, 4, 21), (1, 2, 5, 6, 7), (1, 6, 8), (1, 2, 6, 8)
CAUSAL = torch.full((6, 6), -torch.inf).triu(1)
attention = F.scaled_dot_product_attention


def padding(*shape):
    """True for the first few positions."""
    return lambda: (torch.arange(shape[-1]) <= torch.randint(1, shape[-1], ())).expand(shape).clone()


def resized(mode, *settings, **options):
    return lambda x: [F.interpolate(x, mode=mode, **setting, **options) for setting in settings]


def by(*factors):
    return [{"scale_factor": factor} for factor in factors]


CASES = [
    Case("conv2d", nn.Conv2d(4, 5, 3, padding=1), IMAGE),
    Case("conv2d_strided", nn.Conv2d(4, 5, (2, 3), (2, 3), (1, 0), bias=False), IMAGE),
    Case("conv2d_same", nn.Conv2d(4, 3, (4, 2), padding="same", dilation=(1, 3)), IMAGE),
    Case("conv2d_reflecting", nn.Conv2d(4, 3, 3, padding=2, padding_mode="reflect"), IMAGE),
    Case("conv2d_grouped", nn.Conv2d(4, 6, 3, groups=2), IMAGE),
    Case("conv2d_depthwise", nn.Conv2d(4, 4, 3, 2, 1, groups=4), IMAGE),
    Case("conv2d_depth_multiplier", nn.Conv2d(4, 12, 3, groups=4), IMAGE),
    Case("conv2d_unbatched", nn.Conv2d(4, 2, 2), IMAGE[1:]),
    Case("conv2d_batch", nn.Conv2d(2, 3, 3, 2, 1), (17, 2, 5, 5)),
    Case("conv2d_wide_padding", nn.Conv2d(4, 3, (1, 2), padding=3), IMAGE),
    Case("conv2d_large_stride", nn.Conv2d(3, 4, 7, (4, 5), 3), (2, 3, 19, 23)),
    Case("conv2d_patches", nn.Conv2d(3, 8, 16, 16), (1, 3, 32, 48)),
    Case("depthwise_large_stride", nn.Conv2d(3, 3, 5, (4, 7), 2, groups=3), (1, 3, 19, 23)),
    Case("conv2d_large_dilation", nn.Conv2d(3, 4, 3, 1, 6, (6, 5)), (1, 3, 15, 17)),
    Case("depthwise_large_both", nn.Conv2d(3, 3, 3, 4, 3, 5, 3), (1, 3, 20, 21)),
    Case("conv2d_tall_kernel", nn.Conv2d(2, 3, (70, 2), padding=(3, 0)), (1, 2, 75, 3)),
    Case("conv2d_large_kernel", nn.Conv2d(1, 2, 67), (1, 1, 68, 69)),
    Case("conv2d_computed_weights", lambda x, w, b: F.conv2d(x, w, b, 2, 1, groups=2), IMAGE, (4, 2, 3, 3), (4,)),
    Case("conv2d_norm_relu", nn.Sequential(nn.Conv2d(4, 5, 3), nn.BatchNorm2d(5), nn.ReLU(True)), IMAGE),
    Case("conv1d", nn.Conv1d(4, 6, 3, 2, 1, groups=2), SIGNAL),
    Case("conv1d_large_dilation", nn.Conv1d(4, 4, 3, padding=16, dilation=16), (2, 4, 50)),
    Case("conv1d_large_kernel", nn.Conv1d(1, 4, 400, 160), (1, 1, 1600)),
    Case("conv1d_huge_dilation", nn.Conv1d(1, 2, 2, padding=8200, dilation=8200), (1, 1, 8300)),
    Case("conv1d_huge_kernel", nn.Conv1d(1, 2, 9000), (1, 1, 9003)),
    Case("conv3d", nn.Conv3d(2, 4, 3, (2, 1, 2), 1, groups=2), VOLUME),
    Case("conv_transpose1d", nn.ConvTranspose1d(4, 3, 16, 8, 4), SIGNAL),
    Case("conv_transpose2d", nn.ConvTranspose2d(4, 3, 3, 2, 1, 1), IMAGE),
    Case("conv_transpose2d_odd", nn.ConvTranspose2d(4, 6, (2, 3), (5, 1), (0, 2), groups=2, dilation=(1, 2)), IMAGE),
    Case("conv_transpose3d", nn.ConvTranspose3d(2, 2, 2, 2), VOLUME),
    Case("weight_norm", parametrizations.weight_norm(nn.Conv1d(4, 3, 3)), SIGNAL),
    Case("spectral_norm", parametrizations.spectral_norm(nn.Linear(8, 3)), TOKENS),
    Case("linear", nn.Linear(8, 5), TOKENS),
    Case("linear_vector", nn.Linear(8, 3, bias=False), (8,)),
    Case("linear_many_inputs", nn.Linear(70001, 1), (1, 70001)),
    Case("linear_many_outputs", nn.Linear(2, 70000), (1, 2)),
    Case("linear_computed_weights", F.linear, TOKENS, (3, 8), (3,)),
    Case(
        "addmm",
        lambda c, a, b: (torch.addmm(c, a, b, beta=0.5, alpha=2), c.addmm(a, fixed(4, 5))),
        (5,),
        (3, 4),
        (4, 5),
    ),
    Case("mm", lambda a, b: (a.mm(b), fixed(2, 3).mm(a), a.mv(b[:, 0]), a[0].dot(a[1])), (3, 4), (4, 5)),
    Case("bmm", lambda a, b: (a.bmm(b), a.bmm(fixed(2, 4, 3)), a.bmm(a.mT)), (2, 3, 4), (2, 4, 5)),
    Case("matmul", torch.matmul, (2, 1, 3, 4), (3, 4, 5)),
    Case("einsum", lambda a, b: (torch.einsum("bij,bkj->bki", a, b), torch.einsum("bii->b", a)), (2, 4, 4), (2, 3, 4)),
    Case("embedding", nn.Embedding(50, 8), indices(50, 2, 5)),
    Case("embedding_large", nn.Embedding(5000, 4), indices(5000, 3)),
    Case("avg_pool2d", lambda x: (F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, (1, 4))), IMAGE),
    Case(
        "avg_pool2d_edges",
        lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2, divisor_override=3)),
        IMAGE,
    ),
    Case("avg_pool2d_large", lambda x: (F.avg_pool2d(x, 13, 1, 6), F.avg_pool2d(x, 9, 5)), (1, 2, 20, 20)),
    Case("avg_pool_1d_3d", lambda x, v: (F.avg_pool1d(x, 4, 3, 1), F.avg_pool3d(v, 2)), SIGNAL, VOLUME),
    Case(
        "max_pool2d",
        lambda x: (F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x[0], 3)),
        IMAGE,
    ),
    Case("max_pool2d_dilated", nn.MaxPool2d(3, 2, 1, (2, 3)), IMAGE),
    Case("max_pool2d_large", lambda x: (F.max_pool2d(x, 13, 1, 6), F.max_pool2d(x, (5, 8))), (2, 2, 20, 24)),
    Case("max_pool2d_huge", nn.MaxPool2d((300, 2), (2, 1)), (1, 2, 306, 3)),
    Case("max_pool_1d_3d", lambda x, v: (F.max_pool1d(x, 4, 3, 1), F.max_pool3d(v, 2, padding=1)), SIGNAL, VOLUME),
    Case(
        "adaptive_avg_pool2d", lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), 4, (None, 1))], IMAGE
    ),
    Case("adaptive_max_pool2d", lambda x: [F.adaptive_max_pool2d(x, size) for size in (1, (3, 5), 4)], IMAGE),
    Case("adaptive_pool1d", lambda x: (F.adaptive_avg_pool1d(x, 5), F.adaptive_max_pool1d(x, 7)), SIGNAL),
    Case("nearest", resized("nearest", *by(2, 3, (1, 4))), (2, 3, 4, 5)),
    Case("nearest_odd", resized("nearest", *by(0.5, 1.5), {"size": (7, 3)}), IMAGE),
    Case("nearest_exact", resized("nearest-exact", *by(2, 0.7)), IMAGE),
    Case("bilinear", resized("bilinear", *by(2, (3, 1), 4)), (2, 3, 4, 5)),
    Case("bilinear_odd", resized("bilinear", *by(0.5, 8), {"size": (7, 13)}), (1, 2, 4, 6)),
    Case("bilinear_corners", resized("bilinear", *by(2), {"size": (17, 19)}, align_corners=True), IMAGE),
    Case(
        "resize_one_pixel", lambda x: [F.interpolate(x, (4, 4), mode=m) for m in ("nearest", "bilinear")], (1, 3, 1, 1)
    ),
    Case(
        "resize_long", lambda x: [F.interpolate(x, scale_factor=4, mode=m) for m in ("nearest", "linear")], (1, 1, 4200)
    ),
    Case("resize_long_odd", resized("linear", {"size": 1100}), (1, 2, 1000)),
    Case("antialiased", resized("bilinear", {"size": (4, 3)}, antialias=True), IMAGE),
    Case("bicubic", resized("bicubic", *by(2)), IMAGE),
    Case("upsample_1d", lambda x: [F.interpolate(x, scale_factor=2, mode=m) for m in ("nearest", "linear")], SIGNAL),
    Case("upsample_3d", lambda x: [F.interpolate(x, scale_factor=2, mode=m) for m in ("nearest", "trilinear")], VOLUME),
    Case("attention", attention, HEADS, HEADS, HEADS),
    Case("attention_causal", lambda q, k, v: attention(q, k, v, is_causal=True, scale=0.2), HEADS, HEADS, HEADS),
    Case("attention_bool_mask", attention, HEADS, HEADS, HEADS, flags(6, 6)),
    Case("attention_float_mask", attention, HEADS, HEADS, HEADS, (6, 6)),
    Case("attention_infinite_mask", lambda q, k, v: attention(q, k, v, CAUSAL), HEADS, HEADS, HEADS),
    Case("attention_mask_as_input", attention, HEADS, HEADS, HEADS, lambda: CAUSAL.nan_to_num()),
    Case("attention_grouped", lambda q, k: attention(q, k, k, enable_gqa=True), (1, 4, 3, 8), HEADS),
    Case("softmax_filled", lambda x, m: x.masked_fill(~m, -torch.inf).softmax(-1), TOKENS, padding(8)),
    Case("softmax_lowest", lambda x, m: (x + (1 - m.float()) * torch.finfo().min).softmax(-1), TOKENS, padding(8)),
    Case(
        "log_softmax_filled",
        lambda x, m: x.masked_fill(~m, -torch.inf).log_softmax(-1).exp(),
        TOKENS,
        padding(8),
        slack=4,
    ),
    Case("masked_maximum", lambda x, m: x.masked_fill(~m, -torch.inf).amax(-1), TOKENS, padding(8)),
    Case("multi_head", Function(lambda f, x: f(x, x, x), nn.MultiheadAttention(8, 2, batch_first=True)), TOKENS),
    Case(
        "multi_head_masked",
        Function(lambda f, x, m: f(x, x, x, ~m, False, CAUSAL.isinf())[0], nn.MultiheadAttention(8, 2)),
        (6, 1, 8),
        padding(1, 6),
    ),
    Case("transformer_layer", nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), TOKENS, slack=2),
    Case("rnn", nn.RNN(4, 5), (3, 2, 4)),
    Case("rnn_relu", nn.RNN(4, 5, 2, nonlinearity="relu", bias=False), (2, 4)),
    Case("gru", nn.GRU(4, 5, bidirectional=True, batch_first=True), (1, 2, 4), (2, 1, 5)),
    Case("lstm", nn.LSTM(4, 5, 2), (2, 1, 4)),
    Case("lstm_projected", nn.LSTM(4, 5, proj_size=3, bidirectional=True), (2, 1, 4)),
    Case("lstm_cell", nn.LSTMCell(4, 5), (1, 4), [(1, 5), (1, 5)]),
    Case("gru_cell", nn.GRUCell(4, 5), (2, 4), (2, 5)),
]
