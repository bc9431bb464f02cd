"""Writes a command's output files together or not at all."""

import fcntl
import hashlib
import json
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from armc.artifacts.c_text import NOTICE
from armc.artifacts.containers import CONTAINERS
from armc.errors import InputError

_BUILD_SUFFIXES = (".tosa", ".json", *(suffix for container in CONTAINERS.values() for suffix in container.suffixes))
_SOURCE_SUFFIXES = (".c", ".h", ".cmake")


def check_destinations(paths: Iterable[Path], protect: Sequence[Path]) -> None:
    """Raises unless every path can be written without loss. `protect` holds the input files and folders."""
    seen = set()
    for path in paths:
        with _reported(path):
            real = Path(os.path.realpath(path))
            if real in seen:
                raise InputError(f"two outputs would both be written to {path}")
            seen.add(real)
            folder = next(parent for parent in [*real.parents, real] if parent.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
                raise InputError(f"cannot write {path}: {folder} is not a writable folder")
            if real.exists():
                _check_replaceable(path, real, protect)


def write_together(files: dict[Path, bytes], protect: Sequence[Path]) -> None:
    """Every file is complete on disk before the first one is renamed into place.

    Only SIGKILL or a power cut between two renames can leave a mixed set, which `Build.load` then refuses.
    """
    check_destinations(files, protect)
    contents = {Path(os.path.realpath(path)): data for path, data in files.items()}
    with ExitStack() as stack:
        for folder in sorted({path.parent for path in contents}):
            with _reported(folder):
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(folder))
        stack.enter_context(_signals_deferred())
        earlier = {}
        for path, data in contents.items():
            with _reported(path):
                stack.callback(_staging_path(path).unlink, missing_ok=True)
                _stage(path, data)
                earlier[path] = path.read_bytes() if path.exists() else None
        with ExitStack() as rollback:
            for path in contents:
                with _reported(path):
                    os.replace(_staging_path(path), path)
                rollback.callback(_restore, path, earlier[path])
            rollback.pop_all()


def _check_replaceable(path: Path, real: Path, protect: Sequence[Path]) -> None:
    if not real.is_file():
        raise InputError(f"cannot write {path}: it is {'a folder' if real.is_dir() else 'not a regular file'}")
    for source in filter(os.path.exists, protect):
        is_sample = real.is_relative_to(os.path.realpath(source)) and real.suffix not in _BUILD_SUFFIXES
        if is_sample or real.samefile(source):
            raise InputError(f"{path} is an input and would be overwritten; choose another name with -o")
    if real.stat().st_size and _is_users_own(path, real):
        raise InputError(f"{path} was not written by armc and would be overwritten; move it, or choose another -o")


def _is_users_own(path: Path, real: Path) -> bool:
    """A build's files have the names of things that people write by hand."""
    if path.suffix.lower() == ".json":
        return not _is_manifest(real)
    is_source = path.suffix.lower() in _SOURCE_SUFFIXES or (
        path.parent.name == "zephyr" and path.suffix not in _BUILD_SUFFIXES
    )
    return is_source and NOTICE.encode() not in real.read_bytes()


def _is_manifest(path: Path) -> bool:
    with suppress(ValueError, RecursionError):
        fields = json.loads(path.read_bytes())
        return isinstance(fields, dict) and {"format", "armc", "partitions"} <= fields.keys()
    return False


def _staging_path(path: Path) -> Path:
    """The same for every run, which the folder's lock allows, so that what a killed run left is taken over."""
    return path.with_name(f".armc-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.tmp")


def _stage(path: Path, data: bytes) -> None:
    _staging_path(path).unlink(missing_ok=True)
    with _staging_path(path).open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # some filesystems report a full disk only now


def _restore(path: Path, data: bytes | None) -> None:
    with _reported(path):
        if data is None:
            path.unlink()
        else:
            _stage(path, data)
            os.replace(_staging_path(path), path)


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """By swapping handlers, because a signal mask would cover only this thread."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if on_main_thread else ()
    pending: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: pending.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        for received in pending:
            signal.raise_signal(received)
