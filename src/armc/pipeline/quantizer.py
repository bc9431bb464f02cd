"""armc's quantizer, for a compile, for `prepare_qat`, and for torchao's PT2E on a user's own export."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from torch.fx import Graph, GraphModule

from armc.backends.ethos_u.targets import resolve_target
from armc.backends.tosa import PlainTosa
from armc.errors import InputError
from armc.frontend.data import Sample, samples_from
from armc.frontend.images import ImageOptions
from armc.frontend.models import Model, from_module
from armc.graph.given import given_by
from armc.graph.network import Network, network_of
from armc.measure.threads import repeatable
from armc.pipeline.data import Data
from armc.pipeline.exports import Export
from armc.pipeline.pieces import Piece, check_support, has_only_primitives, prepare
from armc.pipeline.profile import load_profile
from armc.pipeline.rewriting import Rewritten, rewrite
from armc.pipeline.routes import Route, hardware_of
from armc.pipeline.settings import Settings
from armc.pipeline.state import with_callers_state
from armc.quantize.post_training import Quantized
from armc.quantize.pt2e import Annotator, leave_to_observers
from armc.quantize.synthesis import made_up_samples
from armc.registry import Tally


class Quantizer(Annotator):
    """For `prepare_pt2e` and `prepare_qat_pt2e`. `armc.compile` takes what `convert_pt2e` then gives.

    With `calibration` it chooses what `armc.compile` would. Without, observers take the ranges from what is run.
    """

    def __init__(
        self,
        target: str | None = None,
        calibration: Any = None,
        profile: str | Path | None = None,
        *,
        board: str | Path | None = None,
        min_sqnr: float | None = None,
    ) -> None:
        chosen = resolve_target(target, board=None if board is None else str(board))
        if not chosen.integer:
            raise InputError(f"{chosen.name} computes in float, so there is no quantization; use tosa-int or an NPU")
        loaded = load_profile(profile or chosen.default_profile, chosen.default_profile)
        # The module is called with the model's own tensors, which an adapter would change.
        kept = [entry for entry in loaded.stages["quantize"] if entry.declared.kind != "adapter"]
        self.settings = Settings(chosen, replace(loaded, stages=loaded.stages | {"quantize": kept}), min_sqnr=min_sqnr)
        self.calibration = calibration

    @classmethod
    def with_settings(cls, settings: Settings) -> Self:
        quantizer = cls.__new__(cls)
        quantizer.settings, quantizer.calibration = settings, None
        return quantizer

    def samples_for(self, model: Model) -> Sequence[Sample] | None:
        if isinstance(model.program, Network) or given_by(model.program):
            raise InputError("The model is already quantized. Give the float model, then load a saved state_dict.")
        if self.calibration is None:
            return None
        like = [(tuple(x.shape), x.dtype) for x in model.example]
        return samples_from(self.calibration, like, model.input_names, ImageOptions())

    def piece_of(self, rewritten: Rewritten, data: Data) -> Piece:
        """With the float transforms done."""
        return prepare(rewritten, Route(rewritten.network, data, self.settings))

    def choose(self, piece: Piece, tally: Tally, **aims: Any) -> Quantized:
        """An encoding for every tensor. `aims` replace fields of the policy."""
        self.settings.progress("Quantizing")
        return piece.route.quantize(replace(piece.route.policy, **aims), tally)

    @repeatable()
    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """A new module that takes and gives the same, in the operators that the NPU will run."""
        export = Export(model)
        loaded = from_module(export.flat, export.example)
        network, samples = network_of(loaded.program, loaded.input_names), self.samples_for(loaded)
        data = Data(samples) if samples else Data(*made_up_samples(Graph(), loaded.example, loaded.input_names, True))
        rewritten = rewrite(with_callers_state(network, data.samples, ())[0], self.settings)
        if not has_only_primitives(rewritten):
            check_support(rewritten, PlainTosa(self.settings.target.name))
        piece = self.piece_of(rewritten, data)
        if samples:
            graph = self.choose(piece, Tally()).graph
        else:
            graph = piece.network.graph
            leave_to_observers(graph, piece.network.pairs, piece.route.policy, hardware_of(self.settings.target))
        return export.holding(graph, network.state, piece.route.calibration.inputs(0))
