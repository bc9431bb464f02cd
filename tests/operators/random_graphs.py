"""Seeded random graphs with odd shapes, broadcasts, permutes and shared tensors."""

import math
import random
from functools import partial

import torch
import torch.nn.functional as F

from .case import Case, Function, fixed

LENGTHS = (1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17)
MAX_ELEMENTS = 20_000
_MAX_ATTEMPTS = 500  # no step may fit, such as on a constant tensor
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


# These jump, so that no accuracy can be asked of them. A command stream must still give their TOSA's integers.


def compare(r, x):
    test = r.choice((torch.gt, torch.ge, torch.eq, torch.ne))
    return r.choice((test, lambda x, y: test(x, 0), lambda x, y: x.masked_fill(test(y, 0), 0), torch.logical_xor))


def on_integers(r, x):
    if x.is_floating_point():
        raise TypeError
    count = r.randint(1, 5)
    return r.choice(
        (
            *(torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor, lambda x, y: x >> y.abs(), lambda x, y: ~x),
            *(lambda x, y: x >> count, lambda x, y: x << 1, lambda x, y: x // count, lambda x, y: x % (count + 1)),
            *(lambda x, y: x.clamp(-count, 3), lambda x, y: x & count, lambda x, y: x.abs()),
        )
    )


def convert(r, x):
    gain = r.choice((1, 5)) if x.is_floating_point() else 1
    dtype = r.choice((torch.float32, torch.float32, torch.int32, torch.int32, torch.int16, torch.int8, torch.bool))
    return lambda x: (x * gain if gain > 1 else x).to(dtype)


def choose(r, x):
    dim = r.randrange(x.dim())
    return r.choice(
        (
            lambda x: x.argmax(dim),
            lambda x: x.argmin(dim, True),
            lambda x: x.gather(dim, x.argmax(dim, True)),
            lambda x: fixed(x.shape[dim], 3)[x.argmax(dim)],
            lambda x: (x > 0).any(dim),
            lambda x: (x > 0).sum(dim),
            lambda x: x.topk(2, dim).values,
        )
    )


def crop(r, x):
    dim = r.randrange(x.dim())
    start = r.randrange(x.shape[dim])
    return partial(torch.narrow, dim=dim, start=start, length=r.randint(1, x.shape[dim] - start))


def long_window(r, x):
    """Near and beyond what the NPU's registers hold."""
    rank, channels = x.dim() - 2, x.shape[1]
    kernel = [r.choice((1, 2)) for _ in range(rank)]
    kernel[r.randrange(rank)] = r.choice((33, 64, 65, 130, 257, 300))
    padding, groups = [size // 2 for size in kernel], r.choice((1, channels))
    convolution = getattr(F, f"conv{rank}d")
    return r.choice(
        (
            lambda x: convolution(x, weights(channels, channels // groups, *kernel), padding=padding, groups=groups),
            partial(getattr(F, f"max_pool{rank}d"), kernel_size=kernel, stride=1, padding=padding),
        )
    )


ALL_STEPS = (*STEPS, *(compare, on_integers, convert, crop) * 2, choose, crop, join, long_window)
OF_TWO = (binary, join, matmul, compare, on_integers)


def input_shapes(r):
    lengths = r.choice((LENGTHS, (4, 6, 8, 12, 16, 24, 32)))  # some passes take only larger tensors
    shape = [r.choice(lengths) for _ in range(r.choice((1, 2, 3, 3, 4, 4, 4, 4, 5)))]
    shape[0] = r.choice((1, 1, 1, 2, 3)) if len(shape) > 2 else shape[0]
    if not 4 <= math.prod(shape) <= MAX_ELEMENTS:
        return input_shapes(r)
    others = [[r.choice((1, length, length)) for length in shape[r.choice((0, 0, 1)) :]] for _ in range(r.randrange(3))]
    return [tuple(shape), *map(tuple, others)]


def random_function(r, inputs, choices=STEPS, max_elements=MAX_ELEMENTS):
    """A function of tensors like `inputs`, made of a few of the `choices` of step."""
    tensors, count, steps = list(inputs), r.randint(2, 8), []
    for _ in range(_MAX_ATTEMPTS):
        if len(steps) == count:
            break
        step, first = r.choice(choices), r.choice((len(tensors) - 1 if steps else 0, r.randrange(len(tensors))))
        operands = [first, r.randrange(len(tensors))] if step in OF_TWO else [first]
        try:
            function = step(r, tensors[first])
            y = function(*(tensors[operand] for operand in operands))
        except RuntimeError, IndexError, ValueError, AttributeError, TypeError:  # the step does not fit these tensors
            continue
        if 2 <= y.numel() <= max_elements and y.dim() <= 7 and 0.05 < y.float().std() < 20:
            steps.append((function, operands))
            tensors.append(y)
    read = {operand for _, operands in steps for operand in operands}
    outputs = [index for index in range(len(inputs), len(tensors)) if index not in read or r.random() < 0.1]

    def forward(*inputs):
        values = list(inputs)
        for function, operands in steps:
            values.append(function(*(values[operand] for operand in operands)))
        return [values[index] for index in outputs]

    return forward


def random_case(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    shapes = input_shapes(r)
    forward = random_function(r, [torch.randn(shape) for shape in shapes])
    # Noise adds up along a chain, and a slice may keep only a tensor's smallest values.
    return Case(f"seed_{seed}", Function(forward), *shapes, slack=12)
