"""Array files, mapped into memory so that their size costs nothing."""

import shutil
import struct
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from armc.errors import InputError
from armc.frontend.files import blame_input, check_integrity, is_zip
from armc.frontend.pickles import load_pickle

ARRAY_SUFFIXES = {".npy", ".npz", ".pt", ".pth"}
LABEL_NAMES = {"label", "labels", "target", "targets", "y"}


def read_arrays(path: Path) -> Any:
    """An array, a dictionary of them, or whatever nest of tensors a `.pt` holds."""
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        raise InputError(f"{path} is not an .npz, .npy or .pt file, a .wav or .flac file, or a picture.")
    with blame_input(f"Cannot read {path}", "Save it again, as plain arrays of numbers."), path.open("rb") as file:
        if path.suffix.lower() in (".pt", ".pth"):
            return load_pickle(path, remedy="Save plain tensors instead.")
        if not is_zip(path):
            return _map_npy(file)
        check_integrity(path)
        with zipfile.ZipFile(file) as archive:
            return {e.filename.removesuffix(".npy"): _map_entry(archive, e, file) for e in archive.infolist()}


def named_arrays(data: Any, name: str = "") -> list[tuple[str, np.ndarray]]:
    """The arrays in a nest, each under its dictionary keys joined as torch.export joins them."""
    if isinstance(data, Mapping):
        return [leaf for key, value in data.items() for leaf in named_arrays(value, f"{name}_{key}".lstrip("_"))]
    if isinstance(data, list | tuple):
        return [leaf for i, value in enumerate(data) for leaf in named_arrays(value, name and f"{name}_{i}")]
    if isinstance(data, torch.Tensor):
        return [(name, (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True))]
    return [(name, np.asarray(data))] if isinstance(data, np.ndarray | np.number | int | float) else []


def _map_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, file: IO[bytes]) -> np.ndarray:
    if entry.compress_type == zipfile.ZIP_STORED:
        file.seek(entry.header_offset + 26)  # a local header ends with the lengths of its name and extra field
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        return _map_npy(file)
    with tempfile.TemporaryFile() as unpacked, archive.open(entry) as packed:
        shutil.copyfileobj(packed, unpacked)
        unpacked.seek(0)
        return _map_npy(unpacked)


def _map_npy(file: IO[bytes]) -> np.ndarray:
    major, _ = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran_order else "C")
