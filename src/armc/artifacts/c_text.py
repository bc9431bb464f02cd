"""Pieces of C99 that are valid C++ too. Users' names stay text in all of them."""

import re
from collections.abc import Iterable, Mapping
from itertools import batched

import numpy as np

NOTICE = "Written by armc. Compile again instead of editing it."

_BYTE_LITERALS = [f"0x{byte:02x}" for byte in range(256)]


def identifier(name: str) -> str:
    words = "_".join(re.findall("[A-Za-z0-9]+", name)).lower()
    return words if words[:1].isalpha() else f"model_{words}".rstrip("_")


def string(text: str) -> str:
    """Octal escapes keep quotes, line ends, trigraphs and other scripts as text."""
    plain = re.compile(rb"[\w .,:+/\[\]-]")
    data = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if plain.match(bytes([byte])) else f"\\{byte:03o}" for byte in data) + '"'


def number(value: np.generic) -> str:
    text = str(value)
    special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN", str(-(2**63)): "INT64_MIN"}
    return special.get(text, f"{text}f" if value.dtype == np.float32 else text)


def braces(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def macros(prefix: str, values: Mapping[str, object]) -> str:
    return "\n".join(f"#define {prefix.upper()}_{key} {value}" for key, value in values.items())


def array(declaration: str, literals: Iterable[str], per_row: int = 16) -> str:
    rows = "".join(f"    {', '.join(row)},\n" for row in batched(literals, per_row, strict=False))
    return f"{declaration} = {{\n{rows}}};"


def byte_array(declaration: str, data: bytes) -> str:
    return array(declaration, map(_BYTE_LITERALS.__getitem__, data))
