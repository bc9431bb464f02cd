"""The step of each weight. Vela compresses weights by their entropy, so a coarser step costs less flash and time."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.fx import Node

from armc.measure.hardware import Hardware, elements
from armc.measure.threads import in_order
from armc.quantize.policy import Policy
from armc.quantize.rounding import Layer
from armc.quantize.statistics import Statistics
from armc.tosa.ir import Encoding

FLASH_WORTH = 0.4  # halving the flash counts as much as this power of halving the cycles
_COARSEST = 0.8  # steps per deviation of a channel's weights, about 2.5 bits; beyond it errors are no longer noise
_LEAST_OF_THEORY = 0.2  # a trial on a few samples may be lucky, and theory is too gloomy beside a large offset
_PRUNING_EXCESS = 1.3  # a pruned weight also drops what it was to make up for others


@dataclass
class Rounded:
    constants: dict[Node, Tensor]  # weights and biases
    steps: dict[Node, Tensor]  # by weight
    noise: dict[Node, float]  # by layer
    pruned: list[Node]
    bits: float | None


class Allocation:
    """The noise of a step grows with its square and the cost falls with its logarithm.

    So in the best allocation every weight adds the same noise per unit of what its bits cost.
    """

    def __init__(
        self, statistics: Statistics, policy: Policy, hardware: Hardware, encodings: dict[Node, Encoding]
    ) -> None:
        self.policy, self.hardware, self.encodings = policy, hardware, encodings
        self.layers, self.sensitivity = statistics.layers, statistics.sensitivity
        self.cycles = sum(
            hardware.cycles(node, {}, False) for node in statistics.group_of if node.op == "call_function"
        )
        flash = sum(5 * layer.weight.numel() + 80 * len(layer.weight) for layer in self.layers) + 20_000
        self.bit_costs = []  # the relative cost of one more bit for every weight of a layer
        for layer in self.layers:
            waits = 0.0
            for node in layer.nodes:
                fetch, compute = hardware.fetch_cycles(node), hardware.compute_cycles(node, False)
                waits += hardware.fetch_cycles(node, 1) * fetch**2 / (fetch**2 + compute**2)
            self.bit_costs.append(waits / self.cycles + FLASH_WORTH * layer.weight.numel() / flash)

    def finest(self, layer: Layer) -> Tensor:
        steps = layer.finest
        for node in layer.nodes:  # the bias must fit the accumulator, with room for its correction
            encoding = self.encodings[node.args[0]]
            limit = 2**28 if encoding.dtype is torch.int8 else 2**36
            steps = steps.maximum(node.args[2].meta["val"].abs() / encoding.step / limit)
        return steps.double()

    def impact(self, layer: Layer) -> Tensor:
        """Per channel, the output noise for a step of 1: in theory's proportions, and as much as a trial showed."""
        sensitivity, zeros = self.sensitivity, torch.zeros(len(layer.weight), dtype=torch.float64)
        gain = sum(sensitivity.gain.get(node, zeros) for node in layer.nodes)
        theory = gain * layer.exposure(self.policy.compensates) / 12 if layer.grid is None else zeros
        measured = sum(sensitivity.trial_noise[node] for node in layer.nodes)
        return theory * max(measured / ((theory * layer.trial_steps**2).sum().item() + 1e-30), _LEAST_OF_THEORY)

    def finest_noise(self) -> float:
        return sum((impact * finest**2).sum().item() for impact, _, finest, _ in self._curves)

    def coarsest_noise(self) -> float:
        return sum((impact * coarsest**2).sum().item() for impact, _, _, coarsest in self._curves)

    @cached_property
    def _curves(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """For each layer: its impact, the steps at a coarseness of 1, and the finest and coarsest steps."""
        curves, limit = [], _COARSEST if self.policy.min_sqnr is None else 3 * _COARSEST
        for layer, cost in zip(self.layers, self.bit_costs, strict=True):
            impact, finest = self.impact(layer), self.finest(layer)
            deviation = layer.deviation.double().maximum(finest)
            # A channel that was quiet on the samples may matter on other data, and like channels compress better.
            cautious = impact + 0.25 * (impact * deviation**2).mean() / deviation**2
            steps = (cost / len(impact) / cautious).sqrt().nan_to_num(0, 0)
            coarsest = finest if layer.stays_fine else (deviation * limit).maximum(finest)
            curves.append((impact, steps, finest, coarsest))
        return curves

    @cached_property
    def _prunings(self) -> list[tuple[float, float]]:
        """For each layer, the noise of pruning it, and the coarseness from which its cycles are worth that."""
        hardware, prunings = self.hardware, []
        for layer in self.layers:
            node = layer.nodes[0]
            busy = hardware.compute_cycles(node, False)
            saved = busy - max(busy / 2, hardware.fetch_cycles(node), elements(node) * hardware.pass_cycles)
            can_prune = self.policy.prunes and self.policy.compensates and layer.groups == 1 and layer.grid is None
            if can_prune and not layer.stays_fine and layer.weight.shape[1] % 16 == 0 and saved > busy / 4:
                noise = _PRUNING_EXCESS * (self.impact(layer) * layer.pruning[1] ** 2).sum().item()
                # At a coarseness c, a layer's steps trade c * log(4) of noise for a unit of cost.
                prunings.append((noise, noise / math.log(4) / (saved * len(layer.nodes) / self.cycles)))
            else:
                prunings.append((0, math.inf))
        return prunings

    def coarseness_for(self, noise: float) -> float:
        impact, steps, finest, coarsest = (torch.cat(column) for column in zip(*self._curves, strict=True))
        low, high, prunings = -40.0, 5.0, self._prunings
        for _ in range(24):
            middle = (low + high) / 2
            reached = (impact * (steps * math.exp(middle / 2)).clamp(finest, coarsest) ** 2).sum()
            reached += sum(added for added, threshold in prunings if threshold < math.exp(middle))
            low, high = (middle, high) if reached < noise else (low, middle)
        return float(f"{math.exp(low - 0.01):.3g}")

    def round(self, coarseness: float | None) -> Rounded:
        """Without a coarseness, with the finest steps."""
        rounded, total_bits = Rounded({}, {}, {}, [], None), 0.0
        plans = []
        for layer, (impact, steps, finest, coarsest), (added, threshold) in zip(
            self.layers, self._curves, self._prunings, strict=True
        ):
            steps = (steps * math.sqrt(coarseness or 0)).clamp(finest, coarsest)
            is_pruned = threshold < (coarseness or 0)
            noise = (impact * steps**2).sum().item() + (added if is_pruned else 0)
            rounded.noise |= dict.fromkeys(layer.nodes, noise / len(layer.nodes))
            rounded.pruned += layer.nodes if is_pruned else []
            plans.append((layer, steps.float(), is_pruned))
        results = in_order(lambda plan: plan[0].round(plan[1], self.policy.compensates, plan[2]), plans)
        for (layer, steps, _), (weight, drift) in zip(plans, results, strict=True):
            for node in layer.nodes:
                rounded.constants |= {node.args[1]: weight, node.args[2]: node.args[2].meta["val"] + drift}
                rounded.steps[node.args[1]] = steps
            counts = (weight.flatten(1)[:, :512] / steps[:, None] + 127.5).long().flatten().bincount()
            total_bits += torch.special.entr(counts / counts.sum()).sum().item() / math.log(2) * weight.numel()
        if self.layers:
            rounded.bits = total_bits / sum(layer.weight.numel() for layer in self.layers)
        return rounded
