"""Builds the network of one call from that of the whole window, and checks the one against the other."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from torch.fx.node import map_arg

from armc.errors import CannotLowerError, Refusal, UnsupportedError
from armc.graph.network import Network, held_states, in_pytorch
from armc.graph.symbol import as_module, aten, call, inputs_of, is_constant, origin_of, outputs_of, placeholder
from armc.measure.equivalence import Equivalence, decides
from armc.torch_compat import pytree
from armc.transforms.streaming import attention, edges
from armc.transforms.streaming.operators import LOOKS_AHEAD, RECURRENT, RULES, NeedsWindowError, Site, pointwise
from armc.transforms.streaming.timeline import StepError, Stream, Timeline


@dataclass(frozen=True)
class Flow:
    """Along which axis an output's chunks are joined, and how many positions come before the window's first."""

    axis: int | None  # None for one answer a call
    delay: int


@dataclass(frozen=True)
class Streamed:
    network: Network
    flows: list[Flow]
    delay: int  # positions of the input by which the latest answer trails the signal
    fault: str | None  # what the check found


@dataclass(frozen=True)
class _Summary:
    """A tensor without a time axis, which each call computes from the latest window."""

    value: Tensor
    cause: Node  # that summed up time
    lag: float  # calls by which its window trails the signal


class _RefusedError(Exception):
    def __init__(self, node: Node, reason: str) -> None:
        self.refusal = Refusal(origin_of(node), reason)


def cut_into_calls(sample: Sequence[Tensor], axis: int, step: int, call: int) -> tuple[Tensor, ...]:
    return sample[0].narrow(axis, call * step, step), *sample[1:]


def streamed(network: Network, axis: int, step: int, samples: Sequence[Sequence[Tensor]]) -> Streamed:
    """The graph has primitives and recurrent layers. Raises `StepError` if the step does not suit its strides."""
    with torch.inference_mode():  # composite operators reach a Symbol whole only in this mode
        builder = _Builder(network, axis, step, samples[0])
        results = builder.build()
    time = builder.time
    flows = [Flow(y.axis, y.delay) if isinstance(y, Stream) else Flow(None, 0) for y in results]
    lags = [_lag(time, y) if isinstance(y, Stream) else y.lag for y in results if isinstance(y, Stream | _Summary)]
    fault = _check(builder, network, results, samples)
    graph, initial = time.finished(list(map(_tensor, results)))
    states = held_states(initial, len(network.inputs), len(results))
    one_call = replace(network, graph=graph, states=states, reference=in_pytorch(as_module(graph)))
    return Streamed(one_call, flows, round(max(lags, default=0) * step), fault)


def _lag(time: Timeline, stream: Stream) -> float:
    return max(stream.length - time.arrived(stream), 0) / stream.size


def _tensor(value: Any) -> Any:
    return value.chunk if isinstance(value, Stream) else value.value if isinstance(value, _Summary) else value


class _Builder:
    """Goes through the nodes in order. A refusal counts only if an output needs that node."""

    def __init__(self, network: Network, axis: int, step: int, sample: Sequence[Tensor]) -> None:
        self.graph, self.axis, self.step = network.graph, axis, step
        self.time = Timeline(sample[0].shape[axis] // step)
        interpreter = Interpreter(module := as_module(self.graph), garbage_collect_values=False)
        interpreter.run(*sample)
        self.wholes = dict(zip(self.graph.nodes, map(interpreter.env.get, module.graph.nodes), strict=True))
        self.values: dict[Node, Any] = {}
        self.summed: dict[Node, Stream] = {}  # the streams that windows are opened on
        for node, x in zip(inputs_of(self.graph), cut_into_calls(sample, axis, step, 0), strict=True):
            self.values[node] = placeholder(self.time.graph, node.name, x)
            self.values[node].node.meta = node.meta | self.values[node].node.meta
        first = inputs_of(self.graph)[0]
        self.values[first] = Stream(self.values[first], axis, 0, sample[0])

    def build(self) -> list[Any]:
        for node in self.graph.nodes:
            if is_constant(node):
                self.values[node] = node.meta["val"]
            elif node.op == "call_function":
                self.values[node] = self._attempt(node)
        try:
            results = list(map(self.value_of, outputs_of(self.graph)))
        except _RefusedError as error:
            raise UnsupportedError("A stream", [error.refusal]) from None
        for y in results:
            if (
                isinstance(y, _Summary)
                and y.cause.target is aten.softmax.int
                and y.value.shape == self.wholes[y.cause].shape
            ):
                raise UnsupportedError("A stream", [Refusal(origin_of(y.cause), LOOKS_AHEAD)])
        return [self.time.delayed(y, max(y.delay, 0)) if isinstance(y, Stream) else y for y in results]

    def value_of(self, node: Node) -> Any:
        if isinstance(value := self.values[node], _RefusedError | StepError):
            raise value
        return value

    def _attempt(self, node: Node) -> Any:
        graph, self.time.layer = self.time.graph, origin_of(node).layer
        try:
            value = self._translate(node)
            if isinstance(value, Stream) and value.length == 1:
                value = self._window(node, value, node)
        except CannotLowerError as error:
            value = _RefusedError(node, str(error))
        except (_RefusedError, StepError) as error:
            value = error
        for new in reversed(graph.nodes):
            if "origin" in new.meta:
                break
            new.meta["origin"] = origin_of(node)
        return value

    def _translate(self, node: Any) -> Any:
        site = Site(self.time, node, self.wholes)
        if node.target is operator.getitem:
            source, value = node.args[0], self.value_of(node.args[0])[node.args[1]]
            is_final_state = isinstance(self.values[source.args[0]], Stream) and not isinstance(value, Stream)
            return _Summary(value, source, _lag(self.time, self.values[source][0])) if is_final_state else value
        whole_pattern = {aten.bmm.default: attention.attended, aten.cat.default: edges.concatenated}.get(node.target)
        if whole_pattern and (found := whole_pattern(site, self.value_of)):
            return found
        operands = {x: self.value_of(x) for x in node.all_input_nodes}
        if not any(isinstance(x, Stream) for x in operands.values()):
            return self._timeless(node, operands)
        try:
            return self._flowing(site, operands)
        except NeedsWindowError:
            windows = {x: self._window(x, value, node) for x, value in operands.items() if isinstance(value, Stream)}
            return self._timeless(node, operands | windows)

    def _flowing(self, site: Site, operands: dict[Node, Any]) -> Any:
        node = site.node
        if summary := next((x for x in operands.values() if isinstance(x, _Summary)), None):
            if summary.cause.target is aten.softmax.int:  # the weights of attentive pooling
                raise NeedsWindowError
            raise _RefusedError(summary.cause, f"it sums up the whole window for each position: {LOOKS_AHEAD}")
        x, *rest = args = map_arg(node.args, operands.__getitem__)
        if node.target is aten.index_select.default and isinstance(x, Stream) and rest[0] % x.chunk.dim() == x.axis:
            if is_constant(rest[1]):
                return edges.gathered(site, x, rest[1])
        elif node.target in RECURRENT and not isinstance(x, Stream):
            raise CannotLowerError(LOOKS_AHEAD)
        if node.target not in RULES and hasattr(node.target, "overloadpacket"):
            raise CannotLowerError("armc cannot stream this operator; replace it")
        return RULES.get(node.target, pointwise)(site, *args)

    def _timeless(self, node: Any, operands: dict[Node, Any]) -> Any:
        args = map_arg(node.args, lambda x: _tensor(operands[x]))
        result = call(self.time.graph, node.target, *args, **node.kwargs)
        if not (summaries := [x for x in operands.values() if isinstance(x, _Summary)]):
            return result
        lag = max(x.lag for x in summaries)
        return pytree.tree_map(lambda y: _Summary(y, summaries[0].cause, lag), result)

    def _window(self, node: Node, stream: Stream, cause: Node) -> _Summary:
        """The positions that the whole tensor has when a window's last call comes, or the latest that have arrived."""
        self.summed[node] = stream
        past = stream.length + max(self.time.arrived(stream) - stream.length, 0) - stream.size
        recent = self.time.with_past(stream, max(past, 0)).narrow(stream.axis, max(-past, 0), stream.length)
        return _Summary(recent, cause, _lag(self.time, stream))


