"""TorchScript files to modules that `torch.export` accepts."""

import copy
import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._serialization import load as load_script_module

from armc.errors import InputError
from armc.frontend.files import TRUST, blame_input, check_integrity, keeps_state, records
from armc.frontend.modules import cpu_float32
from armc.frontend.pickles import load_pickle
from armc.frontend.programs import Shape
from armc.frontend.sources import Found
from armc.frontend.state import Call
from armc.torch_compat import (
    pytree,
)

aten = torch.ops.aten
_READS_VALUES = (aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default, aten.equal.default)
_REMEDY = "Compile the Python model instead, as FILE.py:NAME with --weights."


def is_torchscript(names: set[str]) -> bool:
    return "constants.pkl" in names


def load_torchscript(path: Path, trust: bool) -> Found:
    """The file is a program, of which parts run while it loads. No check of its text can tell what it does."""
    if not trust:
        raise InputError(f"{path} is TorchScript, a program that could read and write files. {TRUST}")
    check_integrity(path)
    with zipfile.ZipFile(path) as archive:
        example = _traced_inputs(archive)
    return Found(load_script_module(io.BytesIO(path.read_bytes()), "cpu"), example, example_is_real=False)


def _traced_inputs(archive: zipfile.ZipFile) -> tuple[object, ...] | None:
    """Inputs like those traced. Under other names, their records are a `torch.save` file with no values in it."""
    entries, renamed = records(archive), io.BytesIO()
    if "traced_inputs.pkl" not in entries:
        return None
    with zipfile.ZipFile(renamed, "w") as saved:
        saved.writestr("inputs/version", "3")
        for name in (name for name in entries if name.startswith("traced_inputs")):
            saved.writestr(name.replace("traced_inputs", "inputs/data"), archive.read(entries[name]))
    inputs = tuple(load_pickle(renamed.getvalue(), trust=True, device="meta").get("forward", ()))
    return pytree.tree_map_only(torch.Tensor, lambda t: Shape(t.shape, t.dtype).make_example(0), inputs) or None


def unscript(module: torch.jit.ScriptModule, call: Call) -> fx.GraphModule:
    """Record the operators that the module runs on inputs of these shapes."""
    args, kwargs = call
    if kwargs:
        raise InputError("Give a TorchScript module its example inputs by position.")
    graph: Any = module.inlined_graph  # its nodes are valid only while it is held
    if writes := graph.findAllNodes("prim::SetAttr"):
        raise keeps_state(writes[0].s("name"))
    problem = "The TorchScript module does not run on these inputs"
    with blame_input(problem, "Check --input-shape."), torch.jit.optimized_execution(False), torch.no_grad():
        module = copy.deepcopy(module)._apply(cpu_float32).eval()
        reference = copy.deepcopy(module)
        record = make_fx(lambda *inputs: module(*inputs), pre_dispatch=True, _error_on_data_dependent_ops=False)
        recorded = record(*pytree.tree_map_only(torch.Tensor, torch.clone, args))
        for buffer, initial in zip(module.buffers(), reference.buffers(), strict=True):
            buffer.copy_(initial)
        _tidy(recorded, module)
        _check_agreement(copy.deepcopy(recorded), reference, args)
    return recorded


def _tidy(recorded: fx.GraphModule, module: torch.jit.ScriptModule) -> None:
    """Give tensors their names back, restore the convolutions that tracing hides, and drop shape arithmetic."""
    names = {tensor.data_ptr(): name for name, tensor in module.state_dict().items() if tensor.numel()}
    varying: set[fx.Node] = set()
    for node in recorded.graph.nodes:
        if node.op == "placeholder" or (node.target is not aten.size.int and varying & set(node.all_input_nodes)):
            varying.add(node)
        if node.target in _READS_VALUES and node in varying:
            raise InputError(f"The model's control flow or shapes depend on the values of its input. {_REMEDY}")
        if node.op == "get_attr" and (name := names.get(getattr(recorded, node.target).data_ptr())):
            tensor = getattr(recorded, node.target)
            node.target = f"script_{name.replace('.', '_')}"
            recorded.register_buffer(node.target, tensor.detach())
        if node.target is aten._convolution.default:
            x, weight, bias, stride, padding, dilation, transposed, output_padding, groups = node.args[:9]
            kind = "conv_transpose" if transposed else "conv"
            rest = (output_padding, groups, dilation) if transposed else (dilation, groups)
            operator = getattr(aten, f"{kind}{len(stride)}d")
            node.target = operator.input if transposed and len(stride) > 1 else operator.default
            node.args = (x, weight, bias, stride, padding, *rest)
    recorded.graph.eliminate_dead_code()
    for name in recorded._buffers.keys() - {node.target for node in recorded.graph.nodes}:
        delattr(recorded, name)
    recorded.recompile()


def _check_agreement(recorded: fx.GraphModule, module: torch.jit.ScriptModule, args: tuple[object, ...]) -> None:
    """TorchScript can read values and keep lists in ways that no recording sees."""
    for inputs in (args, pytree.tree_map_only(torch.Tensor, lambda t: t + 1 if t.is_floating_point() else t, args)):
        ours, theirs = (pytree.tree_leaves(each(*copy.deepcopy(inputs))) for each in (recorded, module))
        try:
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4, equal_nan=True)
        except AssertionError as error:
            raise InputError(f"The model has state or branches that conversion would drop. {_REMEDY}") from error
