"""Writes and reads .pte files without `executorch.exir`, which takes seconds to import.

Field numbers and union tags are those of ExecuTorch's `schema/program.fbs`.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from armc import flatbuffer
from armc.artifacts.containers.pte.program import (
    SCALAR_TYPES,
    Call,
    DelegateCall,
    KernelCall,
    Program,
    Tensor,
    Value,
    ValueList,
    plan_memory,
)
from armc.artifacts.tensors import ALIGNMENT, align
from armc.errors import InputError
from armc.flatbuffer import Fields, Scalar, Table, Vector

ROOT = IntEnum("ROOT", "version plans constants blobs segments constant_segment mutable_segments named_data", start=0)
PLAN = IntEnum("PLAN", "name container values inputs outputs chains operators delegates buffer_sizes", start=0)
TENSOR = IntEnum("TENSOR", "scalar_type storage_offset sizes dim_order requires_grad data_index allocation", start=0)
CHAIN = IntEnum("CHAIN", "inputs outputs instructions", start=0)
VALUE_TAG = IntEnum(
    "VALUE_TAG", "null int bool double tensor string int_list double_list bool_list tensor_list optional_tensor_list"
)
CALL_TAG = IntEnum("CALL_TAG", "kernel delegate move jump free")

IDENTIFIER = b"ET12"
_PREFIX = struct.Struct("<I4s")  # root offset, identifier
_EXTENDED_HEADER = struct.Struct("<4sIQQQ")  # magic, its own size, program size, start and size of the segments
_LIST_FORMATS = {"double": "d", "bool": "B", "tensor": "i", "optional_tensor": "i"}  # tensors by index, None as -1
_PLANNED_MEMORY = 1  # memory 0 is reserved


def write(program: Program) -> bytes:
    offsets, planned = plan_memory(program)
    values = _ValueTable(offsets)
    inputs, outputs = Vector("i", values.add_all(program.inputs)), Vector("i", values.add_all(program.outputs))
    kernels = program.kernels
    delegates: list[DelegateCall] = []
    instructions = []
    for call in program.calls:
        if isinstance(call, KernelCall):
            tag, index = CALL_TAG.kernel, kernels.index(call.operator)
        else:
            tag, index = CALL_TAG.delegate, len(delegates)
            delegates.append(call)
        instructions.append(_union(tag, {0: Scalar("i", index), 1: Vector("i", values.add_all(call.arguments))}))
    plan: Fields = {
        PLAN.name: "forward",
        PLAN.container: {0: "", 1: ""},
        PLAN.values: values.entries,
        PLAN.inputs: inputs,
        PLAN.outputs: outputs,
        PLAN.chains: [{CHAIN.inputs: inputs, CHAIN.outputs: outputs, CHAIN.instructions: instructions}],
        PLAN.operators: [dict(enumerate(kernel.partition(".")[::2])) for kernel in kernels],
        # The list of compile specs is empty, not absent: ExecuTorch 1.0 has no null check.
        PLAN.delegates: [{0: call.backend, 1: {1: Scalar("I", index)}, 2: []} for index, call in enumerate(delegates)],
        PLAN.buffer_sizes: Vector("q", [0, planned]),
    }
    root: Fields = {
        ROOT.blobs: [{0: Vector("B", call.blob, ALIGNMENT)} for call in delegates],
        ROOT.plans: [plan],
        ROOT.constants: [],  # ExecuTorch's Python tools need the empty lists
        ROOT.segments: [],
        ROOT.constant_segment: {1: Vector("Q", values.constant_offsets)},
    }
    # Constants and the state's initial contents share the one segment.
    if values.segment:
        root[ROOT.segments] = [{1: Scalar("Q", len(values.segment))}]
    if len(values.state_offsets) > 1:
        root[ROOT.mutable_segments] = [{1: Vector("Q", values.state_offsets)}]
    data = flatbuffer.build(root, IDENTIFIER, sum(len(call.blob) for call in delegates) + 4096)
    return _append_segment(data, bytes(values.segment)) if values.segment else data


def _union(tag: int, member: Fields) -> Fields:
    return {0: Scalar("B", tag), 1: member}


class _ValueTable:
    """A method's values, which calls refer to by index, and the contents of its constants and state."""

    def __init__(self, offsets: dict[Tensor, int]) -> None:
        self.entries: list[Fields] = []
        self.segment = bytearray()
        self.constant_offsets, self.state_offsets = [0], [0]  # index 0 means that a tensor has no contents
        self._offsets = offsets
        self._indices: dict[object, int] = {}

    def add_all(self, values: Sequence[Value]) -> list[int]:
        return [self._add(value) for value in values]

    def _add(self, value: Value) -> int:
        key = value, repr(value)  # 1, 1.0 and True are equal, but not as arguments
        if key not in self._indices:
            self.entries.append(self._entry(value))
            self._indices[key] = len(self.entries) - 1
        return self._indices[key]

    def _entry(self, value: Value) -> Fields:
        match value:
            case None:
                return _union(VALUE_TAG.null, {})
            case bool():
                return _union(VALUE_TAG.bool, {0: Scalar("B", value)})
            case int():
                return _union(VALUE_TAG.int, {0: Scalar("q", value)})
            case float():
                return _union(VALUE_TAG.double, {0: Scalar("d", value)})
            case str():
                return _union(VALUE_TAG.string, {0: value})
            case ValueList(kind, items):
                stored = [-1 if x is None else self._add(x) if isinstance(x, Tensor) else x for x in items]
                return _union(VALUE_TAG[f"{kind}_list"], {0: Vector(_LIST_FORMATS[kind], stored)})
            case Tensor():
                return _union(VALUE_TAG.tensor, self._tensor(value))
        return _union(VALUE_TAG.int_list, {0: Vector("q", self.add_all(value))})

    def _tensor(self, tensor: Tensor) -> Fields:
        fields: Fields = {
            TENSOR.scalar_type: Scalar("B", SCALAR_TYPES[tensor.dtype].code),
            TENSOR.sizes: Vector("i", tensor.shape),
            TENSOR.dim_order: Vector("B", tensor.dim_order or range(len(tensor.shape))),
        }
        if tensor.constant is None:
            fields[TENSOR.allocation] = {0: Scalar("I", _PLANNED_MEMORY), 1: Scalar("I", self._offsets[tensor])}
        # Planned memory is not cleared, so even a state of zeros is stored. The runtime copies it on loading.
        for contents, offsets in ((tensor.constant, self.constant_offsets), (tensor.initial, self.state_offsets)):
            if contents is not None:
                fields[TENSOR.data_index] = Scalar("I", len(offsets))
                offsets.append(len(self.segment))
                self.segment += contents.ljust(align(len(contents) or 1), b"\0")
        return fields


