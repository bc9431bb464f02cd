"""Named passes: how one is declared, and the tally of what each did."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from armc.errors import Origin

Stage = Literal["aten", "fuse", "quantize", "tosa", "npu"]
STAGES: tuple[Stage, ...] = get_args(Stage)

# What a pass promises. A rule rewrites one node and keeps its values. A transform changes the whole float graph and
# keeps its function; an adapter does so as seen through the network's ports. A policy changes no graph. A variant
# gives the same integers by another whole TOSA graph.
Kind = Literal["rule", "transform", "adapter", "policy", "variant"]
# Real data: it takes the samples for all that the model will see. Free weights: the model has not quantized them.
# No training: fine-tuning would undo it, or a checkpoint would not fit a graph that was prepared without data.
# No checkpoint: only the second of those, so it stays with --qat-steps.
Need = Literal["real data", "free weights", "no training", "no checkpoint"]


@dataclass(frozen=True)
class Pass:
    name: str
    stage: Stage
    operators: tuple[Any, ...]  # the nodes that it is tried on; none means all
    function: Callable[..., Any]
    traced: bool = False  # the function is plain PyTorch that computes the operator
    options: dict[str, Any] = field(default_factory=dict)
    kind: Kind = "rule"
    needs: tuple[Need, ...] = ()  # it is left out unless all of these hold

    def with_options(self, options: dict[str, Any]) -> Pass:
        return replace(self, options=options)


def pass_name(function_name: str) -> str:
    return function_name.replace("_", "-")


def rewrites(stage: Stage, *operators: Any) -> Callable[[Callable[..., Any]], Pass]:
    """Declare a pass. Its keyword-only parameters are its options; its docstring begins `before -> after`."""
    return lambda function: Pass(pass_name(function.__name__), stage, operators, function)


def decomposes(*operators: Any) -> Callable[[Callable[..., Any]], Pass]:
    """Declare plain PyTorch that computes `operators`, in every overload. Returning None declines."""
    return lambda function: Pass(pass_name(function.__name__), "aten", operators, function, traced=True)


def transforms(*, needs: tuple[Need, ...] = ()) -> Callable[[Callable[..., Any]], Pass]:
    """Declare a change to the whole float graph that makes it easier to quantize."""
    return lambda function: Pass(pass_name(function.__name__), "quantize", (), function, kind="transform", needs=needs)


def adapts(*, needs: tuple[Need, ...] = ()) -> Callable[[Callable[..., Any]], Pass]:
    """Declare a transform that leaves a gain and an offset of some inputs or outputs to the caller."""
    return lambda function: Pass(pass_name(function.__name__), "quantize", (), function, kind="adapter", needs=needs)


def policy(*, needs: tuple[Need, ...] = ()) -> Callable[[Callable[..., Any]], Pass]:
    """Declare a way to choose ranges, widths or rounding."""
    return lambda function: Pass(pass_name(function.__name__), "quantize", (), function, kind="policy", needs=needs)


class Tally:
    """The layers that each pass changed, one entry per change."""

    def __init__(self) -> None:
        self.layers: dict[tuple[str, Stage], list[str]] = defaultdict(list)

    def record(self, applied: Pass, origin: Origin) -> None:
        self.layers[applied.name, applied.stage].append(origin.layer)

    def add(self, other: Tally) -> None:
        for key, layers in other.layers.items():
            self.layers[key] += layers

    def copy(self) -> Tally:
        twin = Tally()
        twin.add(self)
        return twin
