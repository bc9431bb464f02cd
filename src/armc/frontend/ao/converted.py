"""After `convert`: the model runs once, and each integer operator is recorded as its float form and a Q/DQ pair.

torch.export cannot capture such a model, whose weights are packed in objects of the backend's own.
"""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from armc.errors import CannotLowerError, InputError, Origin
from armc.frontend.files import blame_input
from armc.frontend.foreign import rounding, windows
from armc.frontend.foreign.recording import UNKNOWN, Recording, Skipped, Slot
from armc.frontend.programs import Shape
from armc.frontend.sources import Found
from armc.frontend.state import Call
from armc.graph.symbol import aten, out_of_place
from armc.torch_compat import (
    TorchDispatchMode,
    name_of,
    pytree,
    schema_of,
)

_STORAGE = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
_READ_VALUES = (aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.equal)

# By name, without the rank and a fused ReLU. Each leaves out the scale and zero point, which the result tells.
_FLOAT_FORMS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("quantize_per_tensor", "dequantize", "dropout"), lambda x, *_: x),
    **dict.fromkeys(("add", "add_scalar"), lambda x, y, *_: x + y),
    **dict.fromkeys(("mul", "mul_scalar"), lambda x, y, *_: x * y),
    "cat": lambda pieces, dim, *_: torch.cat(pieces, dim),
    "matmul": lambda a, b, *_: a @ b,
    "batch_norm": lambda x, gain, bias, mean, var, eps, *_: F.batch_norm(x, mean, var, gain, bias, eps=eps),
    "layer_norm": lambda x, shape, gain, bias, eps, *_: F.layer_norm(x, shape, gain, bias, eps),
    "group_norm": lambda x, groups, gain, bias, eps, *_: F.group_norm(x, groups, gain, bias, eps),
    "instance_norm": lambda x, gain, bias, eps, *_: F.group_norm(x, x.shape[1], gain, bias, eps),
    "hardswish": lambda x, *_: F.hardswish(x),
    "sigmoid": lambda x, *_: x.sigmoid(),
    "relu6": lambda x, *_: x.clamp(0, 6),
    "clamp": lambda x, low=None, high=None: x.clamp(low, high),
    "leaky_relu": lambda x, slope, *_: F.leaky_relu(x, slope),
    "elu": lambda x, _, __, *options: aten.elu(x, *options),
    "celu": lambda x, _, __, alpha=1: F.celu(x, alpha),
    "prelu": lambda x, slopes, *_: rounding.prelu(x, slopes.reshape(-1, *[1] * (x.dim() - 2))),
    "softmax": lambda x, dim, *_: rounding.softmax(x, dim),
}


