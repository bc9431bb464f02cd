"""What a target runs, read from the passes, the lowering rules and the target's limits."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from armc.backends.ethos_u.passes.limits import U55_LACKS
from armc.backends.ethos_u.targets import Target
from armc.graph.primitives import FUNCTIONS
from armc.graph.symbol import aten
from armc.lowering.elementwise import NAMES
from armc.lowering.graph import RULES
from armc.pipeline.profile import Profile, load_profile
from armc.registry import Pass

_TOSA_NAMES = NAMES | {aten.where.self: "SELECT", aten.index_select.default: "GATHER"}


@dataclass(frozen=True)
class OperatorRow:
    name: str
    family: str
    supported: bool
    how: str


def operator_table(target: Target, profile: Profile) -> list[OperatorRow]:
    """An operator's row is that of its lowering rule, or else of the most specific pass that names it."""
    enabled, profiles = profile.entries(), (profile, load_profile(target.default_profile))
    passes = [rule for source in profiles for rule in (*source.passes("aten"), *source.passes("fuse"))]
    passes.sort(key=lambda rule: (rule.name not in enabled, "decompose" not in rule.name, len(rule.operators)))
    rows = [_lowered(op, target, profile) for op in RULES if hasattr(op, "overloadpacket")]
    rows += [row for rule in passes for row in _rewritten(rule, rule.name in enabled)]
    return sorted({row.name: row for row in reversed(rows)}.values(), key=lambda row: (row.family, row.name))


def _name(op: Any) -> str:
    return getattr(op, "overloadpacket", op).__name__


def _family(function: Any) -> str:
    package, _, module = function.__module__.rpartition(".")
    return "primitives" if package == "armc.lowering" else module if package == "armc.passes" else "your own"


def _lowered(op: Any, target: Target, profile: Profile) -> OperatorRow:
    supported, how = True, "a lookup table" if target.integer and op in FUNCTIONS else "lowered to TOSA"
    if target.family in ("u55", "u65") and (lack := U55_LACKS.get(_TOSA_NAMES.get(op, ""))):
        supported = lack[1] in profile.entries()
        how = f"the NPU has no {lack[0]}; {'emulated by' if supported else 'enable'} the pass {lack[1]}"
    name = {aten.div.Tensor_mode: "div (integers)", aten._to_copy.default: "casts"}.get(op, _name(op))
    return OperatorRow(name, _family(RULES[op]), supported, how)


def _rewritten(rule: Pass, is_enabled: bool) -> Iterator[OperatorRow]:
    how = (rule.function.__doc__ or rule.name).partition("\n")[0] if is_enabled else f"enable the pass {rule.name}"
    for op in rule.operators:
        if not isinstance(op, FunctionType) and not _name(op).startswith("_"):
            yield OperatorRow(_name(op), _family(rule.function), is_enabled, how)
