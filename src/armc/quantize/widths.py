"""The tensors whose width is not the quantizer's to choose, and those that begin with 16 bits."""

import fnmatch

import torch
from torch.fx import Graph, Node

from armc.errors import InputError
from armc.graph.formulas import formula_of
from armc.graph.primitives import is_square
from armc.graph.symbol import aten, origin_of
from armc.measure.hardware import Hardware
from armc.quantize.groups import Group
from armc.quantize.policy import Policy


def fixed_widths(graph: Graph, group_of: dict[Node, Group], policy: Policy, hardware: Hardware) -> dict[Group, bool]:
    """Whether each has 16 bits, by the profile, the hardware or the model."""
    groups, fixed = list(dict.fromkeys(group_of.values())), {}
    if policy.wide_tensors is not None:
        if unknown := set(policy.wide_tensors) - {group.name for group in groups}:
            raise InputError(f"the profile widens {min(unknown)}, which this model lacks; remove its wide_tensors")
        fixed = {group: group.name in policy.wide_tensors for group in groups}
    else:
        for group in groups:
            if policy.activations == 16:
                fixed[group] = True
            if any(node.meta.get("wide") for node in group.members):
                fixed[group] = True
        for pattern, bits in policy.precision.items():
            if not (matches := [group for group in groups if _is_in_module(group, pattern)]):
                raise InputError(f"the profile sets the precision of '{pattern}', which matches no module of the model")
            fixed |= dict.fromkeys(matches, bits == 16)
    if not hardware.has_matmul:
        for product in graph.find_nodes(op="call_function", target=aten.bmm.default):
            fixed |= {group_of[x]: False for x in product.all_input_nodes if x in group_of}
    for group in groups:
        if given := [node.meta["given"].dtype for node in group.members if "given" in node.meta]:
            fixed[group] = torch.int16 in given
        elif group.pinned:
            fixed[group] = group.pinned.dtype is not torch.int8
    return fixed


def _is_in_module(group: Group, pattern: str) -> bool:
    paths = {origin_of(node).layer for node in group.members}
    return bool(fnmatch.filter(paths, pattern) or fnmatch.filter(paths, pattern + ".*"))


def is_inside_a_norm(group: Group) -> bool:
    """Squares that go into a sum, and sums that go into a function such as 1 / x, span too much for 8 bits."""
    users = [user for leaf in group.leaves for user in leaf.users]
    sources = {node.target for node in group.sources}
    if sources == {aten.sum.dim_IntList} and not group.is_output:
        return all(map(formula_of, users))
    is_summed = all(user.target is aten.sum.dim_IntList for user in users)
    return bool(sources) and all(map(is_square, group.sources)) and is_summed
