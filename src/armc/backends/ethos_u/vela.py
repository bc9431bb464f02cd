"""Runs Vela in child processes, because it holds the GIL, prints from C++ and can kill its process."""

import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

from armc.backends.ethos_u.targets import Target
from armc.config_files import nearest
from armc.errors import ArmcError, InputError

Scheduler = dict[str, str | int]

VERSION = "5.3.0"  # before another is accepted, scripts/fuzz_streams.py must pass on it

# The binding's own defaults are Size and 0; these are those of Vela's command line.
DEFAULTS: Scheduler = {"optimize": "Performance", "arena_size_limit": 1 << 32, "cpu_tensor_alignment": 16}
SCHEDULER_KEYS = (*DEFAULTS, "tensor_allocator", "disable_feature")
COMPILER_OPTIONS = "[compiler]\noutput_format=Raw\ncop_format=COP1\nenable_db=true\n"


class VelaError(ArmcError):
    """Vela refused the graph or died on it."""


class Placement(NamedTuple):
    """Where an input or output lies in the NPU's memory."""

    shape: tuple[int, ...]  # padded to rank 6
    element_size: int
    address: int
    region: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.element_size


@dataclass(frozen=True)
class Operation:
    index: int | None  # in the TOSA block's operator list, constants included
    name: str  # of the output tensor
    kind: str
    cycles: int
    npu_cycles: int
    macs: int
    sram: int
    weight_bytes: int


@dataclass(frozen=True)
class Compiled:
    command_stream: bytes = field(repr=False)
    weights: bytes = field(repr=False)
    scratch: int
    fast_scratch: int
    inputs: list[Placement]
    outputs: list[Placement]
    cycles: int
    macs: int
    operations: list[Operation] = field(repr=False)
    scheduler: Scheduler  # every option that was in force
    clock_hz: float


class Vela:
    """A pool of Vela processes. They start at once, so that they are ready by the time there is a graph."""

    def __init__(self, target: Target, workers: int = 2) -> None:
        if target.family is None:
            raise ArmcError(f"Vela does not compile for {target.name}")
        if (installed := version("ethos-u-vela")) != VERSION:
            raise InputError(
                f"armc knows the faults of Vela {VERSION} only, and {installed} is installed;"
                f" run: pip install ethos-u-vela=={VERSION}"
            )
        self.target = target
        self._architecture = f"Ethos{target.family.upper()}"
        self._jobs: queue.SimpleQueue[tuple[Future[Compiled], bytes, Scheduler] | None] = queue.SimpleQueue()
        self._children: list[_Child] = []
        self._closed = False
        self._lock = threading.Lock()
        self._threads = [threading.Thread(target=self._serve, daemon=True) for _ in range(workers)]
        for thread in self._threads:
            thread.start()

    def submit(self, tosa: bytes, scheduler: Scheduler) -> Future[Compiled]:
        for key in scheduler:
            if key not in SCHEDULER_KEYS:
                raise ArmcError(f"unknown Vela scheduler option '{key}'; {nearest(key, SCHEDULER_KEYS)}")
        if self._closed:
            raise ArmcError("Vela has been closed")
        scheduler = DEFAULTS | scheduler
        if self.target.arena_cache_size is not None:
            # The runtime does not compare the fast scratch that a model needs with what the firmware has.
            scheduler["arena_size_limit"] = min(int(scheduler["arena_size_limit"]), self.target.arena_cache_size)
        future: Future[Compiled] = Future()
        self._jobs.put((future, bytes(tosa), scheduler))
        return future

    def close(self) -> None:
        """Ends the children at once. Jobs that have not finished fail or are cancelled."""
        with self._lock:
            self._closed = True
            for child in self._children:
                child.process.kill()
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self) -> None:
        """Each thread starts its own child, because Linux ends a child with the thread that started it."""
        child = None
        with suppress(OSError):  # the first job tries again and reports it
            child = self._start_child()
        while job := self._jobs.get():
            future, tosa, scheduler = job
            if self._closed:
                future.cancel()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                if child is None or child.process.poll() is not None:
                    child = self._start_child(replacing=child)
                future.set_result(self._compile(child, tosa, scheduler))
            except Exception as error:
                future.set_exception(error)
        if child:
            child.close()

    def _start_child(self, replacing: _Child | None = None) -> _Child:
        with self._lock:
            if replacing in self._children:
                self._children.remove(replacing)
                replacing.close()
            child = _Child()
            self._children.append(child)
            if self._closed:
                child.process.kill()
            return child

    def _compile(self, child: _Child, tosa: bytes, scheduler: Scheduler) -> Compiled:
        options = COMPILER_OPTIONS + "[scheduler]\n" + "".join(f"{key}={value}\n" for key, value in scheduler.items())
        answer = child.call((self._architecture, tosa, self.target.vela_ini, options))
        for key, record in (("inputs", Placement), ("outputs", Placement), ("operations", Operation)):
            answer[key] = [record(*row) for row in answer[key]]
        return Compiled(**answer, scheduler=scheduler, clock_hz=self.target.clock_hz)


class _Child:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        # -P keeps the script's folder, with its own vela.py, off the import path.
        command = [sys.executable, "-P", str(Path(__file__).with_name("vela_worker.py")), str(os.getpid())]
        self.process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)

    def call(self, job: tuple[str, bytes, str, str]) -> dict[str, Any]:
        self._log.truncate(0)
        try:
            pickle.dump(job, self.process.stdin)
            self.process.stdin.flush()
            answer = pickle.load(self.process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            status = self.process.wait()
            answer = f"Vela died ({signal.strsignal(-status) if status < 0 else f'exit code {status}'})"
        if isinstance(answer, str):
            self._log.seek(0)
            printed = self._log.read().decode(errors="replace").split("\n")
            details = [line.strip() for line in printed if line.strip() and line.strip() not in answer]
            raise VelaError("; ".join([answer.strip(), *details[-3:]]))
        return answer

    def close(self) -> None:
        self.process.kill()
        with suppress(OSError), self._log, self.process:  # closes the pipes and reaps the process
            pass
