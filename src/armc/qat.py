"""Quantization-aware training in the user's own loop."""

import copy
import hashlib
import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from armc.errors import InputError
from armc.frontend.models import Model, from_module
from armc.frontend.modules import copy_for_inference, export
from armc.graph.formulas import lookup
from armc.graph.given import QAT_FORMAT_KEY
from armc.graph.network import network_of
from armc.graph.symbol import is_constant, is_float, node_of
from armc.measure.threads import repeatable
from armc.pipeline.pieces import check_support
from armc.pipeline.quantizer import Quantizer
from armc.pipeline.rewriting import rewrite
from armc.pipeline.signature import Signature
from armc.pipeline.stages import open_backend, open_network
from armc.quantize.trainable import Trainable
from armc.registry import Tally

_FORMAT = 1


@repeatable()
def prepare_qat(
    model: nn.Module | ExportedProgram,
    example_inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    target: str | None = None,
    board: str | None = None,
    calibration: Any = None,
    profile: str | None = None,
    min_sqnr: float | None = None,
) -> QatModule:
    """A trainable copy of the model that computes what `compile` with these options would. `compile` takes it."""
    quantizer = Quantizer(target, calibration, profile, board=board, min_sqnr=min_sqnr)
    settings = quantizer.settings = replace(quantizer.settings, trains_later=True)
    loaded = from_module(model, example_inputs, example_kwargs)
    samples = quantizer.samples_for(loaded)
    network, data, _ = open_network(_shaken(loaded, seed=0), samples, settings)
    rewritten = rewrite(network, settings)
    with open_backend(settings.target) as backend:
        check_support(rewritten, backend)
    graph = quantizer.choose(quantizer.piece_of(rewritten, data), Tally()).graph
    twin = rewrite(network_of(_shaken(loaded, seed=1).program, loaded.input_names), settings).network.graph
    trainable = Trainable(graph, _learned(graph, rewritten.network.graph, twin), network.pairs)
    original = copy_for_inference(model) if isinstance(model, nn.Module) else None
    return QatModule(trainable.module, loaded, list(network.state.values()), original)


def _shaken(model: Model, seed: int) -> Model:
    """The model with its parameters moved in their last digits.

    The passes then cannot drop one for being all ones or zeros, and what two seeds disagree on is learned.
    """
    assert isinstance(model.program, ExportedProgram)
    program, generator = copy.copy(model.program), torch.Generator().manual_seed(seed)
    stored = program._state_dict = dict(program.state_dict)
    names = [name for name in program.graph_signature.parameters if stored[name].is_floating_point()]
    shaken: dict[int, Tensor] = {}
    for name in [name for name in names if stored[name].requires_grad] or names:
        x = stored[name].detach()
        noise = (1 + seed + torch.rand(x.shape, generator=generator)) * 1e-6
        stored[name] = shaken.setdefault(id(stored[name]), nn.Parameter(x - noise * (x + 1e-3 * (x == 0))))
    return replace(model, program=program)


def _learned(quantized: Graph, graph: Graph, twin: Graph) -> dict[str, Hashable]:
    """The constants that come from parameters. Learned numbers in a table, such as a slope, become constants too."""
    ours, theirs = ({node.name: node for node in each.nodes} for each in (graph, twin))
    learned: dict[str, Hashable] = {}
    for node in list(quantized.nodes):
        other = theirs.get(node.name, ours.get(node.name))
        if other and is_constant(node) and is_float(node):
            if not torch.equal(data := other.meta["val"], ours[node.name].meta["val"]):
                learned[node.name] = data.shape, hashlib.sha1(data.contiguous().numpy()).digest()
        elif other and node.target is lookup and other.args[1] != node.args[1]:
            formula = [(name, list(args)) for name, args in node.args[1]]
            for (_, args), (_, other_args) in zip(formula, other.args[1], strict=True):
                for index, arg in enumerate(args):
                    if arg != other_args[index] and isinstance(arg, tuple):
                        with quantized.inserting_before(node):
                            args[index] = node_of(quantized, torch.tensor(arg[1]))
                        learned[args[index].name] = other_args[index]
            node.update_arg(1, formula)
    return learned


class QatModule(nn.Module):
    """Takes and gives what the model does, at any batch size, and rounds wherever the NPU will."""

    def __init__(self, network: GraphModule, model: Model, state: list[Tensor], original: nn.Module | None) -> None:
        super().__init__()
        self.network = network
        self.register_buffer(QAT_FORMAT_KEY, torch.tensor(_FORMAT))
        self.register_load_state_dict_pre_hook(_check_format)
        for index, initial in enumerate(state):
            self.register_buffer(f"state_{index}", initial.clone(), persistent=False)
        self._signature, self._initial_state = Signature(model, original), state

    def train(self, mode: bool = True) -> QatModule:
        """Both modes compute the same. A switch resets the buffers that the model updates between calls."""
        for buffer, initial in zip(self._state(), self._initial_state, strict=True):
            buffer.copy_(initial)
        return super().train(mode)

    def export(self) -> ExportedProgram:
        """The quantized model as it is now, for `torch.export.save` and `armc compile`."""
        return export(copy_for_inference(self), self._signature.example)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._signature.tensors(args, kwargs)
        axes, size, batch = self._signature.batching(inputs)
        if size == batch:
            return self._signature.structured(self._step(*inputs))
        count = math.ceil(batch / size)
        # The graph has the example's shapes, so a batch is cut into such pieces, and the last is filled up.
        inputs = [
            x if axis is None else _resized(x, axis, count * size).unflatten(axis, (count, size))
            for x, axis in zip(inputs, axes, strict=True)
        ]
        if self._state():
            calls = [
                self._step(*(x if axis is None else x.select(axis, i) for x, axis in zip(inputs, axes, strict=True)))
                for i in range(count)
            ]
            outputs = [torch.stack(column) for column in zip(*calls, strict=True)]
        else:
            outputs = torch.vmap(self._step, axes)(*inputs)
        for index, axis in enumerate(self._signature.output_axes(axes, [y.shape[1:] for y in outputs], size)):
            if axis is not None:
                joined = outputs[index].movedim(0, axis).flatten(axis, axis + 1)
                outputs[index] = joined.narrow(axis, 0, joined.shape[axis] * batch // (count * size))
        return self._signature.structured(outputs)

    def _state(self) -> list[Tensor]:
        return [getattr(self, f"state_{index}") for index in range(len(self._initial_state))]

    def _step(self, *inputs: Tensor) -> list[Tensor]:
        state = self._state()
        outputs = list(self.network(*inputs, *(buffer.clone() for buffer in state)))
        for buffer in reversed(state):
            buffer.copy_(outputs.pop().detach())
        return outputs


def _resized(x: Tensor, axis: int, length: int) -> Tensor:
    return x if x.shape[axis] == length else x.index_select(axis, torch.arange(length, device=x.device) % x.shape[axis])


def _check_format(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if (found := state.get(prefix + QAT_FORMAT_KEY)) is not None and found != _FORMAT:
        raise InputError(f"The state_dict has format {int(found)}, and this armc reads format {_FORMAT}. Upgrade armc.")