def _append_segment(data: bytes, segment: bytes) -> bytes:
    """The extended header that locates segments is a multiple of 16 bytes long, so the blobs stay aligned."""
    root, _ = _PREFIX.unpack_from(data)
    size = len(data) + _EXTENDED_HEADER.size
    header = _EXTENDED_HEADER.pack(b"eh00", _EXTENDED_HEADER.size, size, align(size), len(segment))
    prefix = _PREFIX.pack(root + _EXTENDED_HEADER.size, IDENTIFIER)
    return b"".join([prefix, header, data[_PREFIX.size :], bytes(align(size) - size), segment])


@dataclass(frozen=True)
class Method:
    name: str
    program: Program  # tensors of types that `write` does not have read as None
    planned: int
    offsets: dict[Tensor, int]  # in the planned memory, with its buffers end to end
    has_control_flow: bool  # which `program` leaves out


@dataclass(frozen=True)
class Contents:
    methods: list[Method]
    segments: list[bytes]
    named_data: dict[str, bytes]


def read(pte: bytes) -> Contents:
    if pte[4:8] != IDENTIFIER:
        raise InputError("this is not an ExecuTorch .pte file")
    try:
        root = Table(pte)
        segments = _read_segments(pte, root)
        named_data = {entry.string(0): segments[entry.scalar(1, "I")] for entry in root.tables(ROOT.named_data)}
        return Contents([_read_method(plan, root, segments) for plan in root.tables(ROOT.plans)], segments, named_data)
    except struct.error, ValueError, LookupError:
        raise InputError("the .pte file is damaged or cut short") from None


def _read_segments(pte: bytes, root: Table) -> list[bytes]:
    magic, _, size, base, _ = _EXTENDED_HEADER.unpack_from(pte, _PREFIX.size)
    if magic != b"eh00":
        size, base = 0, len(pte)
    extents = [(base + segment.scalar(0, "Q"), segment.scalar(1, "Q")) for segment in root.tables(ROOT.segments)]
    if size > len(pte) or any(length and start + length > len(pte) for start, length in extents):
        raise ValueError("a segment runs past the end")
    return [pte[start : start + length] for start, length in extents]


