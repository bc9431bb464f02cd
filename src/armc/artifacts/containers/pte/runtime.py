"""ExecuTorch's runtime on this computer: its verifier and its CPU kernels."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import yaml

from armc.artifacts.containers.pte import file as pte
from armc.artifacts.containers.pte.program import Program, tensors_in
from armc.errors import ArmcError


@contextmanager
def _runtime(problem: str) -> Iterator[Any]:
    """Keeps its logs for the error. They go to the process's stderr or to Python's, depending on their origin."""
    sys.stderr.flush()
    stderr = os.dup(2)
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        redirect_stderr(log),
        warnings.catch_warnings(action="ignore"),
    ):
        os.dup2(log.fileno(), 2)
        try:
            import executorch.runtime

            yield executorch.runtime
        except RuntimeError as error:
            log.seek(0)
            raise ArmcError(f"{problem}: {error} {log.read()}".strip()) from None
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def verify(data: bytes) -> None:
    with _runtime("ExecuTorch refuses the .pte") as runtime:
        runtime.Runtime.get().load_program(data, verification=runtime.Verification.InternalConsistency)


@cache
def firmware_kernels() -> frozenset[str]:
    """The portable and the quantized ones. This computer's runtime has more, which no Cortex-M build links."""
    tables = (
        files("executorch") / "kernels" / name for name in ("portable/functions.yaml", "quantized/quantized.yaml")
    )
    entries = [entry for table in tables for entry in yaml.safe_load(table.read_text(encoding="utf-8"))]
    names = ((entry.get("op") or entry["func"]).partition("(")[0] for entry in entries)
    return frozenset(name if "::" in name else f"aten::{name}" for name in names)


class HostMethod:
    """Runs a program that calls only kernels."""

    def __init__(self, program: Program) -> None:
        with _runtime("ExecuTorch cannot load the CPU operators") as runtime:
            import executorch.kernels.quantized  # noqa: F401  (registers them)

            self._inputs = tensors_in(program.inputs)
            self._data = pte.write(program)  # used in place
            self._method = runtime.Runtime.get().load_program(self._data).load_method("forward")

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        import torch

        with _runtime("a CPU operator failed") as _:
            tensors = []
            for x, like in zip(inputs, self._inputs, strict=True):
                order = like.dim_order or tuple(range(x.ndim))
                tensors.append(
                    torch.empty_permuted(x.shape, order, dtype=getattr(torch, like.dtype)).copy_(torch.tensor(x))
                )
            return [y.numpy().copy() for y in self._method.execute(tensors)]
