"""The stages of a compile, in order."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch.fx import Node

from armc.artifacts.build import Build
from armc.backends.backend import Backend
from armc.backends.ethos_u.backend import EthosU
from armc.backends.ethos_u.targets import Target
from armc.backends.ethos_u.vela import Vela
from armc.backends.tosa import PlainTosa
from armc.errors import InputError, Refusal, UnsupportedError
from armc.frontend.data import Sample
from armc.frontend.models import Model
from armc.graph.network import Network, network_of
from armc.graph.symbol import origin_of
from armc.measure.threads import repeatable
from armc.pipeline.assembly import History
from armc.pipeline.budgeting.candidates import Job
from armc.pipeline.budgeting.decision import best_build
from armc.pipeline.data import Data, gather
from armc.pipeline.division import divide, in_module
from armc.pipeline.pieces import check_support
from armc.pipeline.rewriting import rewrite
from armc.pipeline.settings import Settings
from armc.pipeline.state import with_callers_state
from armc.pipeline.streaming import stream_network
from armc.registry import Tally


def compile_model(model: Model, samples: Sequence[Sample] | None, settings: Settings) -> Build:
    return run_stages(model, samples, settings, best_build)


@repeatable()
def run_stages[Result](
    model: Model, samples: Sequence[Sample] | None, settings: Settings, finish: Callable[[Job], Result]
) -> Result:
    """With CPU fallback, what the target refuses moves to the CPU until nothing is, which can take several rounds."""
    with open_backend(settings.target) as backend:
        network, data, notes = open_network(model, samples, settings)
        tally, stream = Tally(), None
        if settings.stream:
            network, data, stream = stream_network(network, data, settings, tally)
        _name_origins(network)
        on_cpu = _pinned(network, settings)
        while True:
            try:
                division = divide(network, data, on_cpu, settings, backend)
                places = [str(Refusal(origin_of(node), "runs on the CPU.")) for node in sorted(on_cpu)]
                history = History([*notes, *places], tally, stream)
                return finish(Job(network, division, history, data.source == "calibration", settings, backend))
            except UnsupportedError as error:
                refused = {node for node in network.graph.nodes if node.name in error.nodes}
                if not settings.cpu_fallback or settings.target.family is None or refused <= on_cpu:
                    raise
                on_cpu |= refused


def check_model(model: Model, settings: Settings) -> None:
    with open_backend(settings.target) as backend:
        check_support(rewrite(network_of(model.program, model.input_names), settings), backend)


@contextlib.contextmanager
def open_backend(target: Target) -> Iterator[Backend]:
    if target.family is None:
        yield PlainTosa(target.name)
        return
    with Vela(target) as vela:
        yield EthosU(vela)


def open_network(model: Model, samples: Sequence[Sample] | None, settings: Settings) -> tuple[Network, Data, list[str]]:
    """The model's network with its state, its samples, and what was assumed."""
    network = network_of(model.program, model.input_names)
    data = gather(model, network, samples, settings)
    network, guesses = with_callers_state(network, data.samples, settings.state)
    return network, data, [*settings.notes, *model.notes, *guesses]


def _name_origins(network: Network) -> None:
    """So that a refusal leads back to the node that has to move to the CPU."""
    for node in network.graph.nodes:
        if node.op == "call_function":
            node.meta["origin"] = replace(origin_of(node), node=node.name)


def _pinned(network: Network, settings: Settings) -> set[Node]:
    """The operators of the modules that the profile wants on the CPU."""
    operators = [node for node in network.graph.nodes if node.op == "call_function"]
    pinned = set()
    for pattern in settings.profile.cpu:
        if settings.target.family is None:
            raise InputError(f"the profile puts '{pattern}' on the CPU, which needs an Ethos-U target")
        if not (found := {node for node in operators if in_module(node, pattern)}):
            raise InputError(f"the profile puts '{pattern}' on the CPU, which matches no module of the model")
        pinned |= found
    return pinned
