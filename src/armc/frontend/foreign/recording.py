"""Collects a file's operators in a graph, and holds that graph to the file's own runtime."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Interpreter, Node

from armc.errors import CannotLowerError, Origin, Refusal, UnsupportedError
from armc.frontend.files import check_node_count
from armc.frontend.foreign.layout import cancel_transposes
from armc.frontend.foreign.rounding import grid_for, rounded, to_integers, to_real
from armc.frontend.images import ImageOptions, channel_axis
from armc.frontend.programs import Shape
from armc.frontend.sources import Found
from armc.graph.driver import erase_unused
from armc.graph.given import OPS, Given, Grid
from armc.graph.network import Network, Port, held_states, in_pytorch
from armc.graph.symbol import Symbol, as_module, inputs_of, node_of, origin_of, placeholder

# Runs the file on tensors as it stores them, and gives those that are asked for. Both go by the file's own keys.
Runtime = Callable[[Mapping[Any, Tensor], Sequence[Any]], list[Tensor]]

UNKNOWN = "armc does not read this operator; export the model without it, and compute it in the firmware"
_STEPS_APART = 3  # by which integer kernels may differ from exact arithmetic, in 8 bits
_SHARE_APART = 0.02


class Skipped(Exception):
    """An operand is missing, because an operator further up was refused."""


@dataclass(frozen=True)
class Slot:
    """A tensor of the file. If that holds integers on a grid, the network has their real values."""

    key: Hashable
    name: str
    grid: Grid | None = None

    def stored(self, x: Tensor) -> Tensor:
        return x if self.grid is None else to_integers(x, self.grid)

    def real(self, y: Tensor) -> Tensor:
        return y if self.grid is None else to_real(y, self.grid)


@dataclass
class Recording:
    """Operators on its symbols must run in inference mode, in which composite ones such as lstm stay whole."""

    graph: Graph = field(default_factory=Graph)
    given: Given = field(default_factory=Given)
    inputs: list[Slot] = field(default_factory=list)
    state: dict[Slot, Tensor] = field(default_factory=dict)  # with its initial values
    refusals: list[Refusal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _example: list[Tensor] = field(default_factory=list)
    _watched: dict[Node, Slot] = field(default_factory=dict)

    def input(self, slot: Slot, shape: Shape) -> Tensor:
        self._example.append(shape.make_example(len(self.inputs)))
        self.inputs.append(slot)
        return self._placeholder(slot, self._example[-1])

    def held(self, slot: Slot, initial: Tensor) -> Tensor:
        """State, which comes after all inputs."""
        self.state[slot] = initial
        return self._placeholder(slot, initial)

    def _placeholder(self, slot: Slot, like: Tensor) -> Tensor:
        x = placeholder(self.graph, f"input_{len(inputs_of(self.graph))}", like)
        x.node.meta["origin"] = Origin(operator=slot.name)
        with self.operator(Origin(operator=slot.name)):
            y = rounded(x, slot.grid)
        return y

    def dequantized(self, integers: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """A constant's real values. Its scales are noted, so that it gets its own integers back."""
        if integers.dtype.itemsize <= 2:
            self.given.scales.append(scale.float().flatten())
            if scale.numel() == 1:
                self.given.grids.append(grid_for(scale.item(), int(zero_point), integers.dtype))
        return ((integers.double() - zero_point.double()) * scale.double()).float()

    @contextlib.contextmanager
    def operator(self, origin: Origin) -> Iterator[None]:
        """What is recorded inside comes from there. A failure is noted as a refusal, and reading goes on."""
        last = next(iter(reversed(self.graph.nodes)), None)
        try:
            yield
        except Skipped:
            pass
        except CannotLowerError as error:
            misfit = error.__cause__ and not isinstance(error.__cause__, NotImplementedError)
            self.refusals.append(Refusal(origin, _misfit(error.__cause__) if misfit else str(error)))
        except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            self.refusals.append(Refusal(origin, _misfit(error)))
        for new in reversed(self.graph.nodes):
            if new is last:
                break
            new.meta.setdefault("origin", origin)
        check_node_count(len(self.graph.nodes) // 4)  # a constant or two and a Q/DQ pair come with each operator

    def watch(self, slot: Slot, x: Tensor) -> None:
        """Have a quantized tensor compared with the runtime's."""
        if isinstance(x, Symbol) and slot.grid:
            self._watched[x.node] = slot

    @property
    def watched(self) -> list[Hashable]:
        return [slot.key for slot in self._watched.values()]

    def require_no_refusals(self) -> None:
        if self.refusals:
            raise UnsupportedError("armc", self.refusals)

    def finish(self, outputs: Sequence[tuple[Slot, Tensor]], runtime: Runtime | None) -> Found:
        """The new state is last among the outputs. Without a runtime, the graph as recorded is the reference."""
        graph, given, returned = self.graph, [*self.inputs, *self.state], [slot for slot, _ in outputs]
        graph.output([node_of(graph, y) for _, y in outputs])
        erase_unused(graph.nodes)

        def run(inputs: Sequence[Tensor], wanted: Sequence[Slot] = returned) -> list[Tensor]:
            assert runtime is not None
            stored = {slot.key: slot.stored(x) for slot, x in zip(given, inputs, strict=True)}
            return list(map(Slot.real, wanted, runtime(stored, [slot.key for slot in wanted]), strict=True))

        grids = list(map(_grid_after, inputs_of(graph)[: len(self.inputs)]))
        example = list(map(_spread_over, grids, self._example, strict=True))
        self._compare([*example, *self.state.values()], run)
        reference = run if runtime else in_pytorch(as_module(graph))
        cancel_transposes(graph)

        names = _distinct([slot.name for slot in (*given, *returned[: len(returned) - len(self.state)])])
        inputs, results = names[: len(self.inputs)], names[len(given) :]
        initial = dict(zip(names[len(inputs) : len(given)], map(torch.clone, self.state.values()), strict=True))
        states = held_states(initial, len(inputs), len(results))
        is_quantized = any(node.target is OPS.quantize_per_tensor.default for node in graph.nodes)
        ports = [list(map(Port, each)) for each in (inputs, results)]
        network = Network(graph, ports[0], ports[1], states, reference, self.given if is_quantized else None)
        image = next(filter(None, map(_pixels, self.inputs, example, strict=True)), None)
        return Found(network, tuple(example), any(grids), image=image, notes=self.notes)

    @torch.no_grad()
    def _compare(self, inputs: list[Tensor], run: Callable[[Sequence[Tensor], Sequence[Slot]], list[Tensor]]) -> None:
        watched = {node: self._watched[node] for node in self.graph.nodes if node in self._watched}
        if watched:
            values = run(inputs, list(watched.values()))
            expected = {node.name: (slot, y) for (node, slot), y in zip(watched.items(), values, strict=True)}
            _Comparison(self.graph, expected).run(*inputs)


class _Comparison(Interpreter):
    """One flipped rounding spreads through a quantized model, so each operator gets the runtime's own values."""

    def __init__(self, graph: Graph, expected: Mapping[str, tuple[Slot, Tensor]]) -> None:
        super().__init__(as_module(graph))
        self.expected, self.extra_traceback = expected, False

    def run_node(self, node: Node) -> Any:
        ours = super().run_node(node)
        if node.name not in self.expected:
            return ours
        slot, theirs = self.expected[node.name]
        assert slot.grid is not None
        step = slot.grid.scale * max(1, (slot.grid.high - slot.grid.low) / 255)
        if ours.shape != theirs.shape or ((ours - theirs).abs() > _STEPS_APART * step).float().mean() > _SHARE_APART:
            reason = "armc and the file's own runtime disagree on its result; compile the float model"
            raise UnsupportedError("armc", [Refusal(origin_of(node), reason)])
        return theirs


def _misfit(error: BaseException | None) -> str:
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
    return f"its operands do not fit it ({cause}); check --input-shape, or export the model again"


def _grid_after(x: Node) -> Grid | None:
    return next((Grid(*user.args[1:5]) for user in x.users if user.target is OPS.quantize_per_tensor.default), None)  # type: ignore[arg-type]


def _spread_over(grid: Grid | None, like: Tensor) -> Tensor:
    if grid is None:
        return like.clone()
    generator = torch.Generator().manual_seed(0)
    return to_real(torch.randint(grid.low, grid.high + 1, like.shape, generator=generator), grid)


def _pixels(slot: Slot, example: Tensor) -> ImageOptions | None:
    """A quantized picture of uint8 holds the pixels themselves."""
    if slot.grid is None or (slot.grid.low, slot.grid.high) != (0, 255) or channel_axis(example.shape) is None:
        return None
    return ImageOptions((slot.grid.zero_point / 255,), (1 / (255 * slot.grid.scale),))


def _distinct(names: Sequence[str]) -> list[str]:
    found: list[str] = []
    for position, name in enumerate(names):
        found.append(name if name and name not in found else f"{name or 'tensor'}_{position}")
    return found
