"""Convolutions with few channels or positions, in forms that keep more of the MAC array busy."""

import math
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from armc.backends.ethos_u.passes.copies import copied
from armc.backends.ethos_u.passes.rewriter import NpuRewriter, Recipe
from armc.backends.ethos_u.passes.windows import MAX_DILATION, MAX_STRIDE, fold_pixels, output_length, with_axis
from armc.registry import rewrites
from armc.tosa.builder import Builder
from armc.tosa.cleanup import under_reshapes
from armc.tosa.convolution import Convolution
from armc.tosa.ir import Shape, Value

_MAX_PRICED_WEIGHTS = 1 << 17  # a layer with more waits for them, whatever its form
_FEW_CHANNELS = 16
_WORTH_ASKING = 1 << 12  # output elements


def _folded_width(g: Builder, layer: Convolution, outputs: int) -> Recipe:
    def form(x: Value) -> Value:
        folded, cells = fold_pixels(g, layer, x, 1, outputs)
        return folded.build(g, cells)

    return form


def _gathered(g: Builder, layer: Convolution, fold_rows: bool) -> Recipe:
    """The taps along the width as channels, by copying an input that has very few."""

    def form(x: Value) -> Value:
        folded, cells = fold_pixels(g, layer, x, 1)
        taps, (before, after) = folded.kernel[1], folded.pad[2:]
        length, cells = output_length(folded, cells, 1), g.pad(cells, 2, max(before, 0), max(after, 0))
        cells = g.concat([g.narrow(cells, 2, tap + max(-before, 0), length) for tap in range(taps)], 3)
        folded = replace(folded, weight=folded.weight.flatten(2)[:, :, None], pad=with_axis(folded.pad, 1, 0, 0))
        if fold_rows:
            folded, cells = fold_pixels(g, folded, cells, 0)
        return folded.build(g, cells)

    return form


def _gathered_by_array(g: Builder, layer: Convolution, outputs: int) -> Recipe:
    """The taps along the width, and a stride's rows, as channels. A convolution of ones and zeros gathers them, for
    `outputs` positions at a time, which is far quicker than copies of so few channels.
    """
    rows, (height, width), inputs = layer.stride[0], layer.kernel, layer.weight.shape[3]
    taps, (above, top) = math.ceil(height / rows), divmod(layer.pad[0], rows)
    picks = torch.eye(rows * width * inputs).reshape(-1, rows, width, inputs)
    weight = F.pad(layer.weight, (0, 0, 0, 0, 0, taps * rows - height)).reshape(len(layer.weight), taps, 1, -1)

    def form(x: Value) -> Value:
        pad = (top, -(x.shape[1] + top) % rows, *layer.pad[2:])
        gather = Convolution.exact(picks, x, x.encoding, stride=layer.stride, pad=pad, dilation=layer.dilation)
        gather, cells = fold_pixels(g, gather, x, 1, outputs)
        if cells.shape[2] == output_length(gather, cells, 1) == 1:  # the cells on either side are only padding
            middle = gather.weight[:, :, gather.pad[2], None]
            gather = replace(gather, weight=middle, pad=with_axis(gather.pad, 1, 0, 0))
        gathered = gather.build(g, cells)
        gathered.inputs[0].attrs["settled"] = True
        gathered = g.reshape(gathered, (*gathered.shape[:2], -1, len(picks)))
        below = output_length(layer, x, 0) + taps - 1 - above - gathered.shape[1]
        return replace(layer, weight=weight, stride=(1, 1), dilation=(1, 1), pad=(above, below, 0, 0)).build(
            g, gathered
        )

    return form


def _between_copies(g: Builder, form: Recipe, x: Value, shape: Shape) -> Value:
    return copied(g, g.reshape(form(copied(g, x)), shape))


