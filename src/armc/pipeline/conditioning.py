"""Runs the transforms that make a float graph easier to quantize, and checks each."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from armc.frontend.data import LazySamples, Sample
from armc.graph.driver import run_passes
from armc.graph.network import Network
from armc.graph.symbol import copy_graph, origin_of
from armc.measure.calibration import Calibration
from armc.measure.equivalence import Equivalence
from armc.measure.hardware import Hardware
from armc.pipeline.profile import Profile
from armc.pipeline.rewriting import changed
from armc.registry import Pass, Tally


@torch.no_grad()
def condition(
    network: Network,
    calibration: Calibration,
    equivalence: Equivalence | None,
    passes: Sequence[Pass],
    profile: Profile,
    hardware: Hardware,
    tally: Tally,
) -> tuple[Network, Calibration]:
    """The results are in the graph's own terms, which an adapter makes differ from the model's."""
    network = replace(network, graph=copy_graph(network.graph))
    for rule in sorted(passes, key=lambda rule: rule.kind != "adapter"):
        if rule.kind == "adapter":
            before, (network, nodes) = network, rule.function(network, calibration, **rule.options)
            if nodes:
                run_passes(network.graph, [*profile.passes("aten"), *profile.passes("fuse")], tally)
                network, calibration, equivalence = _adapted(before, network, calibration, equivalence)
        else:
            nodes = rule.function(network.graph, calibration, hardware, **rule.options)
        for node in nodes:
            tally.record(rule, origin_of(node))
        if nodes and equivalence and (fault := equivalence.fault_in(network.graph)):
            raise changed(f"the pass {rule.name}", fault)
    return network, calibration


def _adapted(
    before: Network, after: Network, calibration: Calibration, equivalence: Equivalence | None
) -> tuple[Network, Calibration, Equivalence | None]:
    """The reference, the samples and the check, as seen through the ports that changed."""
    inputs = {at: port for at, port in enumerate(after.inputs) if port is not before.inputs[at]}
    outputs = {at: port for at, port in enumerate(after.outputs) if port is not before.outputs[at]}

    def inward(sample: Sequence[Tensor]) -> Sample:
        return tuple(inputs[at].inward(x) if at in inputs else x for at, x in enumerate(sample))

    def reference(given: Sequence[Tensor]) -> list[Tensor]:
        results = before.reference([inputs[at].outward(x) if at in inputs else x for at, x in enumerate(given)])
        return [outputs[at].inward(y) if at in outputs else y for at, y in enumerate(results)]

    own = calibration.samples
    samples = LazySamples(len(own), lambda index: inward(own[index]))
    return (
        replace(after, reference=reference),
        replace(calibration, samples=samples),
        equivalence and equivalence.through(inputs, outputs),
    )
