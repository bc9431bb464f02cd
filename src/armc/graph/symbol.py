"""ATen graphs, and the recording of plain PyTorch into them.

A node's `meta["val"]` is a meta tensor with its shape and dtype, or for a constant the tensor itself.
"""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from armc.errors import CannotLowerError, Origin
from armc.torch_compat import (
    NO_TORCH_FUNCTION,
    OpOverload,
    make_wrapper_subclass,
    name_of,
    pytree,
    schema_of,
)

aten = torch.ops.aten

_PLACEMENT = ("memory_format", "layout", "device", "pin_memory", "non_blocking")


class Symbol(Tensor):
    """Stands for a node's result. Every operator that is applied to it becomes a node.

    Operators on constants alone never come here, so they are simply computed.
    """

    node: Node
    aliased = False

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, node: Node) -> Symbol:
        symbol = make_wrapper_subclass(cls, shape_of(node), dtype=dtype_of(node), device=torch.device("cpu"))
        symbol.node = node
        return symbol

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Symbol({self.node})"

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        symbols: list[Symbol] = []
        map_aggregate((args, kwargs), lambda arg: symbols.append(arg) if isinstance(arg, Symbol) else None)
        graph, first = symbols[0].node.graph, args[0]
        if not schema_of(op).is_mutable:
            result = call(graph, op, *args, **kwargs or {})
            if op.is_view:
                map_aggregate((first, result), lambda view: setattr(view, "aliased", True))
            return result
        pure = out_of_place(op)
        if pure is None or not isinstance(first, Symbol) or first.aliased or torch.Tag.inplace_view in op.tags:
            raise CannotLowerError(f"{op} writes into another tensor")
        first.node = call(graph, pure, *args, **kwargs or {}).to(first.dtype).node
        return first


