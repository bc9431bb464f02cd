"""Connects a model's inputs, outputs and state to the delegate, through conversion kernels for `--io float`."""

import math

import numpy as np

from armc.artifacts.manifest import Manifest, StateSpec, TensorSpec
from armc.artifacts.program import SCALAR_TYPES, Call, DelegateCall, KernelCall, Program, Tensor, Value
from armc.backends.ethos_u.blob import BACKEND_ID
from armc.errors import ArmcError


def wire(manifest: Manifest, blob: bytes) -> Program:
    (partition,) = manifest.partitions
    sources = {spec.name: spec for spec in (*manifest.inputs, *manifest.state)}
    wanted = [spec.name for spec in partition.inputs]
    if len(sources) != len(manifest.inputs) + len(manifest.state) or not set(wanted) <= set(sources):
        raise ArmcError(f"the graph's inputs {wanted} do not match the model's inputs and state {list(sources)}")
    sinks = [*manifest.outputs, *manifest.state]
    if (given := [spec.name for spec in partition.outputs]) != [spec.name for spec in sinks]:
        raise ArmcError(f"the graph's outputs {given} are not the model's outputs followed by its state")

    tensors = {name: _tensor(spec) for name, spec in sources.items()}
    outputs = [_tensor(spec) for spec in manifest.outputs]
    # The delegate copies its inputs in before it copies its outputs back, so state can be both.
    targets = [*outputs, *(tensors[spec.name] for spec in manifest.state)]
    before: list[Call] = []
    after: list[Call] = []
    arguments: list[Value] = []
    for stored in partition.inputs:
        tensor = tensors[stored.name]
        converts = _needs_conversion(manifest, sources[stored.name], stored)
        arguments.append(encode_tensor(tensor, stored, before) if converts else tensor)
    for stored, spec, tensor in zip(partition.outputs, sinks, targets, strict=True):
        converts = _needs_conversion(manifest, spec, stored)
        arguments.append(decode_tensor(tensor, stored, after) if converts else tensor)
    inputs: list[Value] = [tensors[spec.name] for spec in manifest.inputs]
    return Program(inputs, [*outputs], [*before, DelegateCall(BACKEND_ID, blob, arguments), *after])


def encode_tensor(tensor: Tensor, stored: TensorSpec, calls: list[Call]) -> Tensor:
    """Adds the calls that turn the model's `tensor` into the stored one, which it returns."""
    dtype = stored.dtype if stored.scale is None else "float32"
    if tensor.dtype != dtype:
        source, tensor = tensor, Tensor(dtype, tensor.shape)
        calls.append(_cast(source, tensor))
    if stored.scale is not None:
        source, tensor = tensor, Tensor(stored.dtype, tensor.shape)
        calls.append(_kernel("quantized_decomposed::quantize_per_tensor.out", source, *_qparams(stored), out=tensor))
    if _moves_data(stored):
        source, tensor = tensor, Tensor(stored.dtype, tuple(stored.shape))
        calls.append(_permute(source, stored.permutation, tensor))
    return tensor


def decode_tensor(tensor: Tensor, stored: TensorSpec, calls: list[Call]) -> Tensor:
    """Adds the calls that fill the model's `tensor` from the stored one, which it returns."""
    steps: list[Call] = []  # from last to first
    dtype = stored.dtype if stored.scale is None else "float32"
    if tensor.dtype != dtype:
        if stored.scale is not None and "float" not in tensor.dtype and stored.scale % 1:
            raise ArmcError(f"the {tensor.dtype} output {stored.name} has a fractional scale, which a cast would cut")
        result, tensor = tensor, Tensor(dtype, tensor.shape)
        steps.append(_cast(tensor, result))
    if stored.scale is not None:
        result, tensor = tensor, Tensor(stored.dtype, tensor.shape)
        operator = "quantized_decomposed::dequantize_per_tensor.out"
        steps.append(_kernel(operator, tensor, *_qparams(stored), None, out=result))
    if _moves_data(stored):
        result, tensor = tensor, Tensor(stored.dtype, tuple(stored.shape))
        steps.append(_permute(tensor, np.argsort(stored.permutation).tolist(), result))
    calls.extend(reversed(steps))
    return tensor


def _tensor(spec: TensorSpec) -> Tensor:
    if not isinstance(spec, StateSpec):
        return Tensor(spec.dtype, tuple(spec.shape))
    if len(spec.initial) != math.prod(spec.shape):
        raise ArmcError(f"the state {spec.name} has {len(spec.initial)} initial values for the shape {spec.shape}")
    return Tensor(spec.dtype, tuple(spec.shape), np.array(spec.initial, spec.dtype).tobytes())


def _needs_conversion(manifest: Manifest, spec: TensorSpec, stored: TensorSpec) -> bool:
    """Raises if the manifest's description of a tensor and the graph's cannot both be true."""
    converts = manifest.io == "float" and not isinstance(spec, StateSpec)
    if converts:
        model_shape = [stored.shape[axis] for axis in np.argsort(stored.permutation)]
        agree = spec.scale is None and not _moves_data(spec) and _squeeze(model_shape) == _squeeze(spec.shape)
    else:
        facts = {"shape", "dtype", "scale", "zero_point", "permutation"}
        agree = spec.model_dump(include=facts) == stored.model_dump(include=facts)
    if not agree:
        raise ArmcError(f"the manifest and the graph disagree about {spec.name}")
    return converts


def _squeeze(shape: list[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _moves_data(stored: TensorSpec) -> bool:
    """The delegate compares only element counts, so moving an axis of length 1 needs no kernel."""
    axes = [axis for axis, size in zip(stored.permutation, stored.shape, strict=True) if size != 1]
    return axes != sorted(axes)


def _qparams(stored: TensorSpec) -> tuple[Value, ...]:
    limits = np.iinfo(stored.dtype)
    return stored.scale, stored.zero_point or 0, int(limits.min), int(limits.max), SCALAR_TYPES[stored.dtype].code


def _kernel(operator: str, *arguments: Value, out: Tensor) -> KernelCall:
    return KernelCall(operator, [*arguments, out, out])


def _cast(source: Tensor, result: Tensor) -> KernelCall:
    non_blocking, memory_format = False, None
    return _kernel("aten::_to_copy.out", source, non_blocking, memory_format, out=result)


def _permute(source: Tensor, permutation: list[int], result: Tensor) -> KernelCall:
    return _kernel("aten::permute_copy.out", source, tuple(permutation), out=result)
