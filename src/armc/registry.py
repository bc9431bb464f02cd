"""Named passes: how one is declared, and the tally of what each did."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from armc.errors import Origin

Stage = Literal["aten", "fuse", "quantize", "tosa", "npu"]
STAGES: tuple[Stage, ...] = get_args(Stage)


@dataclass(frozen=True)
class Pass:
    name: str
    stage: Stage
    operators: tuple[Any, ...]  # the nodes that it is tried on; none means all
    function: Callable[..., Any]
    traced: bool = False  # the function is plain PyTorch that computes the operator
    options: dict[str, Any] = field(default_factory=dict)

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


class Tally:
    """The layers that each pass changed, one entry per change."""

    def __init__(self) -> None:
        self.layers: dict[tuple[str, Stage], list[str]] = defaultdict(list)

    def record(self, applied: Pass, origin: Origin) -> None:
        self.layers[applied.name, applied.stage].append(origin.layer)

    def copy(self) -> Tally:
        twin = Tally()
        twin.layers.update({key: list(layers) for key, layers in self.layers.items()})
        return twin
