"""The child process that calls Vela. It runs as a script and imports nothing from armc, so that it starts fast.

Jobs arrive pickled on stdin and answers leave on stdout. Whatever Vela prints goes to stderr.
"""

import os
import pickle
import signal
import sys
from typing import Any

from ethosu import regor

PR_SET_PDEATHSIG = 1


def compile_tosa(architecture: str, tosa: bytes, system: str, options: str) -> dict[str, Any]:
    result = regor.compile(architecture, tosa, "TOSA", system, options=options, verbose=False)
    tables = result.opt_database.tables
    return {
        "command_stream": bytes(result.command_stream),
        "weights": bytes(result.read_only.data) if result.read_only else b"",
        "scratch": result.scratch.size if result.scratch else 0,
        "fast_scratch": result.scratch_fast.size if result.scratch_fast else 0,
        "inputs": [placement(tensor) for tensor in result.inputs],
        "outputs": [placement(tensor) for tensor in result.outputs],
        "cycles": result.perf_report.totalCycles,
        "macs": result.perf_report.macCount,
        "operations": operations(tables) if "perf" in tables else [],
    }


def placement(tensor: Any) -> tuple[tuple[int, ...], int, int, int]:
    return tuple(tensor.shape), tensor.element_size, tensor.address, tensor.region


def select(table: Any, *columns: str) -> list[list[str]]:
    positions = [table.header.index(column) for column in columns]
    return [[row[position] for position in positions] for row in table.data]


def operations(tables: dict[str, Any]) -> list[tuple[Any, ...]]:
    indices = {key: int(index) for key, index in select(tables["source"], "id", "ext_key") if int(index) >= 0}
    weights = {key: int(size or 0) for key, size in select(tables["perf_debug"], "id", "weight_total_bytes")}
    columns = ("id", "source_id", "name", "operator", "op_cycles", "npu_cycles", "mac_count", "staging_usage")
    return [
        (indices.get(source), name, kind, *map(int, counts), weights.get(key, 0))
        for key, source, name, kind, *counts in select(tables["perf"], *columns)
    ]


def die_with_parent() -> None:
    """Vela holds the GIL, so a busy worker would not notice that its stdin has closed."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def serve() -> None:
    die_with_parent()
    if os.getppid() != int(sys.argv[1]) and sys.platform == "linux":
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        answer: dict[str, Any] | str
        job = pickle.load(sys.stdin.buffer)
        try:
            answer = compile_tosa(*job)
        except (RuntimeError, ValueError, IndexError, MemoryError) as error:  # what pybind11 makes of C++ exceptions
            answer = str(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
