"""Connects a model's inputs, outputs and state to its NPU and CPU parts, through conversion kernels where needed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from armc.artifacts.containers.pte.program import (
    SCALAR_TYPES,
    Call,
    DelegateCall,
    KernelCall,
    Program,
    Tensor,
    Value,
    ValueList,
    tensors_in,
)
from armc.artifacts.manifest import Manifest, Partition, StateSpec, TensorSpec, next_state
from armc.artifacts.tensors import encoding_of, model_shape
from armc.backends.ethos_u.blob import BACKEND_ID
from armc.errors import ArmcError


class CpuPart(NamedTuple):
    """Kernel calls on the model's own tensors."""

    program: Program
    inputs: list[str]
    outputs: list[str]
    position: int  # the number of partitions that run before it


def wire(manifest: Manifest, *blobs: bytes, cpu_parts: Sequence[CpuPart] = ()) -> Program:
    """There is one blob for each of the manifest's partitions."""
    wiring = _Wiring(manifest)
    for position in range(len(blobs) + 1):
        for part in cpu_parts:
            if part.position == position:
                wiring.add_kernels(part)
        if position < len(blobs):
            wiring.add_delegate(manifest.partitions[position], blobs[position])
    outputs: list[Value] = [wiring.ready(wiring.sinks[spec.name], spec.name) for spec in manifest.outputs]
    for spec in manifest.state:
        if next_state(spec.name) in wiring.sources:
            wiring.calls.append(_cast(wiring.read(next_state(spec.name)), wiring.sources[spec.name]))
        elif wiring.sources[spec.name] not in wiring.written:
            raise ArmcError(f"nothing updates the state {spec.name}")
    return Program([wiring.sources[spec.name] for spec in manifest.inputs], outputs, wiring.calls)


class _Wiring:
    def __init__(self, manifest: Manifest) -> None:
        self.specs = {_tensor(spec): spec for spec in (*manifest.inputs, *manifest.state, *manifest.outputs)}
        named, count = [(spec.name, x) for x, spec in self.specs.items()], len(manifest.inputs)
        self.sources, self.sinks = dict(named[: count + len(manifest.state)]), dict(named[count:])
        if len(self.sources) + len(self.sinks) != len(named) + len(manifest.state):
            raise ArmcError(f"the names {[name for name, _ in named]} do not tell the model's tensors apart")
        self.calls: list[Call] = []
        # Each result with the calls that still have to convert it. They wait, because the stored form is smaller.
        self.written: dict[Tensor, list[Call]] = {}

    def ready(self, tensor: Tensor | None, name: str) -> Tensor:
        if tensor is None or (tensor not in self.written and tensor not in self.sources.values()):
            raise ArmcError(f"{name} is needed before anything gives it")
        if pending := self.written.get(tensor):
            self.calls += pending
            pending.clear()
        return tensor

    def read(self, name: str) -> Tensor:
        return self.ready(self.sources.get(name), name)

    def write(self, name: str, like: Tensor) -> Tensor:
        tensor = self.sinks.get(name) or self.sources.setdefault(name, like)
        self.written[tensor] = []
        return tensor

    def add_delegate(self, partition: Partition, blob: bytes) -> None:
        """The delegate copies its inputs in before it copies its outputs back, so state can be both."""
        arguments: list[Value] = []
        for stored in partition.inputs:
            x = self.read(stored.name)
            arguments.append(encode_tensor(x, stored, self.calls) if self.converts(x, stored) else x)
        for stored in partition.outputs:
            y = self.write(stored.name, Tensor(stored.model_dtype, model_shape(stored)))
            arguments.append(decode_tensor(y, stored, self.written[y]) if self.converts(y, stored) else y)
        self.calls.append(DelegateCall(BACKEND_ID, blob, arguments))

    def add_kernels(self, part: CpuPart) -> None:
        twins = dict(zip(tensors_in(part.program.inputs), map(self.read, part.inputs), strict=True))
        copies = []
        for name, result in zip(part.outputs, part.program.outputs, strict=True):
            assert isinstance(result, Tensor)
            tensor = self.write(name, Tensor(result.dtype, result.shape))
            if result in twins or result.constant is not None:
                copies.append(_cast(twins.get(result, result), tensor))
            else:
                twins[result] = tensor

        def twin(value: Value) -> Value:
            if isinstance(value, ValueList):
                return replace(value, items=tuple(map(twin, value.items)))
            return twins.get(value, value) if isinstance(value, Tensor) else value

        self.calls += [replace(call, arguments=list(map(twin, call.arguments))) for call in part.program.calls]
        self.calls += copies

    def converts(self, tensor: Tensor, stored: TensorSpec) -> bool:
        """Raises if the manifest's description of a tensor and the graph's cannot both be true."""
        facts = {"shape", "dtype", "scale", "zero_point", "permutation"}
        if (spec := self.specs.get(tensor)) is None:
            return True
        if spec.model_dump(include=facts) == stored.model_dump(include=facts):
            return False
        if spec.scale is not None or _moves_data(spec) or tuple(spec.shape) != model_shape(stored):
            raise ArmcError(f"the manifest and the graph disagree about {spec.name}")
        return True


