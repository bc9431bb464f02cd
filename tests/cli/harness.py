"""Runs the command line in real processes, forked from one that has imported torch already."""

import json
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples" / "digits"
TIMEOUT = 120

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["armc.api", "armc.cli", "armc.frontend.models", "armc.pipeline.stages", "executorch.runtime", "torch._dynamo"]
)


@dataclass(frozen=True)
class Result:
    code: int
    data: bytes
    stderr: str

    @property
    def stdout(self):
        return self.data.decode()

    def succeeded(self):
        assert (self.code, self.stderr) == (0, ""), self.stderr
        return self

    def json(self):
        return json.loads(self.succeeded().data)

    def refused(self, code, *words):
        assert self.code == code, self.stderr
        assert "Traceback" not in self.stderr
        assert [word for word in words if word not in self.stderr] == [], self.stderr
        return self


class Command:
    """`armc ARGUMENTS`, started in the current folder, in a session of its own."""

    def __init__(self, *arguments, stdin=os.devnull, stdout=None, stderr=None, environment=None, file_size_limit=None):
        self._folder = tempfile.TemporaryDirectory()
        self._captured = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for path in self._captured:
            path.touch()
        streams = stdin, stdout or self._captured[0], stderr or self._captured[1]
        self.process = _forks.Process(target=_main, args=(arguments, streams, environment or {}, file_size_limit))
        self.process.start()

    def wait(self):
        self.process.join(TIMEOUT)
        hung = self.process.is_alive()
        self.process.kill()
        assert not hung
        with self._folder:
            return Result(self.process.exitcode, self._captured[0].read_bytes(), self._captured[1].read_text("utf-8"))


def armc(*arguments, **keywords):
    return Command(*arguments, **keywords).wait()


def snapshot(folder=Path()):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def _main(arguments, streams, environment, file_size_limit):
    from armc.cli import main

    for descriptor, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY if descriptor else os.O_RDONLY), descriptor)
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a test run in the background
    for name in ("ARMC_DEBUG", "NO_COLOR", "FORCE_COLOR"):
        os.environ.pop(name, None)
    os.environ.update({"COLUMNS": "80", "TERM": "xterm"} | environment)
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    sys.stdin, sys.stdout, sys.stderr = os.fdopen(0), os.fdopen(1, "w"), os.fdopen(2, "w", buffering=1)
    sys.argv = ["armc", *map(str, arguments)]
    main()
