"""The samples of a compile: the user's, or made-up ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Graph

from armc.frontend.data import Sample
from armc.frontend.models import Model
from armc.graph.network import Network
from armc.graph.symbol import copy_graph
from armc.pipeline.settings import Settings
from armc.quantize.points import mark_points
from armc.quantize.synthesis import Source, made_up_samples


@dataclass(frozen=True)
class Data:
    samples: Sequence[Sample]
    source: Source = "calibration"
    assumed: Sequence[str] = ()  # sentences on how the samples were made up


def gather(model: Model, network: Network, samples: Sequence[Sample] | None, settings: Settings) -> Data:
    if samples is not None:
        return Data(samples)
    settings.progress("Making up samples")
    graph = copy_graph(network.graph) if settings.target.integer else Graph()
    mark_points(graph)  # samples are fitted to the batch norms by gradients, which Q/DQ operators lack
    return Data(*made_up_samples(graph, model.example, model.input_names, model.example_is_real))
