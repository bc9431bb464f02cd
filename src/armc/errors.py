"""The errors that armc reports without a traceback, each with its exit code."""

from collections.abc import Sequence
from dataclasses import dataclass, field


class ArmcError(Exception):
    """A fault in armc itself, such as a failed self-check."""

    exit_code = 1


class InputError(ArmcError):
    """Bad usage or input. The message names the cause and the remedy."""

    exit_code = 2


@dataclass(frozen=True)
class Origin:
    """Where in the user's model something comes from."""

    module: str = ""  # the path of the innermost module, "" for the root
    operator: str = ""
    source: str = ""  # file:line
    node: str = field(default="", compare=False, repr=False)  # of the imported graph, for CPU fallback

    @property
    def layer(self) -> str:
        return self.module or self.operator


@dataclass(frozen=True)
class Refusal:
    origin: Origin
    reason: str  # the limit, the actual value and a way out

    def __str__(self) -> str:
        source = f" ({self.origin.source})" if self.origin.source else ""
        return f"{self.origin.operator} in {self.origin.module or 'the top module'}{source}: {self.reason}"


class UnsupportedError(ArmcError):
    """The target cannot run the model."""

    exit_code = 3

    def __init__(self, target: str, refusals: Sequence[Refusal]) -> None:
        self.target, self.refusals = target, list(dict.fromkeys(refusals))
        self.nodes = {refusal.origin.node for refusal in refusals}
        super().__init__("\n".join([f"{target} cannot run this model:", *(f"  {r}" for r in self.refusals)]))


class BudgetError(ArmcError):
    """A limit on accuracy, cycles or memory is missed. The message gives the best reachable figure."""

    exit_code = 4


class CannotLowerError(Exception):
    """Raised inside the compiler with the reason; the stage that catches it adds the origin."""
