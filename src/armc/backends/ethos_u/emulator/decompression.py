"""The two compressed forms of weights."""

import atexit
import os
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from armc.backends.ethos_u.emulator.commands import field, signed
from armc.backends.ethos_u.emulator.errors import StreamError, require
from armc.backends.ethos_u.emulator.weights import round_up

SCRIPT = str(Path(__file__).with_name("decompression_worker.py"))
FAST_HEADER_BYTES = 32


class _Worker:
    """Vela's decoder, in a child process, because it ends its process on a damaged stream."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: Any = None
        atexit.register(self.close)

    def decode(self, data: bytes, count: int) -> np.ndarray:
        with self.lock:
            try:
                return self._exchange(data, count)
            except BaseException:  # an answer may be left half read
                self.close()
                raise

    def _exchange(self, data: bytes, count: int) -> np.ndarray:
        if self.process is None or self.process.poll() is not None:
            self._start()
        values = np.empty(count, np.int16)
        try:
            self.process.stdin.write(struct.pack("q", len(data)) + data)
            self.process.stdin.flush()
            (found,) = struct.unpack("q", self.process.stdout.read(8))
        except BrokenPipeError, struct.error:
            raise StreamError("the weight stream is damaged") from None
        require(found == count, f"the weight stream holds {found} values where {count} are needed")
        require(self.process.stdout.readinto(values) == values.nbytes, "the weight stream is damaged")
        return values

    def _start(self) -> None:
        self.close()
        library: Any = find_spec("ethosu.mlw_codec")
        command = [sys.executable, "-I", "-S", SCRIPT, library.origin]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def close(self) -> None:
        if self.process is not None:
            with suppress(OSError), self.process:  # closes the pipes and reaps the process
                self.process.kill()
            self.process = None


@cache
def _worker(process_id: int) -> _Worker:
    """A forked process needs one of its own."""
    return _Worker()


def standard(data: bytes, count: int) -> np.ndarray:
    """Golomb-Rice codes with palettes and runs of zeros."""
    return _worker(os.getpid()).decode(data, count)


def fast(data: bytes, count: int) -> np.ndarray:
    """The U85's other form: a header, then plain bytes, or indices of 2 or 4 bits into the header's palette."""
    header = int.from_bytes(data[:FAST_HEADER_BYTES], "little")
    bits = 8 if field(header, 0) else 2 if field(header, 1) else 4
    length = FAST_HEADER_BYTES + round_up(count * bits, 256) // 8
    require(len(data) == length, f"the weight stream has {len(data)} bytes where {length} are needed")
    body = np.frombuffer(data, np.uint8, offset=FAST_HEADER_BYTES)
    if bits == 8:
        return body[:count].view(np.int8).astype(np.int16) - signed(header >> 104, 8)
    codes = np.array([field(header, 112 + 9 * i, 9) for i in range(16)], np.int16)
    palette = np.where(codes & 1, -(codes >> 1), codes >> 1)
    indices = body[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return palette[indices.ravel()[:count]]
