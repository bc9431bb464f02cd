"""What every reader shares: limits, integrity checks, and turning a library's failure into a message."""

import re
import stat
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from armc.errors import ArmcError, InputError

MAX_MODEL_BYTES = 2 * 2**30
MAX_NODES = 50_000
MAX_STEPS = 1024  # of a recurrent layer; the pass that unrolls them has the same limit
MAX_INPUT_ELEMENTS = 2**28
TRUST = "Add --trust if you trust whoever made it."


@contextmanager
def blame_input(
    problem: str, remedy: str = "", kinds: tuple[type[BaseException], ...] = (Exception, SystemExit)
) -> Iterator[None]:
    """Report any failure inside as bad input: parsers and the user's own code raise every kind of exception."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ArmcError:
        raise
    except kinds as error:
        lines = [line for line in str(error).splitlines() if line.strip()] or [""]
        line = lines[-1] if "TorchScript" in lines[0] else lines[0]
        cause = re.split(r"\.(?: |$)", line.strip())[0][:300]
        raise InputError(f"{problem} ({type(error).__name__}: {cause}). {remedy}".strip()) from error


def could_run_code(source: object, request: str, remedy: str = TRUST) -> InputError:
    return InputError(f"{source} asks for {request[:200]}, which could run code. {remedy}")


def keeps_state(attribute: str) -> InputError:
    return InputError(
        f"The model keeps state between calls in {attribute}, which export would drop. "
        "Register it with register_buffer and update it with copy_, or make it an input and an output."
    )


def plain_name(name: str) -> str:
    """Torch pastes the names of layers and tensors into Python source. What is left of this one can spell no code."""
    return re.sub(r"[^\w\-+/:. ]", lambda match: f"_{ord(match[0]):x}_", name)


def natural_order(path: Path | str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")


def check_model_size(path: Path | str, size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise InputError(f"{path} holds {size / 2**30:.1f} GiB; the limit is {MAX_MODEL_BYTES / 2**30:g} GiB.")


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise InputError(f"The model has over {MAX_NODES:,} operations, which is the limit. Compile it in parts.")


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def records(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The entries of a PyTorch archive, by their names below its one top folder."""
    return {entry.filename.split("/", 1)[-1]: entry for entry in archive.infolist()}


def check_integrity(path: Path) -> None:
    """PyTorch's own reader skips checksums, so it would take damaged weights for good ones."""
    with zipfile.ZipFile(path) as archive:
        if damaged := archive.testzip():
            raise InputError(f"{path} is damaged: the checksum of {damaged} is wrong. Save or copy it again.")
        for entry in archive.infolist():
            # No checksum covers this flag, and PyTorch leaves the tensor of such an entry uninitialised.
            if entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY and entry.file_size:
                raise InputError(f"{path} is damaged: {entry.filename} is marked as a folder. Save or copy it again.")
