"""Measures a candidate against the float model."""

from collections.abc import Callable, Sequence

from torch import Tensor

from armc.artifacts.manifest import OutputError
from armc.graph.network import Network
from armc.graph.symbol import outputs_of
from armc.measure.calibration import Calibration
from armc.pipeline.scores import Scorer


def judge(
    network: Network, calibration: Calibration, candidate: Callable[[Sequence[Tensor]], Sequence[Tensor]]
) -> list[OutputError]:
    """The candidate takes and gives what the network's graph does."""
    scorers = [Scorer(port.name, y) for port, y in zip(network.outputs, outputs_of(network.graph), strict=False)]
    for sample in map(calibration.inputs, calibration.judged(network.graph)):
        for scorer, floats, ours in zip(scorers, network.reference(sample), candidate(sample), strict=False):
            scorer.add(floats, ours.numpy())
    return [OutputError(name=scorer.name, sqnr=round(scorer.score().worst_sqnr, 1)) for scorer in scorers]