def _check(builder: _Builder, whole: Network, results: list[Any], samples: Sequence[Sequence[Tensor]]) -> str | None:
    """Streams are joined over a window's calls, and a summary is taken from the last.

    A summary that trails the signal has no equal in the whole window, so the streams that it sums up are compared.
    """
    time = builder.time
    probes = list(zip(outputs_of(whole.graph), results, strict=True))
    if any(isinstance(y, _Summary) and y.lag for y in results):
        probes = [(node, y) for node, y in probes if not (isinstance(y, _Summary) and y.lag)]
        probes += [(node, y) for node, y in builder.summed.items() if y.delay >= 0]
    graph, initial = time.finished([_tensor(y) for _, y in probes])
    one_call = in_pytorch(as_module(graph))
    watched = _watching(whole, [node for node, _ in probes])

    def comparable(x: Tensor, y: Any) -> Tensor:
        return x.narrow(y.axis, 0, max(min(time.arrived(y), y.length), 0)) if isinstance(y, Stream) else x

    def expected(sample: Sequence[Tensor]) -> list[Tensor]:
        return [comparable(x, y) for x, (_, y) in zip(watched(sample), probes, strict=True)]

    def joined(sample: Sequence[Tensor]) -> list[Tensor]:
        state, calls = list(initial.values()), []
        for index in range(time.calls):
            calls.append(one_call([*cut_into_calls(sample, builder.axis, builder.step, index), *state]))
            state = calls[-1][len(probes) :]
        return [
            comparable(torch.cat(chunks, y.axis).narrow(y.axis, y.delay, time.arrived(y)), y)
            if isinstance(y, Stream)
            else chunks[-1]
            for chunks, (_, y) in zip(zip(*calls, strict=True), probes, strict=False)
        ]

    actual = [torch.stack(column) for column in zip(*map(joined, samples), strict=True)]
    return Equivalence(expected, samples, whole.graph).fault(actual, may_flip=any(map(decides, whole.graph.nodes)))


def _watching(network: Network, nodes: list[Node]) -> Any:
    """The whole window's function, with these nodes as its outputs."""
    output = network.graph.output_node()
    own, output.args = output.args, (nodes,)
    module = as_module(network.graph)
    output.args = own
    return in_pytorch(module)
