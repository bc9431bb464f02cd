"""Before `convert`: each fake quantization becomes a Q/DQ pair with the scale that it has learned."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

from armc.errors import InputError
from armc.frontend.modules import copy_for_inference
from armc.graph.given import OPS
from armc.graph.symbol import aten, inputs_of
from armc.torch_compat import (
    name_of,
)

_FUSED = aten.fused_moving_avg_obs_fake_quant
_PER_TENSOR = (aten.fake_quantize_per_tensor_affine, aten._fake_quantize_learnable_per_tensor_affine)
_PER_CHANNEL = (aten.fake_quantize_per_channel_affine, aten._fake_quantize_learnable_per_channel_affine)
# Eager mode puts no fake quantization after these: once converted, they keep the scale of their input.
_KEEP_SCALE = (
    *("relu", "relu6", "hardtanh", "clamp", "mean", "upsample_bilinear2d"),
    *(f"{pool}{rank}d" for pool in ("avg_pool", "adaptive_avg_pool") for rank in (1, 2, 3)),
)
_ONLY_SELECT = ("dropout", "max_pool1d", "max_pool2d", "upsample_nearest2d", "clone")


class _Fixed(nn.Module):
    """Unlike `FakeQuantize`, which asks at each call whether to observe, this can be exported."""

    def __init__(self, fake: Any, path: str) -> None:
        super().__init__()
        _require_observed(getattr(fake.activation_post_process, "min_val", None), fake.scale, path)
        self.limits = fake.activation_post_process.quant_min, fake.activation_post_process.quant_max
        self.axis = getattr(fake, "ch_axis", 0)
        self.scale = nn.Buffer(fake.scale.detach().clone())
        self.zero_point = nn.Buffer(fake.zero_point.detach().round().clamp(*self.limits).int())

    def forward(self, x: Tensor) -> Tensor:
        if self.scale.numel() > 1:
            return torch.fake_quantize_per_channel_affine(x, self.scale, self.zero_point, self.axis, *self.limits)
        return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero_point, *self.limits)


def _require_observed(least: Tensor | None, scale: Tensor, where: str) -> None:
    if least is not None and not least.isfinite().any() and bool((scale == 1).all()):
        raise InputError(f"The fake quantization {where} has seen no data. Train the model, or load its state_dict.")


def with_fixed_scales(module: nn.Module) -> nn.Module:
    """The module itself if it has no fake quantization, and otherwise a copy."""
    if isinstance(module, torch.jit.ScriptModule) or not any(map(_is_fake, module.modules())):
        return module
    module = copy_for_inference(module)
    for path, layer in list(module.named_modules(remove_duplicate=False)):
        if path and _is_fake(layer):
            module.set_submodule(path, _Fixed(layer, path) if layer.fake_quant_enabled.any() else nn.Identity())  # type: ignore[operator]
    return module


def _is_fake(layer: nn.Module) -> bool:
    """torch.ao and torchao each have a family of such classes."""
    return all(hasattr(layer, name) for name in ("fake_quant_enabled", "scale", "activation_post_process"))


def with_q_dq_pairs(program: ExportedProgram) -> ExportedProgram:
    """The program itself if it has no fake quantization, and otherwise a copy."""
    if not any(_packet(node) in (_FUSED, *_PER_TENSOR, *_PER_CHANNEL) for node in program.graph.nodes):
        return program
    program = copy.copy(program)
    program._graph_module = copy.deepcopy(program.graph_module)
    stored, specs = program.state_dict | program.constants, program.graph_signature.input_specs
    known = {node: stored.get(str(spec.target)) for node, spec in zip(inputs_of(program.graph), specs, strict=True)}
    for node in list(program.graph.nodes):
        if _packet(node) in (aten.detach_, aten.lift_fresh_copy):
            known[node] = known.get(node.args[0])
        elif _packet(node) in (_FUSED, *_PER_TENSOR, *_PER_CHANNEL):
            _replace(node, [known.get(arg) if isinstance(arg, Node) else arg for arg in node.args])
    for node in list(program.graph.nodes):
        if _name(node) in _KEEP_SCALE and (pair := _rounded_by(node.args[0])) and not _is_rounded_next(node):
            _round_after(node, pair)
    program.graph_module.recompile()
    return program


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _name(node: Node) -> str:
    return name_of(node.target).removesuffix("_")


def _replace(node: Node, values: list[Any]) -> None:
    """`values` are the node's arguments, as far as they are constant."""
    first = 5 if _packet(node) is _FUSED else 1
    scale, zero_point = values[first : first + 2]
    if scale is None or zero_point is None:
        raise InputError(f"The scale of {node.name} is computed at run time. Train with scales that are stored.")
    if _packet(node) is _FUSED:
        if not values[2].any():  # it is switched off
            node.target, node.args, node.kwargs = aten.clone.default, node.args[:1], {}
            return
        _require_observed(values[3], scale, node.name)
        low, high, axis = values[8:11]
    else:
        axis, low, high = values[3:6] if _packet(node) in _PER_CHANNEL else (0, *values[3:5])
    if torch.as_tensor(scale).numel() > 1:
        pair = OPS.quantize_per_channel.default, OPS.dequantize_per_channel.default
        grid = (*node.args[first : first + 2], axis, low, high, torch.int32)
    else:
        pair = OPS.quantize_per_tensor.default, OPS.dequantize_per_tensor.default
        grid = (float(scale), round(float(zero_point)), low, high, torch.int32)
    _make_pair(node, node.args[0], pair, grid)


def _make_pair(node: Node, source: Any, pair: tuple[Any, Any], grid: tuple[Any, ...]) -> None:
    """The node becomes the DQ, so that an output keeps its name."""
    with node.graph.inserting_before(node):
        quantize = node.graph.call_function(pair[0], (source, *grid))
    quantize.meta = dict(node.meta)
    node.target, node.args, node.kwargs = pair[1], (quantize, *grid), {}


def _selects(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or _name(node) in _ONLY_SELECT


def _rounded_by(node: Any) -> Node | None:
    while _selects(node):
        node = node.args[0]
    return node if node.target is OPS.dequantize_per_tensor.default else None


def _is_rounded_next(node: Node) -> bool:
    return all(
        user.target is OPS.quantize_per_tensor.default or (_selects(user) and _is_rounded_next(user))
        for user in node.users
    )


def _round_after(node: Node, like: Node) -> None:
    with node.graph.inserting_before(node):
        source = node.graph.node_copy(node)
    _make_pair(node, source, (OPS.quantize_per_tensor.default, like.target), like.args[1:])
