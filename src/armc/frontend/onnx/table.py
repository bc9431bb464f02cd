"""How an ONNX operator is declared.

Its function takes the node's inputs by position and its attributes by name, with the defaults of the specification.
An attribute that a later opset made an input is one parameter. One called `context` gets a `Context`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from armc.errors import CannotLowerError
from armc.frontend.foreign.recording import Recording

type Operator = Callable[..., Any]
OPERATORS: dict[str, Operator] = {}

_DTYPES = {
    **dict.fromkeys(("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE"), torch.float32),
    **{name.upper(): getattr(torch, name) for name in ("bool", "int8", "uint8", "int16", "uint16", "int32", "int64")},
    "INT4": torch.int8,
    "UINT4": torch.uint8,
}


@dataclass(frozen=True)
class Context:
    opset: int
    outputs: int  # how many the node has
    recording: Recording
    run: Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]  # a subgraph, on these inputs


def reads(*names: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def dtype_for(code: int) -> torch.dtype:
    name = onnx.TensorProto.DataType.Name(code)
    if name not in _DTYPES:
        raise CannotLowerError(f"tensors of {name.lower()} are not supported; export with float32, int8 or int64")
    return _DTYPES[name]


def tensor_from(proto: onnx.TensorProto) -> Tensor:
    dtype = str(dtype_for(proto.data_type)).removeprefix("torch.")
    return torch.from_numpy(np.array(onnx.numpy_helper.to_array(proto), dtype))
