"""A network as parts for the NPU and the CPU. An ordinary model is the case of one part."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from armc.artifacts.containers.pte.wiring import CpuPart
from armc.artifacts.manifest import next_state
from armc.backends.backend import Backend
from armc.frontend.data import LazySamples, Sample, spool
from armc.graph.network import Network, in_pytorch
from armc.graph.symbol import as_module, dtype_of, origin_of, shape_of
from armc.measure.calibration import Calibration, calibration_for
from armc.pipeline.data import Data
from armc.pipeline.partition import Part, ignore_strides, partition, undivided
from armc.pipeline.pieces import Piece, check_support, has_only_primitives, prepare
from armc.pipeline.rewriting import rewrite
from armc.pipeline.routes import Route
from armc.pipeline.settings import Settings

Step = Callable[[Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Division:
    network: Network  # the whole, with the model's own tensors
    calibration: Calibration  # of the whole
    parts: Sequence[Part]
    pieces: Sequence[Piece]  # one for each part on the NPU
    cpu_parts: Sequence[CpuPart]

    def joined(self, npu_steps: Iterable[Step]) -> Step:
        """The whole network's inputs and state to its outputs and new state, with PyTorch for the CPU."""
        remaining, network = iter(npu_steps), self.network
        steps = [next(remaining) if part.on_npu else in_pytorch(as_module(part.graph())) for part in self.parts]

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            values = dict(zip([*(port.name for port in network.inputs), *network.state], inputs, strict=True))
            for part, step in zip(self.parts, steps, strict=True):
                results = step([values[name] for name in part.inputs])
                for (name, node), y in zip(part.outputs.items(), results, strict=True):
                    values[name] = y.to(dtype_of(node))
            state = [values.get(next_state(name), values[name]) for name in network.state]
            return [*(values[port.name] for port in network.outputs), *state]

        return run


def divide(network: Network, data: Data, on_cpu: Collection[Node], settings: Settings, backend: Backend) -> Division:
    """Raises with what the target refuses outside `on_cpu`."""
    if not on_cpu:
        rewritten = rewrite(network, settings)
        if not has_only_primitives(rewritten):
            check_support(rewritten, backend)
        route = Route(rewritten.network, data, settings)
        return Division(rewritten.network, route.calibration, [undivided(network)], [prepare(rewritten, route)], [])

    from armc.pipeline.kernels import cpu_parts

    settings.progress("Partitioning")
    ignore_strides(network.graph)
    parts, calibration = partition(network, on_cpu), calibration_for(network, data.samples)
    on_npu = [part for part in parts if part.on_npu]
    rewrites = [
        rewrite(part.network(network), _settings_for(part, index, network, settings))
        for index, part in enumerate(on_npu)
    ]
    for rewritten in rewrites:
        check_support(rewritten, backend)
    settings.progress("Finding CPU kernels")
    values = _float_values(network, calibration)
    kernels = cpu_parts(parts, values(0), settings.target.name)
    pieces = [
        prepare(rewritten, Route(rewritten.network, replace(data, samples=samples), rewritten.settings))
        for rewritten, samples in zip(rewrites, _samples_for(on_npu, values, len(data.samples)), strict=True)
    ]
    return Division(network, calibration, parts, pieces, kernels)


def in_module(node: Node, pattern: str) -> bool:
    return any(fnmatchcase(origin_of(node).layer, each) for each in (pattern, f"{pattern}.*"))


def _settings_for(part: Part, index: int, whole: Network, settings: Settings) -> Settings:
    """Without the profile's patterns that only other parts match."""

    def matches(pattern: str, nodes: Iterable[Node]) -> bool:
        return any(in_module(node, pattern) for node in nodes)

    quantization = settings.profile.quantization
    patterns = {
        pattern: bits
        for pattern, bits in quantization.precision.items()
        if matches(pattern, part.nodes) or not matches(pattern, whole.graph.nodes)
    }
    profile = replace(settings.profile, quantization=quantization.model_copy(update={"precision": patterns}))
    return replace(settings, profile=profile, dump=settings.dump and settings.dump / str(index))


def _float_values(network: Network, calibration: Calibration) -> Callable[[int], dict[Node, Tensor]]:
    """From a sample's index to every node's float result."""
    module = as_module(network.graph)

    @torch.no_grad()
    def values(index: int) -> dict[Node, Tensor]:
        interpreter = Interpreter(module, garbage_collect_values=False)
        interpreter.run(*calibration.inputs(index))
        return dict(zip(network.graph.nodes, map(interpreter.env.get, module.graph.nodes), strict=True))

    return values


def _samples_for(
    parts: Sequence[Part], values: Callable[[int], dict[Node, Tensor]], count: int
) -> list[Sequence[Sample]]:
    """What each part is given when the float model runs."""
    columns = [[x for name, x in part.inputs.items() if name not in part.state] for part in parts]
    nodes = list(dict.fromkeys(x for column in columns for x in column))
    rows = ([found[x] for x in nodes] for found in map(values, range(count)))
    stored = spool(rows, [(shape_of(x), dtype_of(x)) for x in nodes])

    def samples(column: list[Node]) -> Sequence[Sample]:
        places = list(map(nodes.index, column))
        return LazySamples(count, lambda index: tuple(map(stored[index].__getitem__, places)) if places else ())

    return list(map(samples, columns))