def encode_tensor(tensor: Tensor, stored: TensorSpec, calls: list[Call]) -> Tensor:
    """Adds the calls that turn the model's `tensor` into the stored one, which it returns."""
    dtype = stored.dtype if stored.scale is None else "float32"
    if tensor.dtype != dtype:
        source, tensor = tensor, Tensor(dtype, tensor.shape)
        calls.append(_cast(source, tensor))
    if stored.per_feature:
        offset, scale, remainder = _feature_terms(stored)
        for operator, constant in ((_add, -offset), (_multiply, 1 / scale), (_add, remainder)):
            source, tensor = tensor, Tensor(dtype, tensor.shape)
            calls.append(operator(source, constant, tensor))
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
        if stored.scale is not None and "float" not in tensor.dtype and np.mod(stored.scale, 1).any():
            raise ArmcError(f"the {tensor.dtype} output {stored.name} has a fractional scale, which a cast would cut")
        result, tensor = tensor, Tensor(dtype, tensor.shape)
        steps.append(_cast(tensor, result))
    if stored.per_feature:
        offset, scale, remainder = _feature_terms(stored)
        for inverse, constant in ((_add, offset), (_multiply, scale), (_add, -remainder)):
            result, tensor = tensor, Tensor(dtype, tensor.shape)
            steps.append(inverse(tensor, constant, result))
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


def _moves_data(stored: TensorSpec) -> bool:
    """The delegate compares only element counts, so moving an axis of length 1 needs no kernel."""
    axes = [axis for axis, size in zip(stored.permutation, stored.shape, strict=True) if size != 1]
    return axes != sorted(axes)


def _qparams(stored: TensorSpec) -> tuple[Value, ...]:
    limits = np.iinfo(stored.dtype)
    encoding: Any = (1.0, 0) if stored.per_feature else (stored.scale, stored.zero_point or 0)
    return *encoding, int(limits.min), int(limits.max), SCALAR_TYPES[stored.dtype].code


def _feature_terms(stored: TensorSpec) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x / scale + zero_point = (x - offset) / scale + remainder, in which float32 meets no large number of steps."""
    scale, zero_point = encoding_of(stored)
    offset = (-zero_point * scale).astype(np.float32)
    return offset, scale, offset / scale + zero_point


def _constant(values: np.ndarray) -> Tensor:
    return Tensor("float32", values.shape, constant=values.astype(np.float32).tobytes())


def _add(source: Tensor, values: np.ndarray, result: Tensor) -> KernelCall:
    alpha = 1
    return _kernel("aten::add.out", source, _constant(values), alpha, out=result)


def _multiply(source: Tensor, values: np.ndarray, result: Tensor) -> KernelCall:
    return _kernel("aten::mul.out", source, _constant(values), out=result)


def _kernel(operator: str, *arguments: Value, out: Tensor) -> KernelCall:
    return KernelCall(operator, [*arguments, out, out])


def _cast(source: Tensor, result: Tensor) -> KernelCall:
    non_blocking, memory_format = False, None
    return _kernel("aten::_to_copy.out", source, non_blocking, memory_format, out=result)


def _permute(source: Tensor, permutation: list[int], result: Tensor) -> KernelCall:
    return _kernel("aten::permute_copy.out", source, tuple(permutation), out=result)
