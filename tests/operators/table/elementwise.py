"""Activations, functions, arithmetic, comparisons, logic and casts."""

import torch
import torch.nn.functional as F
from torch import nn

from ..case import Case, distinct, fixed, flags, integers, uniform

X, IMAGE = (3, 10), (1, 3, 4, 5)
POSITIVE, UNIT = uniform(0.3, 4, *X), uniform(-0.9, 0.9, *X)
WHOLE, DIVISORS, SHIFTS = integers(-1000, 1000, *X), integers(1, 9, 10), integers(0, 9, *X)
LARGE = integers(-(2**31), 2**31 - 1, *X)
BYTES = integers(0, 255, *IMAGE, dtype=torch.uint8)
LOW, HIGH = -fixed(1, 3, 4, 5).abs(), fixed(3, 1, 5)


def both_forms(*names):
    """Functions of one tensor, each also in place."""
    return lambda x: [y for name in names for y in (getattr(x, name)(), getattr(x.clone(), name + "_")())]


def with_inplace(function, *args):
    return lambda x: (function(x, *args), function(x.clone(), *args, inplace=True))


def compared(*names):
    return lambda x, y: [
        getattr(x.clone(), name + end)(other) for name in names for end in ("", "_") for other in (y, 1)
    ]


CASES = [
    Case("relu", with_inplace(F.relu), X),
    Case("relu6", with_inplace(F.relu6), uniform(-3, 9, *X)),
    Case("hardtanh", with_inplace(F.hardtanh, -0.5, 0.7), X),
    Case("leaky_relu", with_inplace(F.leaky_relu, 0.2), X),
    Case("leaky_relu_slopes", lambda x: [F.leaky_relu(x, slope) for slope in (0, -0.5, 1, 3)], X),
    Case("prelu", nn.PReLU(3), IMAGE),
    Case("prelu_gentle", lambda x: (F.prelu(x, fixed(3)), F.prelu(x, fixed(1))), IMAGE),
    Case("elu", with_inplace(F.elu, 0.7), X),
    Case("selu", with_inplace(F.selu), X),
    Case("celu", with_inplace(F.celu, 1.5), X),
    Case("gelu", lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")), X),
    Case("glu", lambda x: (F.glu(x), F.glu(x, 0)), (4, 10)),
    Case("silu", with_inplace(F.silu), X),
    Case("mish", with_inplace(F.mish), X),
    Case("hardsigmoid", with_inplace(F.hardsigmoid), uniform(-5, 5, *X)),
    Case("hardswish", with_inplace(F.hardswish), uniform(-5, 5, *X)),
    Case("softplus", lambda x: (F.softplus(x), F.softplus(x, 2, 3), F.logsigmoid(x)), X),
    Case("sigmoid_tanh", both_forms("sigmoid", "tanh"), X),
    Case("logit", lambda x: (x.logit(), x.logit(0.2), x.clone().logit_()), uniform(0.05, 0.95, *X)),
    Case("shrinks", lambda x: (F.softshrink(x), F.hardshrink(x), F.tanhshrink(x), F.threshold(x, 0.3, -1)), X),
    Case("formula", lambda x: (x + torch.sin(2 * x) ** 2 / 2, torch.where(x > 0, x, x.exp() - 1), F.softsign(x)), X),
    Case(
        "clamp", lambda x: (x.clamp(-1, 0.5), x.clamp(max=0), x.clone().clamp_(0.2), x.clamp_min(-1), x.clip(1, 0.5)), X
    ),
    Case("clamp_tensors", lambda x, a, b: (x.clamp(a, b), x.clamp(min=a), x.clone().clamp_(max=b)), X, (10,), (3, 1)),
    Case("clamp_constants", lambda x: F.max_pool2d(x, 3, 1, 1).clamp(LOW, HIGH), IMAGE),
    Case("clamp_int32", lambda x, y: (x.clamp(-5, 300), x.clamp(9, 3), x.clamp(min=y), x.relu()), WHOLE, DIVISORS),
    Case("exponentials", both_forms("exp", "expm1", "exp2", "sinh", "cosh"), uniform(-2, 2, *X)),
    Case("logarithms", both_forms("log", "log10", "log2", "log1p"), POSITIVE),
    Case("roots", both_forms("sqrt", "rsqrt", "reciprocal"), POSITIVE),
    Case("sqrt_of_zero", lambda x: x.relu().sqrt(), X),
    Case("trigonometry", both_forms("sin", "cos", "atan", "asinh", "erf", "erfc"), X),
    Case("inverses", both_forms("tan", "asin", "acos", "atanh", "erfinv"), UNIT),
    Case("acosh", both_forms("acosh"), uniform(1.2, 5, *X)),
    Case("signs", both_forms("neg", "abs", "sign"), distinct(*X)),
    Case("rounding", both_forms("ceil", "floor", "round", "trunc", "frac"), distinct(*X)),
    Case("round_ties", lambda x: (x / 2).round(), integers(-9, 9, *X), only=("fp", "fp16")),
    Case("integer_functions", both_forms("neg", "abs", "sign", "floor", "round", "square"), WHOLE),
    Case("add", lambda x, y: (x + y, x + 2, torch.add(x, y, alpha=-2), x.clone().add_(y), x + x), X, (10,)),
    Case("sub", lambda x, y: (x - y, 2 - x, torch.sub(x, y, alpha=3), torch.rsub(x, y, alpha=2)), X, (3, 1)),
    Case("mul", lambda x, y: (x * y, x * -3, x.clone().mul_(y), x * x, x * 0, x * fixed(10)), X, ()),
    Case("div", lambda x, y: (x / y, x / 3, 2 / y, x.clone().div_(y)), X, POSITIVE),
    Case("div_rounded", lambda x: [x.div(2, rounding_mode=m) for m in ("floor", "trunc")] + [x // 3], distinct(*X)),
    Case(
        "div_rounded_tensors",
        lambda x, y: (x // y, x.div(y, rounding_mode="trunc")),
        uniform(-20, 20, *X),
        POSITIVE,
        slack=12,
    ),
    Case("remainder", lambda x: (x % 2, x % -3, x.fmod(2), x.clone().remainder_(2)), distinct(*X)),
    Case("pow", lambda x: (x**2, x**3, x**0.5, x**-1, x**1.7, 2**x, x**0, x.clone().pow_(2)), POSITIVE),
    Case("pow_integers", torch.pow, integers(-3, 3, *X), integers(-2, 9, 10), only=("fp", "u55")),
    Case("pow_tensors", torch.pow, POSITIVE, UNIT),
    Case(
        "extremes", lambda x, y: (torch.maximum(x, y), torch.minimum(x, y), torch.max(x, y), torch.min(y, x)), X, (10,)
    ),
    Case("composites", lambda x, y: (x.lerp(y, 0.3), x.addcmul(x, y), F.mse_loss(x, y), x.outer(y)), (9,), (9,)),
    Case("broadcast_both_ways", lambda x, y: (x + y, x * y), (2, 1, 3, 1, 2), (4, 1, 5, 1)),
    Case("rank_8", lambda x, y: x * y + y, (2,) * 8, (2, 1) * 4),
    Case("rank_0", lambda x, y: (x * y).sigmoid() - x, (), ()),
    Case("unequal_scales", lambda x, y: x * 1000 + y, X, X),
    Case("long_axis", lambda x, y: (x + y).relu(), (70001,), (70001,)),
    Case("integer_arithmetic", lambda x, y: (x + y, x - 3, x * y, x.maximum(y), x**2, 5 - x), WHOLE, DIVISORS),
    Case("integer_and_float", lambda x, y: (x * y, x / 7, x + 0.5), WHOLE, X),
    Case(
        "integer_division", lambda x, y: (x // y, x.div(-y, rounding_mode="trunc"), x % y, x.fmod(y)), WHOLE, DIVISORS
    ),
    Case("integer_division_by_powers", lambda x: (x // 8, x % 16, x.div(-4, rounding_mode="trunc")), LARGE),
    Case("integer_division_by_constants", lambda x: (x // 7, x % 10, x // torch.arange(-21, 9, 3).add(1).int()), LARGE),
    Case("bitwise", lambda x, y: (x & y, x | y, x ^ y, ~x, x.clone().bitwise_and_(y)), LARGE, LARGE),
    Case("bitwise_constants", lambda x: (x & 255, x | 0x50, x ^ 1, x & -16, x & torch.arange(10).int()), LARGE),
    Case(
        "shifts", lambda x, y: (x << y, x >> y, x << 3, x.long() >> 40, x.clone().bitwise_left_shift_(1)), WHOLE, SHIFTS
    ),
    Case(
        "equality", compared("eq", "ne"), lambda: torch.randint(3, X).float(), lambda: torch.randint(3, (10,)).float()
    ),
    Case("order", compared("lt", "le", "gt", "ge"), distinct(*X), distinct(*X)),
    Case("integer_comparisons", compared("eq", "ne", "lt", "ge"), integers(-2, 2, *X), integers(-2, 2, 10)),
    Case("large_comparisons", lambda x, y: (x < y, x == y, x.float()), LARGE, LARGE),
    Case("where", lambda c, x, y: (x.where(c, y), x.where(c, 2), torch.where(c, 1.0, -2.0)), flags(3, 1), X, (10,)),
    Case("where_computed", lambda x, y: torch.where(x > y, x * 2, y - 1), distinct(*X), distinct(*X)),
    Case("where_other_types", lambda c, x, b: (x.where(c, -x), b.where(c, ~b)), flags(*X), WHOLE, flags(*X)),
    Case(
        "masked_fill", lambda x, m: (x.masked_fill(m, 2), x.clone().masked_fill_(m, torch.tensor(-1.0))), X, flags(10)
    ),
    Case(
        "logic", lambda a, b: (a & b, a | b, a ^ b, ~a, a == b, a * b, a.clone().logical_or_(b)), flags(*X), flags(10)
    ),
    Case(
        "logic_of_numbers", lambda a, b: (a.logical_and(b), a.logical_xor(b), a.logical_not()), integers(-1, 1, *X), X
    ),
    Case("mask_product", lambda x, m: (x * m, x * (x > 0.5), m.float()), X, flags(*X), slack=6),
    Case("finite", lambda x: (x.isinf(), x.isnan(), x.isfinite(), x.nan_to_num()), distinct(*X)),
    Case("not_finite", lambda x: (x.log().isnan(), (1 / x.relu()).isinf()), X, only=("fp", "fp16")),
    Case(
        "casts", lambda x, b: (x.float(), x.long(), x.bool(), b.int(), b.to(torch.int8), x.type_as(b)), WHOLE, flags(*X)
    ),
    Case("float_to_integer", lambda x: (x.int(), x.long(), x.bool()), distinct(*X)),
    Case("whole_float_to_integer", lambda x: (x.floor().long(), (x * 2).ceil().int()), distinct(*X)),
    Case("to_device", lambda x: x.to("cpu", torch.int32).to(device=x.device, dtype=torch.float32), distinct(*X)),
    Case("other_floats", lambda x: (x.double().exp() * 2).float(), X),
    Case("narrowing_casts", lambda x: (x.to(torch.int8), x.to(torch.uint8), x.to(torch.int16)), LARGE),
    Case(
        "narrow_arithmetic",
        lambda x, y: (x + y, x * 3, -y, x.maximum(y), y.abs(), x >> 1),
        BYTES,
        integers(-128, 127, 5, dtype=torch.int8),
    ),
    Case("uint8_arithmetic", lambda x, y: (x + y, x - y, x > y, x // 2, x & 15, ~x, x.amin(1)), BYTES, BYTES),
    Case("uint8_image", lambda x: (x.float() / 255 - 0.5, x.permute(0, 2, 3, 1), x.int()), BYTES),
    Case("float_to_uint8", lambda x: (x * 255).clamp(0, 255).to(torch.uint8), uniform(0, 1, *X), slack=1),
]
