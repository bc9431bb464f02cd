"""What a user's own pass needs to read and build ATen graphs."""

from armc.graph.symbol import (
    Symbol,
    arguments,
    aten,
    call,
    dtype_of,
    is_constant,
    scalar_of,
    shape_of,
    sole_user,
    tensor_of,
)

__all__ = [
    "Symbol",
    "arguments",
    "aten",
    "call",
    "dtype_of",
    "is_constant",
    "scalar_of",
    "shape_of",
    "sole_user",
    "tensor_of",
]
