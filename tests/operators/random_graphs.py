"""Seeded random graphs with odd shapes, broadcasts, permutes and shared tensors.

`python -m tests.operators.random_graphs FIRST LAST VARIANT...` runs more of them than the tests do.
"""

import math
import random
import sys
from functools import partial

import torch
import torch.nn.functional as F

from .case import Case, Function, fixed
from .harness import Harness

LENGTHS = (1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17)
MAX_ELEMENTS = 20_000
# A step gets the generator and a tensor. It gives a function of that tensor, or of it and one more.
UNARY = (
    *(torch.relu, F.relu6, torch.sigmoid, torch.tanh, F.silu, F.gelu, F.hardswish, F.leaky_relu, torch.abs, torch.neg),
    *(lambda x: x * 0.37, lambda x: 1.5 - x, lambda x: x.clamp(-0.5, 2), lambda x: x * x, lambda x: x * -2 + 0.5),
)
BINARY = (
    *(torch.add, torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum),
    *(lambda x, y: x * y.sigmoid(), lambda x, y: torch.where(fixed(*y.shape) > 0, x, y)),
    *(lambda x, y: torch.where(x > y, x, y), lambda x, y: x / (y.abs() + 1)),
)


def unary(r, x):
    return r.choice(UNARY)


def binary(r, x):
    return r.choice(BINARY)


def with_constant(r, x):
    shape, operator = [r.choice((1, length)) for length in x.shape[r.randrange(x.dim()) :]], r.choice(BINARY[:6])
    return lambda x: operator(x, fixed(*shape))


def with_own_mean(r, x):
    dim, operator = r.randrange(x.dim()), r.choice(BINARY[:2] + BINARY[3:])
    return lambda x: operator(x, x.mean(dim, True))


def permute(r, x):
    return partial(torch.permute, dims=r.sample(range(x.dim()), x.dim()))


def reshape(r, x):
    shape, rest = [], x.numel()
    for _ in range(r.randrange(5)):
        shape.append(r.choice([factor for factor in range(1, 18) if rest % factor == 0]))
        rest //= shape[-1]
    shape.insert(r.randint(0, len(shape)), rest)
    return partial(torch.reshape, shape=shape)


