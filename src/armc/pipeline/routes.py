"""How a network gets its scales: from the user's samples, from made-up ones, or from the model itself."""

from dataclasses import replace
from functools import partial

from armc.artifacts.manifest import Quantization
from armc.backends.ethos_u.targets import Target
from armc.errors import InputError
from armc.graph.network import Network
from armc.measure.calibration import calibration_for
from armc.measure.hardware import Hardware
from armc.pipeline.data import Data
from armc.pipeline.settings import Settings
from armc.quantize.headroom import add_headroom
from armc.quantize.policy import Policy
from armc.quantize.post_training import Quantized, quantize
from armc.quantize.prequantized import OwnScales
from armc.registry import Kind, Pass, Tally

_HEADROOM = {"synthetic": 1.0, "random": 0.5}


def hardware_of(target: Target) -> Hardware:
    if target.family is None:
        return Hardware()
    is_u85 = target.family == "u85"
    return Hardware(target.macs, (64 if is_u85 else 96) / target.macs, target.weight_bytes_per_cycle, is_u85)


class Route:
    def __init__(self, network: Network, data: Data, settings: Settings) -> None:
        self.graph, self.settings, self.given = network.graph, settings, network.given
        self.own = OwnScales(network, network.given) if network.given else None
        needs_data = settings.target.integer and (self.own is None or self.own.needs_data)
        self.data = data.source
        self.assumed = list(data.assumed) if needs_data else []
        if settings.target.integer and data.assumed:
            self.assumed.append("Accuracy on real data was not measured; add --calib DATA.")
        self.source = self.data if needs_data else "none"
        self.calibration = calibration_for(network, data.samples)
        self.policy = Policy(**settings.profile.quantization.model_dump(), favours_speed=settings.optimize == "speed")
        if settings.min_sqnr is not None:
            self.policy = replace(self.policy, min_sqnr=settings.min_sqnr)
        if settings.qat_steps and (self.own or not settings.target.integer):
            raise InputError("--qat-steps is for a float model and an integer target; leave it out")
        if settings.qat_steps and not self.calibration.held_out:
            raise InputError("--qat-steps needs at least 8 samples, so that some can judge the result; add more")

    @property
    def is_judged(self) -> bool:
        return self.data == "calibration" and bool(self.calibration.held_out)

    def passes(self, *kinds: Kind) -> list[Pass]:
        """Those of the stage `quantize` whose needs are met."""
        holds = {
            "real data": self.data == "calibration",
            "free weights": self.own is None,
            "no training": not self.settings.is_for_training,
            "no checkpoint": not self.settings.trains_later,
        }
        passes = self.settings.profile.passes("quantize")
        return [rule for rule in passes if rule.kind in kinds and all(holds[need] for need in rule.needs)]

    def quantize(self, policy: Policy, tally: Tally) -> Quantized:
        passes, hardware = self.passes("policy", "rule"), hardware_of(self.settings.target)
        method = self.own.quantize if self.own else partial(quantize, self.graph)
        quantized = method(self.calibration, hardware, policy, passes, tally)
        if self.data in _HEADROOM:
            add_headroom(quantized.graph, self.calibration.pairs, _HEADROOM[self.data])
        return quantized

    def summary(self, quantized: Quantized, is_tuned: bool) -> Quantization:
        is_trained = is_tuned or (self.given is not None and self.given.is_from_prepare_qat)
        return Quantization(
            route="qat" if is_trained else "prequantized" if self.own else "ptq",
            data=self.source,
            samples=0 if self.source == "none" else len(self.calibration.fitted),
            held_out=len(self.calibration.judged(self.graph)) if self.is_judged else 0,
            wide_tensors=quantized.wide_tensors,
            coarseness=quantized.coarseness,
            weight_bits=quantized.weight_bits,
        )

    def notes(self) -> list[str]:
        if not self.own:
            return self.assumed
        notes = [*self.assumed, "The model is already quantized, so errors are measured against it and not float."]
        if layers := self.own.rerounded:
            notes.append(f"Weights without symmetric 8-bit scales of their own were rounded: {', '.join(layers)}.")
        return notes