def out_of_place(op: OpOverload) -> OpOverload | None:
    name = name_of(op).replace("__i", "__") if name_of(op).startswith("__i") else name_of(op).removesuffix("_")
    packet: Any = getattr(aten, name, None)
    overloads = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    types = [parameter.type for parameter in schema_of(op).arguments]
    return next(
        (p for p in overloads if not schema_of(p).is_mutable and [a.type for a in schema_of(p).arguments] == types),
        None,
    )


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def dtype_of(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def is_float(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor) and dtype_of(node).is_floating_point


def is_complex(node: Node) -> bool:
    """Whether any of the node's results is."""
    val = node.meta.get("val")
    return any(isinstance(x, Tensor) and x.is_complex() for x in (val if isinstance(val, tuple | list) else [val]))


def origin_of(node: Node) -> Origin:
    return node.meta.get("origin", Origin())


def is_constant(x: Any) -> bool:
    """Whether a node or tensor is known at compile time."""
    return x.op == "get_attr" if isinstance(x, Node) else isinstance(x, Tensor) and not isinstance(x, Symbol)


def scalar_of(x: Any) -> float | None:
    """The number that a constant of one element holds."""
    data = x.meta["val"] if isinstance(x, Node) else x
    return data.item() if is_constant(x) and data.numel() == 1 else None


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def tensor_of(node: Node) -> Tensor:
    return node.meta["val"] if is_constant(node) else Symbol(node)


def arguments(node: Node) -> Any:
    """A node's positional arguments as tensors to compute with."""
    return map_arg(node.args, tensor_of)


def named_arguments(node: Node) -> dict[str, Any]:
    """The same, by the names in the operator's schema."""
    names = (parameter.name for parameter in schema_of(node.target).arguments)
    return dict(zip(names, arguments(node), strict=False))


def node_of(graph: Graph, x: Tensor) -> Node:
    if isinstance(x, Symbol):
        return x.node
    node = graph.create_node("get_attr", "constant")
    node.target = node.name
    set_constant(node, x)
    return node


def set_constant(node: Node, x: Tensor) -> None:
    with torch.inference_mode(False):  # an inference tensor could not take part in a backward pass
        node.meta["val"] = x.clone() if x.is_inference() else x.detach()


def placeholder(graph: Graph, name: str, like: Tensor) -> Symbol:
    node = graph.placeholder(name)
    node.target = node.name
    node.meta |= {"val": torch.empty(like.shape, dtype=like.dtype, device="meta"), "origin": Origin(operator=name)}
    return Symbol(node)


def call(graph: Graph, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Add one node, with the positional defaults filled in."""
    args, kwargs = map_aggregate((args, kwargs), _single_precision)
    kwargs = {key: arg for key, arg in kwargs.items() if key not in _PLACEMENT and arg is not None}
    if isinstance(op, OpOverload):
        rest = [parameter for parameter in schema_of(op).arguments[len(args) :] if not parameter.kwarg_only]
        args = (*args, *(kwargs.pop(parameter.name, parameter.default_value) for parameter in rest))
    val = _infer(op, _describe(args), tuple((key, _describe(arg)) for key, arg in kwargs.items()))
    if not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(val)):  # a question about shapes or dtypes
        return val
    args, kwargs = map_aggregate((args, kwargs), lambda arg: node_of(graph, arg) if isinstance(arg, Tensor) else arg)
    node = graph.call_function(op, args, kwargs)
    node.meta["val"] = val
    if not isinstance(val, tuple | list):
        return Symbol(node)
    items = [graph.call_function(operator.getitem, (node, index)) for index in range(len(val))]
    for item, item_val in zip(items, val, strict=True):
        item.meta["val"] = item_val
    return (list if isinstance(val, list) else tuple)(Symbol(item) for item in items)


def _single_precision(arg: Any) -> Any:
    """The graph has one float type; the target decides how it is stored."""
    if isinstance(arg, torch.dtype) and arg.is_floating_point:
        return torch.float32
    return arg.float() if is_constant(arg) and arg.is_floating_point() else arg


def call_like(node: Any, *args: Any) -> Any:
    """The operator of `node` on other arguments, as part of the same layer."""
    if not any(isinstance(arg, Symbol) for arg in pytree.tree_leaves(args)):
        return node.target(*args, **node.kwargs)
    result = call(node.graph, node.target, *args, **node.kwargs)  # type: ignore[arg-type]
    result.node.meta["origin"] = origin_of(node)
    return result


def _describe(arg: Any) -> Any:
    if isinstance(arg, Tensor):
        return Tensor, (tuple(arg.shape), arg.dtype)
    if isinstance(arg, tuple | list):
        return list, tuple(map(_describe, arg))
    return type(arg), arg


def _materialize(description: Any) -> Any:
    kind, arg = description
    if kind is Tensor:
        return torch.empty(arg[0], dtype=arg[1], device="meta")
    return [*map(_materialize, arg)] if kind is list else "meta" if kind is torch.device else arg


@lru_cache(maxsize=4096)
def _infer(op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    kwargs = {key: _materialize(arg) for key, arg in kwargs}
    if isinstance(op, OpOverload) and any(p.name == "device" and p.kwarg_only for p in schema_of(op).arguments):
        kwargs["device"] = "meta"
    if op is aten.istft.default:  # it reads the window's values, so it runs on no meta tensor
        ones = (torch.ones_like(x, device="cpu") if isinstance(x, Tensor) else x for x in _materialize(args))
        return op(*ones).to("meta")
    try:
        return op(*_materialize(args), **kwargs)
    except (RuntimeError, NotImplementedError) as error:
        raise CannotLowerError(
            "it gives a Python value, or a shape that depends on the data; use fixed shapes and where"
        ) from error


def outputs_of(graph: Graph) -> list[Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def inputs_of(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def copy_graph(graph: Graph) -> Graph:
    twin = Graph()
    twin.output(twin.graph_copy(graph, {}))
    return twin


def as_module(graph: Graph) -> GraphModule:
    constants = {str(node.target): node.meta["val"] for node in graph.nodes if is_constant(node)}
    return GraphModule(constants, copy_graph(graph))
