"""Every property that a primitive's record claims, on numbers."""

import pytest
import torch

from armc.graph.primitives import PRIMITIVES
from armc.graph.symbol import aten

SHAPE = (2, 3, 4, 4)
MASK = torch.arange(96).reshape(SHAPE) % 5 == 0
# The arguments of each operator that does not simply take one or two tensors of its family's type.
ARGUMENTS = {
    aten.where.self: lambda x, y: (MASK, x, y),
    aten.clamp.default: lambda x, y: (x, -0.5, 1.0),
    aten.logical_not.default: lambda x, y: (x > 0,),
    aten._to_copy.default: lambda x, y: (x,),
    aten.reshape.default: lambda x, y: (x, [6, 16]),
    aten.permute.default: lambda x, y: (x, [0, 2, 3, 1]),
    aten.slice.Tensor: lambda x, y: (x, 2, 1, 3),
    aten.cat.default: lambda x, y: ([x, y], 2),
    aten.constant_pad_nd.default: lambda x, y: (x, [1, 2], 0.0),
    aten.expand.default: lambda x, y: (x[:, :, :1], SHAPE),
    aten.flip.default: lambda x, y: (x, [3]),
    aten.index_select.default: lambda x, y: (x, 2, torch.tensor([3, 0, 0])),
    aten.max_pool2d.default: lambda x, y: (x, [2, 2]),
    aten.upsample_nearest2d.default: lambda x, y: (x, [8, 8]),
    aten.upsample_bilinear2d.default: lambda x, y: (x, [8, 8], False),
    aten.sum.dim_IntList: lambda x, y: (x, [2], True),
    aten.amax.default: lambda x, y: (x, [2], True),
}
FAMILY_ARGUMENTS = {
    "function": lambda x, y: (x,),
    "logic": lambda x, y: (x > 0, y > 0),
    "integer": lambda x, y: ((9 * x).int(), (3 * y).int().abs() + 1),
}


def apply(primitive, x, y):
    arguments = ARGUMENTS.get(primitive.op) or FAMILY_ARGUMENTS.get(primitive.family, lambda x, y: (x, y))
    options = {"rounding_mode": "trunc"} if primitive.op is aten.div.Tensor_mode else {}
    return primitive.op(*arguments(x, y), **options).float().nan_to_num()


def holds(claim, f):
    x, y, other_x, other_y = torch.randn(4, *SHAPE, generator=torch.Generator().manual_seed(0))
    result, given = f(x, y), torch.cat([x.flatten(), y.flatten(), torch.zeros(1)])
    match claim:
        case "pointwise":
            mixed = f(x.where(MASK, other_x), y.where(MASK, other_y))
            return result.shape == SHAPE and torch.allclose(mixed[MASK], result[MASK])
        case "moves":
            return torch.allclose(f(x.sin(), y.sin()), result.sin())
        case "selects":
            return bool(torch.isin(result, given).all())
        case "keeps scale":
            return bool(f(x.clamp(0, 0.1), y.clamp(0, 0.1)).sub(0.05).abs().max() < 0.0501)
        case "homogeneous":
            return torch.allclose(f(3 * x, 3 * y), 3 * result, atol=1e-5)
        case "linear":
            return torch.allclose(f(x + other_x, y + other_y), result + f(other_x, other_y), atol=1e-5)
        case "channelwise":
            return torch.allclose(f(x[:, [2, 0, 0]], y[:, [2, 0, 0]]), result[:, [2, 0, 0]])
    raise AssertionError(f"no test for {claim}")


@pytest.mark.parametrize("primitive", [p for p in PRIMITIVES.values() if p.properties], ids=lambda p: str(p.op))
def test_a_primitive_has_the_properties_that_it_claims(primitive):
    assert [claim for claim in primitive.properties if not holds(claim, lambda x, y: apply(primitive, x, y))] == []


@pytest.mark.parametrize(
    ("claim", "op"),
    [
        ("pointwise", aten.flip.default),
        ("moves", aten.maximum.default),
        ("selects", aten.upsample_bilinear2d.default),
        ("keeps scale", aten.add.Tensor),
        ("homogeneous", aten.clamp.default),
        ("linear", aten.amax.default),
        ("channelwise", aten.where.self),
    ],
)
def test_a_false_claim_would_show(claim, op):
    assert not holds(claim, lambda x, y: apply(PRIMITIVES[op], x, y))
