"""The checks that end every compile. Each holds one stage's result against the stage before, on a sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from armc.backends.backend import Variant
from armc.errors import ArmcError
from armc.graph.evaluation import evaluate
from armc.graph.symbol import as_module, origin_of
from armc.lowering.graph import Lowered
from armc.lowering.view import View
from armc.quantize.points import point
from armc.tosa import ir
from armc.tosa.executor import Executor

ADVICE = "This is a fault in armc, so nothing was written. Please report it."


def stored(x: Tensor, view: View) -> Tensor:
    return view.encoding.encode(x).permute(view.order).contiguous()


def logical(q: Tensor, view: View) -> Tensor:
    return q.reshape(view.stored_shape).permute(np.argsort(view.order).tolist())


def sqnr(expected: Tensor, actual: Tensor) -> float:
    """In dB, over the elements that are finite in float."""
    usable = expected.isfinite()
    signal, noise = (
        x.where(usable, 0).square().sum() for x in (expected.double(), expected.double() - actual.double())
    )
    return (10 * ((signal + 1e-20) / (noise + 1e-30)).log10()).nan_to_num(-999).item()


def check_close(expected: Sequence[Tensor], actual: Sequence[Tensor], stage: str, least: float = 25.0) -> None:
    if fault := _gross_fault(expected, actual, least):
        raise ArmcError(f"{stage} changed {fault}. {ADVICE}")


def _gross_fault(expected: Sequence[Tensor], actual: Sequence[Tensor], least: float = 25.0) -> str | None:
    """For another implementation, or float16: rounding moves a result far less, or flips only a few decisions."""
    for index, (before, after) in enumerate(zip(expected, actual, strict=True)):
        scale = before.double().nan_to_num(0, 0, 0).abs().max().item()
        close = torch.isclose(after.double(), before.double(), 1e-2, 1e-3 * scale + 1e-5) | ~before.isfinite()
        if sqnr(before, after) < least and (~close).sum() > 0.02 * close.numel():
            return f"output {index} (to {sqnr(before, after):.1f} dB of the model's)"
    return None


@torch.no_grad()
def fault_between_points(imported: Graph, sample: Sequence[Tensor], rewritten: Graph) -> str | None:
    """One flipped rounding spreads through a quantized model, so each stretch is judged on the model's own values."""
    reference = Interpreter(as_module(imported), garbage_collect_values=False)
    expected = reference.run(*sample)
    values = {node.name: value for node, value in reference.env.items() if node.target is point}
    faults = []

    def compare(node: Node, x: Tensor) -> Tensor | None:
        if node.target is not point:
            return None
        step: Any = node.args[1]
        wanted = values[node.name]
        if _gross_fault([wanted], [x[0].where((x[0] - wanted).abs() > 1.5 * step, wanted)]):
            faults.append(f"the result of {origin_of(node).layer}")
        return wanted[None]

    actual = evaluate(rewritten, [x[None] for x in sample], compare)
    return faults[0] if faults else _gross_fault(expected, [y[0] for y in actual])


class _Comparison(Interpreter):
    """Runs the quantized model on the integer graph's values, so that each operator is judged on equal inputs."""

    def __init__(self, module: GraphModule, lowered: Lowered, values: dict[ir.Value, Tensor]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.nodes = {node.name: node for node in lowered.views}
        self.lowered, self.values = lowered, values

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        twin = self.nodes.get(node.name)
        if twin is None or twin.target != node.target or node.op != "call_function":
            return result
        view = self.lowered.views[twin]
        encoding, actual = view.encoding, logical(self.values[view.value], view)
        tolerance: float = 0 if not result.is_floating_point() else 1 if encoding.dtype is torch.int8 else 128
        # Where float32 operands cancel, as in the mean of a centred tensor, their own rounding is all that is left.
        operands = (self.env[x].abs().max().item() for x in node.all_input_nodes if self.env[x].is_floating_point())
        tolerance += 2**-16 * min(max(operands, default=0), 1e9) / encoding.step * result.is_floating_point()
        error = (encoding.encode(result).double() - actual.double()).abs().where(result.isfinite(), 0).max().item()
        if error > tolerance + self.lowered.slack.get(twin, 0) + 0.5:
            origin = origin_of(twin)
            raise ArmcError(f"{origin.operator} in '{origin.module}' is off by {error:g} steps when lowered. {ADVICE}")
        return encoding.decode(actual).to(result.dtype).contiguous()


@torch.no_grad()
def check_lowering(quantized: GraphModule, lowered: Lowered, sample: Sequence[Tensor]) -> list[Tensor]:
    """Also gives the lowered graph's outputs."""
    views = [*lowered.inputs, *(view for node, view in lowered.views.items() if node.op != "get_attr")]
    wanted = [*lowered.graph.outputs, *(view.value for view in views)]
    executor = Executor(ir.Graph(lowered.graph.inputs, wanted))
    values = executor.trace([stored(x, view) for x, view in zip(sample, lowered.inputs, strict=True)], set(wanted))
    rounded = [logical(view.encoding.decode(values[view.value]), view) for view in lowered.inputs]
    _Comparison(quantized, lowered, values).run(*(q.to(x.dtype) for q, x in zip(rounded, sample, strict=True)))
    return [values[output] for output in lowered.graph.outputs]


def check_identical(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> None:
    for index, (before, after) in enumerate(zip(expected, actual, strict=True)):
        if before.shape != after.shape or not torch.equal(before.long(), after.long()):
            raise ArmcError(f"the TOSA and NPU passes changed output {index}. {ADVICE}")


def stored_inputs(variant: Variant, lowered: Lowered, sample: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(variant.used, variant.graph.inputs, strict=True)
    return [stored(sample[place], lowered.inputs[place]).to(x.dtype).reshape(x.shape) for place, x in pairs]
