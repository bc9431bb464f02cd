"""Recognises ONNX and TFLite files, whose readers need libraries that are optional."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from armc.errors import InputError
from armc.frontend.programs import Shape
from armc.frontend.sources import Found

_PICKLE = b"\x80"
_IR_VERSION = b"\x08"  # the tag of the first field of an ONNX model
_LIBRARIES = {"onnx": "onnx onnxruntime", "tflite": "ai-edge-litert"}


def format_of(path: Path) -> str | None:
    """By content. The suffix only decides whose message a damaged file gets."""
    with path.open("rb") as file:
        start = file.read(8)
    if start[4:] == b"TFL3":
        return "tflite"
    if start.startswith(_IR_VERSION):
        return "onnx"
    return None if start.startswith(_PICKLE) else {".onnx": "onnx", ".tflite": "tflite"}.get(path.suffix.lower())


def read_as(name: str, path: Path, shapes: Sequence[Shape]) -> Found:
    try:
        reader = importlib.import_module(f"armc.frontend.{name}.reader")
    except ModuleNotFoundError as error:
        raise InputError(
            f"Reading {path} needs {error.name}. Install it with: uv pip install {_LIBRARIES[name]}"
        ) from error
    return reader.read(path, shapes)