def is_converted(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return bool(re.search(r"\bquantized::|aten::quantize_per_tensor\(", str(module.inlined_graph)))
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    return any(node.target is torch.quantize_per_tensor for node in nodes) or any(
        re.match(r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(?!modules\.functional)", type(layer).__module__)
        for layer in module.modules()
    )


def record(module: nn.Module, call: Call) -> Found:
    recorder, problem = _Recorder(), "The quantized model does not run on these inputs"
    with blame_input(problem, "Check --input-shape."), torch.jit.optimized_execution(False), torch.inference_mode():
        module = copy.deepcopy(module).eval()
        args, kwargs = pytree.tree_map_only(Tensor, recorder.input, call)
        with recorder, _paths(module, recorder.paths):
            results = pytree.tree_leaves(module(*args, **kwargs))
        recorder.recording.require_no_refusals()
        args, kwargs = pytree.tree_map_only(Tensor, torch.clone, call)
        pairs = zip(results, pytree.tree_leaves(module(*args, **kwargs)), strict=True)
        if not all(torch.equal(first, second) for first, second in pairs if isinstance(first, Tensor)):
            raise InputError("The quantized model keeps state between calls. Give the model from before convert.")
        outputs = [recorder.real(y) for y in results if isinstance(y, Tensor)]
    return recorder.recording.finish([(Slot(at, f"output_{at}"), y) for at, y in enumerate(outputs)], None)


@contextlib.contextmanager
def _paths(module: nn.Module, stack: list[str]) -> Iterator[None]:
    """Keeps the paths of the modules that are running."""
    with contextlib.ExitStack() as hooks:
        for path, layer in module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_, path=path: stack.append(path)))
                hooks.enter_context(layer.register_forward_hook(lambda *_: stack.__delitem__(-1)))
        yield


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.recording, self.paths = Recording(), [""]
        # Each tensor that depends on the inputs, kept alive for the sake of its id, and its symbol unless refused.
        self.twins: dict[int, tuple[Tensor, Tensor | None]] = {}
        self.overwritten: set[int] = set()

    def input(self, example: Tensor) -> Tensor:
        if example.is_quantized:
            raise InputError("The model takes a quantized tensor. Wrap it in a QuantStub, so that it takes floats.")
        x, position = example.clone(), len(self.recording.inputs)
        self.twins[id(x)] = x, self.recording.input(Slot(position, f"input_{position}"), Shape(x.shape, x.dtype))
        return x

    def real(self, x: Tensor) -> Tensor:
        if id(x) in self.overwritten:
            raise CannotLowerError("it reads a tensor that was changed through a view; write that step out of place")
        if id(x) in self.twins:
            if (twin := self.twins[id(x)][1]) is None:
                raise Skipped
            return twin
        if not x.is_quantized:
            return x
        if x.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            return self.recording.dequantized(x.int_repr(), torch.tensor(x.q_scale()), torch.tensor(x.q_zero_point()))
        shape = [-1, *[1] * (x.dim() - 1 - x.q_per_channel_axis())]
        scales, zero_points = x.q_per_channel_scales().float(), x.q_per_channel_zero_points()
        return self.recording.dequantized(x.int_repr(), scales.reshape(shape), zero_points.reshape(shape))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        results = [y for y in pytree.tree_leaves(result) if isinstance(y, Tensor)]
        if not any(id(x) in self.twins for x in pytree.tree_leaves((args, kwargs))):
            return self.real(args[0]) if op.overloadpacket is aten.dequantize else result
        if not results and op.overloadpacket not in _READ_VALUES:
            return result
        twins: list[Any] = [None] * len(results)
        with self.recording.operator(Origin(self.paths[-1], name_of(op))):
            if not results:
                raise CannotLowerError("the model's control flow depends on the values of its input; use where")
            if schema_of(op).is_mutable and id(args[0]) not in self.twins:
                raise CannotLowerError("it writes into a stored tensor; give the model from before convert")
            real_args, real_kwargs = pytree.tree_map_only(Tensor, self.real, (args, kwargs or {}))
            floats = pytree.tree_leaves(self._float_form(op, real_args, real_kwargs))
            twins = list(map(_like, floats, results, strict=True))
        if schema_of(op).is_mutable:
            storage = args[0].untyped_storage().data_ptr()
            self.overwritten |= {key for key, (x, _) in self.twins.items() if x.untyped_storage().data_ptr() == storage}
        for y, twin in zip(results, twins, strict=True):
            self.twins[id(y)] = y, twin
            self.overwritten.discard(id(y))
        return result

    def _float_form(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.namespace == "aten" and "quantize" not in name_of(op):
            return ((schema_of(op).is_mutable and out_of_place(op)) or op)(*args, **kwargs)
        unfused = re.sub(r"(?<!leaky)_relu$", "", name_of(op))
        name = re.sub(r"[123]d$", "", unfused)
        if name in ("conv", "conv_transpose"):
            y = self._convolved(args[0], args[1], name == "conv_transpose")
        elif name == "linear":
            weight, bias = torch.ops.quantized.linear_unpack(args[1])
            y = F.linear(args[0], self.real(weight), bias)
        elif name in _FLOAT_FORMS:
            y = _FLOAT_FORMS[name](*args, **kwargs)
        elif "dynamic" in name or name.startswith("quantized_"):
            raise CannotLowerError("its scale is computed at run time; give the float model, or quantize statically")
        else:
            raise CannotLowerError(UNKNOWN)
        return y if unfused == name_of(op) else y.relu()

    def _convolved(self, x: Tensor, packed: Any, is_transposed: bool) -> Tensor:
        """A convolution of one axis is packed as one of two."""
        (weight, bias), rank = packed.unpack(), x.dim() - 2
        weight = self.real(weight).flatten(2, -rank)
        stride, padding, dilation = (each[-rank:] for each in (packed.stride(), packed.padding(), packed.dilation()))
        extras = packed.output_padding()[-rank:] if is_transposed else [0] * rank
        pads = [(amount, amount - extra) for amount, extra in zip(padding, extras, strict=True)]
        convolve = windows.convolve_transposed if is_transposed else windows.convolve
        return convolve(x, weight, bias, stride, pads, dilation, packed.groups())


def _like(y: Tensor, result: Tensor) -> Tensor:
    if not result.is_quantized:
        return y
    return rounding.rounded(y, rounding.grid_for(result.q_scale(), result.q_zero_point(), _STORAGE[result.dtype]))
