"""Which tensors share a scale, so that no operator is spent on converting between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from armc.graph.formulas import formula_of
from armc.graph.primitives import COMPARISONS, HUGE, has, views_above
from armc.graph.symbol import (
    aten,
    inputs_of,
    is_constant,
    is_float,
    origin_of,
    outputs_of,
    scalar_of,
    shape_of,
    sole_user,
)
from armc.graph.wide import wide_lookup
from armc.tosa.ir import Encoding


@dataclass(eq=False)
class Group:
    members: list[Node] = field(default_factory=list)
    gains: dict[Node, float] = field(default_factory=dict)  # of the members whose scale is a multiple of the group's
    sources: list[Node] = field(default_factory=list)  # where rounding happens
    leaves: list[Node] = field(default_factory=list)  # what is read from outside, which sets the range
    pinned: Encoding | None = None  # from `meta["fixed_encoding"]`
    gives_whole_numbers: bool = False  # in a part of an output, such as a class index beside its score
    name: str = ""  # the layer where it begins, and its number there

    @property
    def is_input(self) -> bool:
        return any(node.op == "placeholder" for node in self.members)

    @property
    def is_output(self) -> bool:
        return any(user.op == "output" for node in self.leaves for user in node.users)

    def member_encoding(self, node: Node, shared: Encoding) -> Encoding:
        return replace(shared, scale=torch.tensor(shared.step * self.gains.get(node, 1.0)).item())


def is_ceiling(node: Any) -> bool:
    """Whether `node` is a mask of huge values. It saturates any scale, so its readers need not share one."""
    is_choice = node.target is aten.where.self and all(user.target is aten.minimum.default for user in node.users)
    return is_choice and all(abs(scalar_of(x) or 0) > HUGE / 10 for x in node.args[1:])


def shared_inputs(node: Node) -> list[Node]:
    """The inputs that are stored like the node's result."""
    if is_float(node) and has(node, "keeps scale"):
        return [operand for operand in node.all_input_nodes if is_float(operand) and not is_ceiling(operand)]
    if is_float(node) and node.target is aten.clamp.default and sole_user(node.args[0]):  # type: ignore[arg-type]
        return node.all_input_nodes
    return []


def _scaled_inputs(node: Any) -> list[Node]:
    """The tensors that `node` only multiplies by a positive number, which their own scale can do."""
    if node.target is not aten.mul.Tensor or not is_float(node) or (scalar_of(node.args[1]) or 0) <= 0:
        return []
    source, views = views_above(node.args[0])
    is_free = source.op == "call_function" and not shared_inputs(source) and "fixed_encoding" not in source.meta
    return [source, *views] if sole_user(source) and is_free else []


def _repetitions(graph: Graph, weight_users: Sequence[list[Node]]) -> list[list[Node]]:
    """The nodes that do the same in every step of a recurrent layer. With one scale they share their tables."""
    shared = [users for users in weight_users if len(users) > 2 and len({origin_of(node) for node in users}) == 1]
    roles: dict[Node, tuple[Any, ...]] = {node: (index,) for index, users in enumerate(shared) for node in users}
    for node in graph.nodes if shared else ():
        known = [(*roles[x], place) for place, x in enumerate(node.all_input_nodes) if x in roles]
        if not known or node in roles or not is_float(node):
            continue
        if len(nearest := min(known, key=len)) < 32 and origin_of(node) == origin_of(shared[nearest[0]][0]):
            roles[node] = (*nearest, node.target, shape_of(node), formula_of(node))
    scaled = {x for node in graph.nodes for x in _scaled_inputs(node)}  # their scales are multiples of the group's
    alike: dict[tuple[Any, ...], list[Node]] = {}
    for node, role in roles.items():
        alike.setdefault((*role, node in scaled), []).append(node)
    return list(alike.values())


def find_groups(
    graph: Graph, pairs: Sequence[tuple[int, int]], weight_users: Sequence[list[Node]] = ()
) -> dict[Node, Group]:
    """A group for every float tensor, but for constants that need not share a scale."""
    groups = {node: Group([node]) for node in graph.nodes if is_float(node) and not is_constant(node)}

    def join(*nodes: Node) -> None:
        kept, *others = sorted({groups.setdefault(n, Group([n])) for n in nodes}, key=lambda g: -len(g.members))
        for other in others:
            kept.members += other.members
            groups.update(dict.fromkeys(other.members, kept))

    inside: dict[Node, list[Node]] = {}
    pinned: dict[Node, Encoding] = {}
    for node in graph.nodes:
        operands = [] if "fixed_encoding" in node.meta else shared_inputs(node) or _scaled_inputs(node)
        if "fixed_encoding" in node.meta:
            pinned[node] = node.meta["fixed_encoding"]
        elif len(operands) == 1 and operands[0] in pinned:
            pinned[node] = pinned[operands[0]]
        # Other values may not fit a fixed encoding, so it is converted where they meet.
        inside[node] = [x for x in operands if x not in pinned or node in pinned]
        if inside[node]:
            join(node, *inside[node])
        elif node.target in COMPARISONS and all(is_float(x) and x not in pinned for x in node.all_input_nodes):
            join(*node.all_input_nodes)
        elif node.target is wide_lookup and not any(x in pinned for x in node.args[0]):
            join(*node.args[0])  # their squares are added as they are
    for nodes in _repetitions(graph, weight_users):
        join(*nodes)
    for place, output in pairs:
        if is_float(inputs_of(graph)[place]):
            join(inputs_of(graph)[place], outputs_of(graph)[output])
    for node in outputs_of(graph):
        if is_float(node):
            join(node)
    begun: Counter[str] = Counter()
    for group in dict.fromkeys(groups[node] for node in graph.nodes if node in groups):
        group.members.sort()
        layer = origin_of(group.members[0]).layer
        group.name, begun[layer] = f"{layer}:{begun[layer]}", begun[layer] + 1
        for node in reversed(group.members):
            for operand in _scaled_inputs(node):
                group.gains[operand] = group.gains.get(node, 1.0) / scalar_of(node.args[1])  # type: ignore[operator]
        group.pinned = next((pinned[node] for node in group.members if node in pinned), None)
        group.sources = [
            node for node in group.members if all(map(is_constant, inside[node])) and not is_constant(node)
        ]
        group.leaves = [node for node in group.members if any(node not in inside[user] for user in node.users)]
    return {node: groups[node] for node in graph.nodes if node in groups}