def _read_method(plan: Table, root: Table, segments: list[bytes]) -> Method:
    entries = plan.tables(PLAN.values)
    singles = [_read_value(entry, root, segments) for entry in entries]
    values = [
        _read_list(entry, singles) if entry.scalar(0, "B") >= VALUE_TAG.int_list else single
        for entry, single in zip(entries, singles, strict=True)
    ]
    operators = [".".join(filter(None, (op.string(0), op.string(1)))) for op in plan.tables(PLAN.operators)]
    stores = [blob.data(0) for blob in root.tables(ROOT.blobs)], segments
    delegates = [
        (delegate.string(0), stores[delegate.table(1).scalar(0, "B")][delegate.table(1).scalar(1, "I")])
        for delegate in plan.tables(PLAN.delegates)
    ]

    def look_up(table: Table, number: int) -> list[Value]:
        return [values[index] for index in table.vector(number, "I")]

    calls: list[Call] = []
    has_control_flow = False
    for chain in plan.tables(PLAN.chains):
        for instruction in chain.tables(CHAIN.instructions):
            tag, call = instruction.scalar(0, "B"), instruction.table(1)
            if tag == CALL_TAG.kernel:
                calls.append(KernelCall(operators[call.scalar(0, "I")], look_up(call, 1)))
            elif tag == CALL_TAG.delegate:
                backend, blob = delegates[call.scalar(0, "I")]
                calls.append(DelegateCall(backend, blob, look_up(call, 1)))
            elif tag != CALL_TAG.free:
                has_control_flow = True
    program = Program(look_up(plan, PLAN.inputs), look_up(plan, PLAN.outputs), calls)
    sizes = plan.vector(PLAN.buffer_sizes, "q")
    offsets = {}
    for entry, value in zip(entries, singles, strict=True):
        if isinstance(value, Tensor):
            allocation = entry.table(1).table(TENSOR.allocation)
            if (memory := allocation.scalar(0, "I")) >= _PLANNED_MEMORY:
                offsets[value] = sum(sizes[_PLANNED_MEMORY:memory]) + allocation.scalar(1, "I")
    return Method(plan.string(PLAN.name), program, sum(sizes[_PLANNED_MEMORY:]), offsets, has_control_flow)


def _read_list(entry: Table, singles: list[Any]) -> Value:
    kind = VALUE_TAG(entry.scalar(0, "B")).name.removesuffix("_list")
    if kind == "int":
        return tuple(singles[index] for index in entry.table(1).vector(0, "Q"))
    items = entry.table(1).vector(0, _LIST_FORMATS[kind])
    return ValueList(
        kind, tuple(None if index < 0 else singles[index] for index in items) if "tensor" in kind else items
    )


def _read_value(entry: Table, root: Table, segments: list[bytes]) -> Value:
    value = entry.table(1)
    match entry.scalar(0, "B"):
        case VALUE_TAG.int:
            return int(value.scalar(0, "q"))
        case VALUE_TAG.bool:
            return bool(value.scalar(0, "B"))
        case VALUE_TAG.double:
            return float(value.scalar(0, "d"))
        case VALUE_TAG.string:
            return value.string(0)
        case VALUE_TAG.tensor:
            return _read_tensor(value, root, segments)
    return None


def _read_tensor(table: Table, root: Table, segments: list[bytes]) -> Tensor | None:
    dtype = {scalar.code: name for name, scalar in SCALAR_TYPES.items()}.get(table.scalar(TENSOR.scalar_type, "B"))
    shape, dim_order = table.vector(TENSOR.sizes, "I"), table.vector(TENSOR.dim_order, "B")
    if sorted(dim_order) != list(range(len(shape))):
        raise ValueError("the dim order does not fit the shape")
    if dtype is None:
        return None
    tensor = Tensor(dtype, shape, dim_order=None if list(dim_order) == sorted(dim_order) else dim_order)
    if not (index := table.scalar(TENSOR.data_index, "I")):
        return tensor
    is_state = table.table(TENSOR.allocation).scalar(0, "I")
    if not is_state and (inline := root.tables(ROOT.constants)):
        return replace(tensor, constant=inline[index].data(0))
    store = root.tables(ROOT.mutable_segments)[0] if is_state else root.table(ROOT.constant_segment)
    start = store.vector(1, "Q")[index]
    contents = segments[store.scalar(0, "I")][start : start + tensor.size]
    if len(contents) < tensor.size:
        raise ValueError("a tensor runs past the end of its segment")
    return replace(tensor, initial=contents) if is_state else replace(tensor, constant=contents)
