"""The true class of each sample."""

import csv
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from armc.config_files import read_text
from armc.errors import InputError
from armc.frontend.arrays import LABEL_NAMES, named_arrays, read_arrays
from armc.frontend.files import blame_input, natural_order, require_file

_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|nan", re.IGNORECASE)


def load_labels(data: Any, count: int) -> np.ndarray:
    """`count` class indices, from a file or a sequence."""
    path = Path(data) if isinstance(data, str | os.PathLike) else None
    source = path or "The argument labels"
    with blame_input(f"Cannot read labels from {path or 'the argument'}", "Give one class index per sample."):
        if path:
            require_file(path)
        if path and path.suffix.lower() in (".txt", ".csv", ".tsv"):
            data = _from_text(path)
        elif path:
            found = named_arrays(read_arrays(path))
            data = [array for name, array in found if name.lower() in LABEL_NAMES] or [a for _, a in found]
        labels = np.array(data, float).squeeze()
    labels = np.atleast_1d(labels)
    if labels.shape != (count,):
        raise InputError(f"{source} holds labels of shape {list(labels.shape)}. Give {count}, one index per sample.")
    if not (np.isfinite(labels) & (labels >= 0) & (labels == labels.round())).all():
        raise InputError(f"{source} holds labels that are not class indices. Give whole numbers from 0 up.")
    return labels.astype(np.int64)


def _from_text(path: Path) -> list[str]:
    """Plain numbers, or a table with a row for each sample."""
    text = read_text(path)
    words = re.sub(r'[,;"]', " ", text).split()
    words = words[1:] if words and not _NUMBER.fullmatch(words[0]) and _has_one_heading(text) else words
    if all(map(_NUMBER.fullmatch, words)):
        return words
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    delimiter = next((mark for mark in ",;\t" if mark in lines[0]), " ")
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    rows = [row for row in rows if any(row)]
    if odd := next((row for row in rows if len(row) != len(rows[-1])), None):
        raise InputError(f"{path} has the row {delimiter.join(odd)!r}, which is unlike its last. Remove it.")
    has_headings = not any(map(_NUMBER.fullmatch, rows[0]))
    headings = [cell.lower() for cell in rows[0]]
    columns = list(zip(*(rows[1:] if has_headings else rows), strict=True))
    numeric = [at for at, column in enumerate(columns) if any(map(_NUMBER.fullmatch, column))]
    numeric = [at for at in numeric if headings[at] not in ("", "id", "index")]
    chosen = [at for at in numeric if re.match(r"label|class|target|y$", headings[at])] or numeric
    if len(chosen) != 1:
        raise InputError(f"{path} has {len(chosen)} columns that could be class indices. Give one, headed 'label'.")
    if wrong := [cell for cell in columns[chosen[0]] if not _NUMBER.fullmatch(cell)]:
        raise InputError(f"{path} has {wrong[0]!r} among its labels. Give a class index in each row.")
    for names in (column for column in columns if all(Path(cell).suffix[1:2].isalpha() for cell in column)):
        if list(names) != sorted(names, key=natural_order):
            raise InputError(
                f"{path} lists its files in another order than a folder is read in, which is 2.png before 10.png. "
                "Sort its rows, or remove that column if the samples are in the order of the rows."
            )
    return list(columns[chosen[0]])


def _has_one_heading(text: str) -> bool:
    first_line = re.sub(r'[,;"]', " ", text).strip().splitlines()[0].split()
    return len(first_line) == 1 or first_line[0].lower() in LABEL_NAMES