def shuffle(r, x):
    """As window attention and channel shuffles do."""
    parts = [
        (factor := r.choice([f for f in (1, 2, 3, 4) if n % f == 0]), n // factor)[:: r.choice((1, -1))]
        for n in x.shape
    ]
    order, (first, second) = list(range(2 * x.dim())), r.sample(range(2 * x.dim()), 2)
    order.insert(second, order.pop(first))
    return lambda x: x.reshape([length for pair in parts for length in pair]).permute(order).reshape(x.shape)


def along_axis(r, x):
    dim = r.randrange(x.dim())
    length, ahead, place = x.shape[dim], (slice(None),) * dim, r.randrange(x.shape[dim])
    count, rows = r.randint(1, 3), [r.randrange(length) for _ in range(3)]
    return r.choice(
        (
            lambda x: x[(*ahead, slice(place, None, count))],
            lambda x: x[(*ahead, slice(place + 1))],
            lambda x: x.select(dim, place),
            lambda x: x.flip(dim),
            lambda x: x.roll(place, dim),
            lambda x: x[(*ahead, rows)],
            lambda x: x.repeat_interleave(count, dim),
            lambda x: torch.cat(x.chunk(2, dim)[::-1], dim),
            lambda x: F.glu(x, dim),
            lambda x: x.unsqueeze(dim).expand(*x.shape[:dim], count, *x.shape[dim:]),
            lambda x: x.softmax(dim),
            lambda x: x.cumsum(dim),
        )
    )


def join(r, x):
    combine, dim = r.choice((torch.cat, torch.cat, torch.stack)), r.randrange(x.dim())
    return lambda x, y: combine([x, y], dim)


def pad(r, x):
    amounts = [r.randint(-1, 3) for _ in range(2 * r.randint(1, min(x.dim(), 3)))]
    return partial(F.pad, pad=amounts, **r.choice(({}, {}, {"value": -0.7}, {"mode": "replicate"})))


def reduce(r, x):
    dims = r.sample(range(x.dim()), r.randint(1, min(x.dim(), 3)))
    return partial(r.choice((torch.sum, torch.mean, torch.amax, torch.amin)), dim=dims, keepdim=r.random() < 0.6)


def weights(*shape):
    return fixed(*shape) * (2 / math.prod(shape[1:])) ** 0.5


def linear(r, x):
    outputs = r.choice(LENGTHS)
    return lambda x: F.linear(x, weights(outputs, x.shape[-1]), fixed(outputs) / 4)


def matmul(r, x):
    return r.choice((lambda x, y: x @ y, lambda x, y: x @ y.mT, lambda x, y: x.mT @ y))


def convolve(r, x):
    rank, channels = x.dim() - 2, x.shape[1]
    groups = r.choice([1, channels, *(count for count in (2, 3) if channels % count == 0)])
    outputs = groups * r.choice((1, 1, 2, 3) if groups > 1 else LENGTHS)
    kernel, stride, padding, dilation = (
        [r.choice(options) for _ in range(rank)]
        for options in ((1, 1, 2, 3, 3, 5), (1, 1, 1, 2, 3, 4, 5), (0, 0, 1, 2, 3), (1, 1, 1, 2, 3, 5))
    )
    is_transposed = r.random() < 0.2
    shape = (channels, outputs // groups) if is_transposed else (outputs, channels // groups)
    function = getattr(F, f"conv{'_transpose' * is_transposed}{rank}d")
    return lambda x: function(
        x, weights(*shape, *kernel), fixed(outputs) / 4, stride, padding, dilation=dilation, groups=groups
    )


def pool(r, x):
    rank = x.dim() - 2
    kernel, stride = ([r.choice((1, 2, 2, 3, 4, 5)) for _ in range(rank)] for _ in range(2))
    kind, padding = r.choice(("max", "avg")), [r.randint(0, size // 2) for size in kernel]
    if r.random() < 0.2:
        return partial(getattr(F, f"adaptive_{kind}_pool{rank}d"), output_size=kernel)
    options = {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": r.random() < 0.3}
    return partial(getattr(F, f"{kind}_pool{rank}d"), **options)


def resize(r, x):
    mode = r.choice(("nearest", ("linear", "bilinear", "trilinear")[x.dim() - 3]))
    factor = r.choice((2, 2, 3, 4, 1.5, 0.5))
    shuffles = (partial(F.pixel_shuffle, upscale_factor=2), partial(F.pixel_unshuffle, downscale_factor=2))
    return r.choice((*[partial(F.interpolate, scale_factor=factor, mode=mode)] * 3, *shuffles))


def normalize(r, x):
    return lambda x: F.batch_norm(x, fixed(x.shape[1]) / 2, fixed(x.shape[1]).abs() + 0.5)


def residual(r, x):
    """Two blocks of a transformer, without attention."""
    width, norm = r.choice((8, 12, 16)), r.choice((F.layer_norm, F.rms_norm))

    def blocks(x):
        x = F.linear(x, weights(width, x.shape[-1]), fixed(width))
        x = x + F.linear(norm(x, [width]), weights(width, width).t())
        return F.linear(norm(x, [width]), weights(5, width))

    return blocks


STEPS = (unary, binary, permute, along_axis, convolve) * 3 + (with_constant, reshape, join, reduce, linear, pool) * 2
STEPS += (with_own_mean, pad, matmul, resize, normalize, shuffle, shuffle, residual)


def _first_inputs(r):
    lengths = r.choice((LENGTHS, (4, 6, 8, 12, 16, 24, 32)))  # some passes take only larger tensors
    shape = [r.choice(lengths) for _ in range(r.choice((1, 2, 3, 3, 4, 4, 4, 4, 5)))]
    shape[0] = r.choice((1, 1, 1, 2, 3)) if len(shape) > 2 else shape[0]
    if not 4 <= math.prod(shape) <= MAX_ELEMENTS:
        return _first_inputs(r)
    others = [[r.choice((1, length, length)) for length in shape[r.choice((0, 0, 1)) :]] for _ in range(r.randrange(3))]
    return [tuple(shape), *map(tuple, others)]


def random_case(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    shapes, steps = _first_inputs(r), []
    tensors, count = [torch.randn(shape) for shape in shapes], r.randint(2, 8)
    while len(steps) < count:
        step, first = r.choice(STEPS), r.choice((len(tensors) - 1 if steps else 0, r.randrange(len(tensors))))
        operands = [first, r.randrange(len(tensors))] if step in (binary, join, matmul) else [first]
        try:
            function = step(r, tensors[first])
            y = function(*(tensors[operand] for operand in operands))
        except RuntimeError, IndexError, ValueError, AttributeError:  # the step does not fit these shapes
            continue
        if 2 <= y.numel() <= MAX_ELEMENTS and y.dim() <= 7 and 0.05 < y.std() < 20:
            steps.append((function, operands))
            tensors.append(y)
    read = {operand for _, operands in steps for operand in operands}
    outputs = [index for index in range(len(shapes), len(tensors)) if index not in read or r.random() < 0.1]

    def forward(*inputs):
        values = list(inputs)
        for function, operands in steps:
            values.append(function(*(values[operand] for operand in operands)))
        return [values[index] for index in outputs]

    # Noise adds up along a chain, and a slice may keep only a tensor's smallest values.
    return Case(f"seed_{seed}", Function(forward), *shapes, slack=12)


if __name__ == "__main__":
    first, last, *variants = sys.argv[1:]
    with Harness() as harness:
        for case in map(random_case, range(int(first), int(last))):
            for variant in variants:
                try:
                    harness.verify(case, variant)
                except Exception as error:
                    print(case, variant, type(error).__name__, error, flush=True)
