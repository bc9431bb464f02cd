"""A rough model of an NPU, enough to rank choices of precision before there is a graph for Vela."""

import math
from dataclasses import dataclass

from torch.fx import Node

from armc.graph.formulas import formula_of
from armc.graph.primitives import ARITHMETIC, VIEWS, WEIGHTED
from armc.graph.symbol import aten, is_constant, shape_of

_LAUNCH_CYCLES = 150
_TYPICAL_BITS = 5.0
_SCALE_BYTES = 10  # of bias and scale, per output channel
_SCALE_CYCLES = 20  # the wait for them


def elements(node: Node) -> int:
    return math.prod(shape_of(node))


@dataclass(frozen=True)
class Hardware:
    macs: int = 256
    pass_cycles: float = 0.25  # per element of an elementwise operator
    weight_bytes_per_cycle: float = 4.0
    has_matmul: bool = True  # without it a matrix product is 8-bit only, and takes a pass for each column

    def fetch_cycles(self, node: Node, bits: float = _TYPICAL_BITS) -> float:
        return elements(node.args[1]) * bits / 8 / self.weight_bytes_per_cycle  # type: ignore[arg-type]

    def compute_cycles(self, node: Node, wide_input: bool) -> float:
        """Of a convolution or linear layer. A depthwise one uses an eighth of the MAC array."""
        weight = shape_of(node.args[1])  # type: ignore[arg-type]
        lanes = 4 if shape_of(node.all_input_nodes[0])[1:2] == (1,) else 8  # pixels of one channel are folded together
        taps = math.prod(weight[2:]) * max(weight[1], lanes)
        writing = self.pass_cycles * (1 if wide_input else 2 / 3)
        decoding = weight[0] * (_SCALE_CYCLES + math.prod(weight[1:]) * (2 if wide_input else 1) / (self.macs / 12))
        if wide_input and self.has_matmul and elements(node) == weight[0]:
            decoding *= 2.2  # by Vela's estimate, one row of 16 bits takes a U85 four times as long as one of 8
        return max(elements(node) * max(taps * (1 + wide_input) / self.macs, writing), decoding)

    def cycles(self, node: Node, wide_inputs: dict[Node, bool], wide_output: bool) -> float:
        wide, size = any(wide_inputs.values()), elements(node)
        largest = max((elements(x) for x in node.all_input_nodes if not is_constant(x)), default=size)
        if node.target in WEIGHTED:
            traffic = (size * wide_output + largest * wide) * self.pass_cycles / 6
            scales = shape_of(node.args[1])[0] * _SCALE_BYTES / self.weight_bytes_per_cycle  # type: ignore[arg-type]
            return max(self.compute_cycles(node, wide), self.fetch_cycles(node) + scales) + traffic + _LAUNCH_CYCLES
        if node.target in VIEWS or node.target is aten.clamp.default:
            return 0
        if formula_of(node):
            return (size * self.pass_cycles + _LAUNCH_CYCLES) * (1 / 3 + (wide != wide_output))
        if node.target not in (*ARITHMETIC, aten.bmm.default):
            return largest * self.pass_cycles / 3 * (1 + wide) + _LAUNCH_CYCLES
        widened = [x for x, is_wide in wide_inputs.items() if wide and not is_wide]
        conversions = sum(elements(x) * self.pass_cycles + _LAUNCH_CYCLES for x in widened)
        if node.target is aten.bmm.default:
            per_mac = (1 + wide) / self.macs if self.has_matmul else self.pass_cycles
            return size * shape_of(node.args[0])[2] * per_mac + conversions  # type: ignore[arg-type]
        return size * self.pass_cycles * (1 + (wide + wide_output) / 6) + conversions + _LAUNCH_CYCLES
