"""Writes and reads flatbuffers by field number, without generated classes."""

import struct
from dataclasses import dataclass
from typing import Any

import flatbuffers
from flatbuffers import number_types

_FLAGS = {
    "B": number_types.Uint8Flags,
    "i": number_types.Int32Flags,
    "I": number_types.Uint32Flags,
    "q": number_types.Int64Flags,
    "Q": number_types.Uint64Flags,
    "f": number_types.Float32Flags,
    "d": number_types.Float64Flags,
}


@dataclass(frozen=True)
class Scalar:
    format: str  # as in the struct module
    value: float


@dataclass(frozen=True)
class Vector:
    format: str
    values: Any
    alignment: int = 4


# A table is a dict from field number to Scalar, Vector, string, table or list of tables.
Fields = dict[int, Any]


def build(root: Fields, identifier: bytes, size_hint: int) -> bytes:
    builder = flatbuffers.Builder(size_hint)
    builder.Finish(_add(builder, root), identifier)
    return bytes(builder.Output())


def _add(builder: flatbuffers.Builder, item: Fields | list[Fields] | Vector | str) -> int:
    if isinstance(item, str):
        return builder.CreateSharedString(item)
    if isinstance(item, Vector) and item.format == "B":
        builder.Prep(item.alignment, len(item.values))
        return builder.CreateByteVector(bytes(item.values))
    if isinstance(item, Vector):
        width = struct.calcsize(item.format)
        builder.StartVector(width, len(item.values), width)
        for value in reversed(item.values):
            builder.Prepend(_FLAGS[item.format], value)
        return builder.EndVector()
    if isinstance(item, list):
        tables = [_add(builder, table) for table in item]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()
    children = {number: _add(builder, value) for number, value in item.items() if not isinstance(value, Scalar)}
    builder.StartObject(max(item, default=-1) + 1)
    for number, child in children.items():
        builder.PrependUOffsetTRelativeSlot(number, child, 0)
    for number, value in item.items():
        if isinstance(value, Scalar):
            builder.PrependSlot(_FLAGS[value.format], number, value.value, 0)
    return builder.EndObject()


class Table:
    """Reading outside the buffer raises ValueError or struct.error. An absent field reads as zero or empty."""

    def __init__(self, buffer: bytes, pointer: int | None = 0) -> None:
        self._buffer = buffer
        self._offsets: tuple[int, ...] = ()
        if pointer is not None:
            self._start = pointer + self._read("I", pointer)[0]
            vtable = self._start - self._read("i", self._start)[0]
            self._offsets = self._read("H", vtable + 4, self._read("H", vtable)[0] // 2 - 2)

    def scalar(self, number: int, format: str) -> Any:
        position = self._field(number)
        return 0 if position is None else self._read(format, position)[0]

    def table(self, number: int) -> Table:
        return Table(self._buffer, self._field(number))

    def tables(self, number: int) -> list[Table]:
        start, length = self._extent(number)
        return [Table(self._buffer, start + 4 * index) for index in range(length)]

    def vector(self, number: int, format: str) -> tuple[Any, ...]:
        return self._read(format, *self._extent(number))

    def data(self, number: int) -> bytes:
        start, length = self._extent(number)
        return self._buffer[start : start + length]

    def string(self, number: int) -> str:
        return self.data(number).decode()

    def strings(self, number: int) -> list[str]:
        start, length = self._extent(number)
        extents = (self._follow(start + 4 * index) for index in range(length))
        return [self._buffer[at : at + size].decode() for at, size in extents]

    def _field(self, number: int) -> int | None:
        return self._start + self._offsets[number] if number < len(self._offsets) and self._offsets[number] else None

    def _extent(self, number: int) -> tuple[int, int]:
        position = self._field(number)
        return (0, 0) if position is None else self._follow(position)

    def _follow(self, position: int) -> tuple[int, int]:
        position += self._read("I", position)[0]
        (length,) = self._read("I", position)
        if position + 4 + length > len(self._buffer):
            raise ValueError("a vector runs past the end")
        return position + 4, length

    def _read(self, format: str, position: int, count: int = 1) -> tuple[Any, ...]:
        if position < 0:
            raise ValueError("an offset points before the start")
        return struct.unpack_from(f"<{count}{format}", self._buffer, position)
