"""How a TFLite operator is declared. Its function takes the operator's options, and then its inputs.

The reader applies the fused activation and rounds each result, so a function computes on real values alone.
"""

from collections.abc import Callable
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from armc.errors import CannotLowerError

type Operator = Callable[..., Any]
OPERATORS: dict[str, Operator] = {}

_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_DTYPES = ("float16", "float32", "bool", "int8", "uint8", "int16", "int32", "int64")
_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    schema.ActivationFunctionType.NONE: lambda x: x,
    schema.ActivationFunctionType.RELU: torch.relu,
    schema.ActivationFunctionType.RELU_N1_TO_1: lambda x: x.clamp(-1, 1),
    schema.ActivationFunctionType.RELU6: lambda x: x.clamp(0, 6),
    schema.ActivationFunctionType.TANH: torch.tanh,
}


def reads(*names: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def without_options(function: Operator) -> Operator:
    return lambda _, *inputs: function(*inputs)


def dtype_for(code: int) -> torch.dtype:
    if (name := _TYPES.get(code, f"type {code}")) not in _DTYPES:
        raise CannotLowerError(f"tensors of {name} are not supported; convert the model to float32 or int8")
    return getattr(torch, name)


def activated(options: Any, x: Tensor) -> Tensor:
    return _ACTIVATIONS[getattr(options, "fusedActivationFunction", 0)](x)
