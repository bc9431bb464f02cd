"""Tall and narrow images, such as spectrograms and signals, with their rows and columns exchanged.

The MAC array takes two or four neighbours in a row at a time, so a row of 1 or 5 pixels leaves part of it idle.
"""

import itertools
from dataclasses import replace

from armc.backends.ethos_u.passes.rewriter import NARROW, NpuRewriter, Recipe
from armc.registry import rewrites
from armc.tosa.convolution import CONVOLUTIONS, Convolution
from armc.tosa.ir import Value

_ACTIVATIONS = ("CLAMP", "TABLE")
_TURN = (0, 2, 1, 3)
_WIDEST = 7
_MAX_PRICED_WEIGHTS = 1 << 18  # layers with more wait for them, whichever way their image lies


def _read_by(g: NpuRewriter, link: Value) -> Value | None:
    """The image that a value is made of, if by a convolution, an activation or a reshape that regroups pixels."""
    if len(link.shape) != 4 or link.shape[0] > 1 or link.dtype not in NARROW:
        return None
    if found := Convolution.match(link):
        return found[1] if g.readers[link.inputs[0]] <= 1 else None
    is_regrouping = link.op == "RESHAPE" and link.inputs[0].shape[::3] == link.shape[::3]
    is_link = link.op in _ACTIVATIONS or (is_regrouping and link.encoding == link.inputs[0].encoding)
    return link.inputs[0] if is_link and len(link.inputs[0].shape) == 4 else None


def _turned(layer: Convolution) -> Convolution:
    geometry = {"stride": layer.stride[::-1], "dilation": layer.dilation[::-1], "pad": (*layer.pad[2:], *layer.pad[:2])}
    return replace(layer, weight=layer.weight.transpose(1, 2), **geometry)  # type: ignore[arg-type]


def _form(g: NpuRewriter, chain: list[Value], turn: int) -> Recipe:
    """The chain after its first value, with the image turned from the link `turn` on."""

    def form(x: Value) -> Value:
        for index, link in enumerate(chain[1:]):
            g.origin = link.origin
            x = g.transpose(x, _TURN) if index == turn else x
            if found := Convolution.match(link):
                x = (_turned(found[0]) if index >= turn else found[0]).build(g, x)
            elif link.op in _ACTIVATIONS:
                x = g.repeat(link, x, shape=x.shape)
            elif index < turn:
                x = g.reshape(x, link.shape)
        return g.transpose(x, _TURN) if turn < len(chain) else x

    return form


def _can_turn(chain: list[Value]) -> bool:
    """Whether the reshapes can be left out, because only 1x1 convolutions read the pixels in another arrangement."""
    size = chain[0].shape
    for before, link in itertools.pairwise(chain):
        if (found := Convolution.match(link)) and not found[0].is_pointwise:
            if before.shape[1:3] != size[1:3]:
                return False
            size = link.shape
    return chain[-1].shape[1:3] == size[1:3]


def _is_narrow(image: Value) -> bool:
    _, height, width, _ = image.shape
    return width <= _WIDEST and width % 4 > 0 and height >= 2 * width


def _is_pointwise(x: Value) -> bool:
    """Whether a 1x1 convolution is, or last wrote, a value."""
    while x.op in (*_ACTIVATIONS, "RESCALE"):
        x = x.inputs[0]
    return x.op == "CONV2D" and x.inputs[1].shape[1:3] == (1, 1)


def _goes_on(g: NpuRewriter, value: Value) -> bool:
    """Whether a later link is the end of the chain. A reshape is part of it only beside a 1x1 convolution."""
    link = value
    while len(users := g.users.get(link, [])) == 1 and g.readers[link] == 1:
        (user,) = users
        if user.op in CONVOLUTIONS:
            return link is value or _is_pointwise(user) or _is_pointwise(value)
        if _read_by(g, user) is None or user.op != "RESHAPE":
            return user.op in _ACTIVATIONS and user.dtype in NARROW
        link = user
    return False


@rewrites("npu", "RESCALE", "CLAMP", "TABLE")
def turn_narrow_images(g: NpuRewriter, value: Value) -> Value | None:
    """convolutions in a row on an image of few columns -> the same on the transposed image"""
    if not g.reshapes or _read_by(g, value) is None or _goes_on(g, value):
        return None
    chain = [value]
    while (x := _read_by(g, chain[0])) is not None and (len(chain) == 1 or g.readers[chain[0]] <= 1):
        chain.insert(0, x)
    layers = {index: found[0] for index, link in enumerate(chain[1:]) if (found := Convolution.match(link))}
    narrow = [index for index in layers if _is_narrow(chain[index + 1]) and _can_turn(chain[index:])]
    if len(narrow) < 2 or sum(layer.weight.numel() for layer in layers.values()) > _MAX_PRICED_WEIGHTS:
        return None
    turns = sorted({narrow[0], min(narrow[:3], key=lambda index: chain[index].size)})
    forms = [_form(g, chain, turn) for turn in (len(chain), *turns)]
    choice = g.cheapest(tuple(layer.geometry for layer in layers.values()), chain[0], forms)
    g.origin = value.origin
    if not choice:
        return None
    g.has_reshaped = True
    return forms[choice](chain[0])
