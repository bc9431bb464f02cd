"""The quantization points that a model brings: its Q/DQ pairs, which no pass may fold across."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.errors import Refusal
from armc.graph.driver import erase_unused
from armc.graph.formulas import lookup
from armc.graph.primitives import POINTWISE, has, is_square
from armc.graph.symbol import aten, copy_graph, origin_of, scalar_of, shape_of, sole_user
from armc.quantize.groups import shared_inputs
from armc.quantize.pt2e import OPS
from armc.tosa.ir import INT32, Encoding


def point(x: Tensor, scale: float, zero_point: int, low: int, high: int) -> Tensor:
    """A Q/DQ pair as one operator."""
    return ((x * (1 / scale)).round() + zero_point).clamp(low, high).sub(zero_point) * scale


def stored_grid(scale: float, zero_point: int, low: int, high: int) -> tuple[Encoding, int, int] | None:
    """The encoding that has the same values, and their limits in it."""
    if high - low < 256 and low <= zero_point <= high:
        shift = max(high - 127, 0) + min(low + 128, 0)
        return Encoding(torch.int8, scale, zero_point - shift), low - shift, high - shift
    if -(2**15) <= low - zero_point <= high - zero_point < 2**15:
        return Encoding(torch.int16, scale), low - zero_point, high - zero_point
    return (Encoding(torch.int32, scale), low, high) if (zero_point, low, high) == (0, *INT32.limits) else None


def _is_storable(dequantize: Any, parameters: tuple[Any, ...]) -> bool:
    """Only squares on their way into a sum can have 32 bits."""
    grid, users = stored_grid(*parameters), {user.target for user in dequantize.users}
    is_summed_square = is_square(dequantize.args[0].args[0]) and users == {aten.sum.dim_IntList}
    return grid is not None and (grid[0].dtype is not torch.int32 or is_summed_square)


def _parameters(node: Any) -> tuple[Any, ...]:
    return tuple(scalar_of(arg) if isinstance(arg, Node) else arg for arg in node.args[1:5])


def _is(node: Node, packet: Any) -> bool:
    return getattr(node.target, "overloadpacket", None) is packet


def mark_points(graph: Graph) -> list[Refusal]:
    """Turn every Q/DQ pair into a point, and say why the rest cannot be kept."""
    reasons = {}
    for node in [node for node in graph.nodes if _is(node, OPS.dequantize_per_tensor)]:
        source, parameters = node.args[0], _parameters(node)
        if None in parameters:
            reasons[node] = "its scale is computed at run time; quantize the model statically"
        elif not _is(source, OPS.quantize_per_tensor) or _parameters(source) != parameters:
            reasons[node] = "it does not undo a quantize; export with float inputs, which --io native makes integers"
        elif not _is_storable(node, parameters):
            reasons[node] = "TOSA has 8-bit activations, and 16-bit ones without a zero point; quantize to one of those"
        else:
            node.target, node.args, node.kwargs = point, (source.args[0], *parameters), {}
            erase_unused([source])
    unpaired = "only activations with one fixed scale and a float result can be kept; quantize per tensor"
    left = [node for node in graph.nodes if getattr(node.target, "namespace", None) == "quantized_decomposed"]
    return [Refusal(origin_of(node), reasons.get(node, unpaired)) for node in left if node in reasons or not reasons]


def _selected_from(node: Node) -> list[Node]:
    """The inputs, if each element of the result is one of theirs or zero."""
    adds_values = node.target is aten.constant_pad_nd.default and node.args[2]
    return shared_inputs(node) if has(node, "selects") and not adds_values else []


def loosen_points(graph: Graph) -> None:
    """Drop the points that change nothing, and let those inside a chain of functions become part of its table."""
    grids: dict[Node, tuple[Any, ...]] = {}
    roots: dict[Node, Node] = {}  # the point that a tensor is an elementwise function of
    for node in list(graph.nodes):
        if node.target is point and grids.get(node.args[0]) == node.args[1:]:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.target is point:
            grids[node], roots[node] = node.args[1:], roots.get(node.args[0], node)
        elif len(found := {grids.get(x) for x in _selected_from(node)}) == 1 and (grid := found.pop()):
            grids[node] = grid
        if node.target in POINTWISE:
            sources = {roots.get(x) for x in node.all_input_nodes if scalar_of(x) is None}
            if len(sources) == 1 and (root := sources.pop()) and shape_of(root) == shape_of(node):
                roots[node] = root
    for node, root in roots.items():
        if node.target is point and node is not root and all(roots.get(user) is root for user in node.users):
            formula = (("fake_quantize_per_tensor_affine", (("step", 0), *node.args[1:])),)
            node.target, node.args = lookup, (node.args[0], formula)


def without_points(graph: Graph) -> Graph:
    """A copy in which each point is `meta["given"]`, the encoding that the model gives a tensor."""
    graph = copy_graph(graph)
    for node in [node for node in graph.nodes if node.target is point]:
        source, grid = node.args[0], stored_grid(*node.args[1:])
        assert grid is not None
        encoding, low, high = grid
        node.meta["given"] = encoding
        is_private = bool(sole_user(source)) and "given" not in source.meta
        if is_private:
            source.meta["given"] = encoding
        # Excluding -32768 is not worth a pass over the tensor, since 16-bit tables are off by more.
        if low - encoding.limits[0] > (encoding.dtype is torch.int16) or high < encoding.limits[1]:
            node.target, node.args = aten.clamp.default, (source, *encoding.decode(torch.tensor([low, high])).tolist())
        elif is_private:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        else:  # lowering converts a reshape's input to the encoding of its result
            node.target, node.args = aten.reshape.default, (source, list(shape_of(node)))
    _spread(graph)
    return graph


def with_given(graph: Graph) -> Graph:
    for node in graph.nodes:
        if "given" in node.meta:
            node.meta["encoding"] = node.meta["given"]
    return graph


def _spread(graph: Graph) -> None:
    """Tensors that are only moved, clamped or scaled on their way from or to a point need no scale of their own."""
    for node in graph.nodes:
        if len(sources := {x.meta.get("given") for x in _selected_from(node)}) == 1 and None not in sources:
            node.meta.setdefault("given", sources.pop())
    for node in reversed(graph.nodes):
        if (given := node.meta.get("given")) is None:
            continue
        operands = shared_inputs(node)
        if node.target is aten.mul.Tensor and (gain := scalar_of(node.args[1]) or 0) > 0:
            operands, given = [node.args[0]], replace(given, scale=torch.tensor(given.scale / gain).item())
        for operand in filter(sole_user, operands):
            operand.meta.setdefault("given", given)