@rewrites("npu", "RESCALE")
def depthwise_to_dense(g: NpuRewriter, value: Value) -> Value | None:
    """a depthwise convolution of few channels -> an ordinary one, with zeros between the channels"""
    # A depthwise layer keeps only a small part of the MAC array busy, and with several outputs for an input Vela
    # also transposes around it.
    if value.inputs[0].op != "DEPTHWISE_CONV2D" or value.inputs[0].inputs[0].shape[3] > _FEW_CHANNELS:
        return None
    if g.is_final or value.size < _WORTH_ASKING or (found := Convolution.match(value)) is None:
        return None
    layer, x = found
    if max(layer.stride) > MAX_STRIDE or max(layer.dilation) > MAX_DILATION:
        return None
    forms = [lambda x: layer.build(g, x), lambda x: layer.dense(x.shape[3]).build(g, x)]
    return forms[1](x) if g.cheapest(("dense", layer.geometry), x, forms) else None


@rewrites("npu", "RESCALE")
def fill_mac_array(g: NpuRewriter, value: Value) -> Value | None:
    """a convolution with few channels -> one that takes several pixels as one"""
    # The array takes 8 to 64 input and 8 or 16 output channels at a time, whether or not there are that many.
    if not g.reshapes or value.size < _WORTH_ASKING or (found := Convolution.match(value)) is None:
        return None
    layer, x = found
    inputs, outputs = x.shape[3], value.shape[3]
    depth = 16 if not layer.is_pointwise else 64 if g.target.family == "u85" else 32
    if value.inputs[0].attrs.get("settled") or layer.depthwise or layer.weight.numel() > _MAX_PRICED_WEIGHTS:
        return None
    if max(layer.stride) > MAX_STRIDE or max(layer.dilation) > MAX_DILATION:
        return None
    forms = [lambda x: layer.build(g, x)]
    for count in (1, 2, 4, 8) if inputs < depth or outputs < 8 else ():
        cell = count * layer.stride[1]
        if (
            cell > 1
            and x.shape[2] % cell == value.shape[2] % count == 0
            and (inputs * cell < 2 * depth or outputs * count <= 8)
        ):
            forms.append(_folded_width(g, layer, count))
    if inputs * layer.kernel[1] <= 8 and layer.kernel[1] > 1:
        forms += [_gathered(g, layer, rows) for rows in {False, layer.stride[0] > 1}]
    if 1 < layer.kernel[1] <= _FEW_CHANNELS // (inputs * layer.stride[0]) and layer.dilation[0] == 1:
        counts = range(_FEW_CHANNELS // (inputs * layer.stride[1]), 1, -1)
        fitting = [count for count in counts if x.shape[2] % (count * layer.stride[1]) == value.shape[2] % count == 0]
        forms += [_gathered_by_array(g, layer, count) for count in fitting[:1]]
    if layer.is_pointwise and x.shape[1] > 1 and x.shape[2] % 2:  # it also takes positions in pairs
        forms.append(lambda x: layer.build(g, g.reshape(x, (1, 1, -1, inputs))))
    # Between two operators a tensor lies in bricks of 16 channels, which are quicker, unless it is reshaped.
    is_inside = layer.is_pointwise and inputs >= depth and under_reshapes(x).op != "INPUT"
    priced = [partial(_between_copies, g, form, shape=value.shape) for form in forms] if is_inside else forms
    if len(forms) == 1 or not (choice := g.cheapest((layer.geometry, is_inside), x, priced)):
        return None
    y = forms[choice](x)
    y.inputs[0].attrs["settled"] = True
    g.has_reshaped = True
    return y


@rewrites("npu", "RESCALE")
def keep_image_shapes(g: NpuRewriter, value: Value) -> Value | None:
    """a 1x1 convolution on a tall image's pixels laid in rows -> one on the image, which Vela can cascade"""
    x = value.inputs[0].inputs[0] if value.inputs[0].op == "CONV2D" else None
    if x is None or not g.private(x, "RESHAPE") or value.inputs[0].attrs.get("settled"):
        return None
    (image,) = x.inputs
    is_taller = len(image.shape) == 4 and image.shape[::3] == x.shape[::3] and image.shape[1] > x.shape[1]
    if not is_taller or (found := Convolution.match(value)) is None or not found[0].is_pointwise:
        return None
    if g.is_final:  # the form was chosen before
        return None
    if g.reshapes:  # rows fill the MAC array better, so both forms are tried
        g.has_reshaped = True
        return None
    return found[0].build(g, g.relabel(image, x.encoding))
