"""The private names of torch that armc uses, so that a new release of torch has one place to be checked against.

The readers of torch's own file formats, in `frontend/`, import the private modules of those formats themselves.
"""

from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["HigherOrderOperator", "OpOverload", "TorchDispatchMode", "decomposition_table", "pytree"]

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass


def name_of(op: Any) -> str:
    """Such as "add" for every overload of it, and "" for what is no operator."""
    return getattr(op, "_opname", "")


def schema_of(op: Any) -> Any:
    return op._schema


def is_erased(node: Node) -> bool:
    return node._erased
