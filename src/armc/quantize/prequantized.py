"""Encodings for a model that is already quantized: its own wherever it has them, and calibrated ones elsewhere."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from armc.graph.formulas import formula_of
from armc.graph.given import Given
from armc.graph.network import Network
from armc.graph.primitives import WEIGHTED
from armc.graph.symbol import aten, copy_graph, inputs_of, is_constant, is_float, origin_of, outputs_of, scalar_of
from armc.measure.calibration import Calibration
from armc.measure.hardware import Hardware
from armc.quantize.points import stored_grid, with_given, without_points
from armc.quantize.policy import Policy
from armc.quantize.post_training import Quantized, quantize
from armc.registry import Pass, Tally
from armc.tosa.ir import Encoding

_FLOAT_ERROR = 1e-6  # of a weight that a batch norm's gain was taken out of and folded back into


class OwnScales:
    """The passes rearrange constants, so each is matched with the model's scales by its values."""

    def __init__(self, network: Network, given: Given) -> None:
        self.graph, self.state_count = without_points(network.graph), len(network.state)
        self.steps, encodings = _constant_scales(given)
        for node in filter(is_constant, self._free()):
            if (encoding := next((e for e in encodings if _holds(e, node.meta["val"])), None)) is not None:
                node.meta["given"] = encoding
        self.needs_data = not all(map(is_constant, self._free()))
        self.rerounded: list[str] = []  # the layers whose weights were not 8-bit and symmetric

    def _free(self) -> list[Node]:
        def needs_encoding(node: Node) -> bool:
            if not is_constant(node):
                return True
            return any(u.op == "output" or (u.target not in WEIGHTED and scalar_of(node) is None) for u in node.users)

        return [
            node for node in filter(is_float, self.graph.nodes) if "given" not in node.meta and needs_encoding(node)
        ]

    def quantize(
        self, calibration: Calibration, hardware: Hardware, policy: Policy, passes: Sequence[Pass], tally: Tally
    ) -> Quantized:
        result = Quantized(copy_graph(self.graph), [], None, None, {})
        free = {node.name for node in self._free()}
        tables = [node for node in self.graph.nodes if formula_of(node)]
        # A 16-bit table is cheaper if its input is known to stay away from a pole.
        if free or any(node.args[0].meta["given"].dtype is torch.int16 for node in tables):
            calibrated = quantize(self.graph, calibration, hardware, replace(policy, coarseness=None), passes, tally)
            metas = {node.name: node.meta for node in calibrated.graph.nodes}
            for node in result.graph.nodes:
                node.meta |= {key: value for key, value in metas[node.name].items() if key in ("encoding", "range")}
            result.wide_tensors = calibrated.wide_tensors
        with_given(result.graph)
        layers = [node for node in result.graph.nodes if node.target in WEIGHTED]
        self.rerounded = list(dict.fromkeys(origin_of(node).layer for node in layers if not self._set_steps(node)))
        _close_loops(result.graph, self.state_count)
        return result

    def _set_steps(self, layer: Any) -> bool:
        """Whether the weights stay as they are."""
        x, weight, bias = layer.args[:3]
        rows = weight.meta["val"].flatten(1)
        offsets = bias.meta["val"].abs() / x.meta["encoding"].step
        finest = (rows.abs().amax(1) / 127).maximum(offsets / 2**28)
        least = offsets / 2 ** (31 if x.meta["encoding"].dtype is torch.int8 else 38)
        steps = _own_steps(rows, self.steps, least, finest.where(finest > 1e-30, finest.max().clamp(min=1e-8)))
        rounded = (rows / steps[:, None]).round() * steps[:, None]
        weight.meta |= {"steps": steps, "val": rounded.view(weight.meta["val"].shape)}
        return bool(((rounded - rows).abs() <= 1e-3 * steps[:, None]).all())


def _close_loops(graph: Graph, count: int) -> None:
    """The new state is stored as the next call reads it."""
    outputs = outputs_of(graph)
    for back in range(1, count + 1):
        old, new = inputs_of(graph)[-back], outputs[-back]
        if old.meta.get("encoding") != new.meta.get("encoding"):
            with graph.inserting_before(graph.output_node()):
                outputs[-back] = graph.call_function(aten.reshape.default, (new, list(new.meta["val"].shape)))
            outputs[-back].meta = old.meta | {"origin": origin_of(new)}
    graph.output_node().args = (outputs,)


def _constant_scales(given: Given) -> tuple[Tensor, list[Encoding]]:
    """Every scale at which the model dequantizes a constant, and the encodings of those that have one scale."""
    encodings = [stored[0] for grid in given.grids if (stored := stored_grid(*grid))]
    # A constant that is subtracted is added with the opposite sign.
    encodings += [replace(e, zero_point=-1 - e.zero_point) for e in encodings if e.dtype is torch.int8]
    return torch.cat([torch.ones(1), *given.scales]).unique(), list(dict.fromkeys(encodings))


def _holds(encoding: Encoding, data: Tensor) -> bool:
    parts = (data.flatten()[:16], data)
    return all(torch.allclose(encoding.decode(encoding.encode(x)), x, 1e-6, 0) for x in parts)


def _own_steps(rows: Tensor, scales: Tensor, least: Tensor, otherwise: Tensor) -> Tensor:
    """For each row, the scale of which it holds 8-bit multiples. Below `least` its bias would overflow."""
    wanted = rows.abs().amax(1, True) / torch.arange(1, 129)
    nearest = scales[torch.searchsorted((scales[:-1].double() + scales[1:]) / 2, wanted.double())]
    row, column = torch.isclose(nearest, wanted, _FLOAT_ERROR, 0).nonzero().T
    multiples = rows[row] / nearest[row, column, None]
    fits = (multiples - multiples.round().clamp(-128, 127)).abs().amax(1) < 1e-3
    fits &= nearest[row, column] > least[row]
    return otherwise.scatter_reduce(0, row[fits], nearest[row, column][fits], "amin", include_self=False)
