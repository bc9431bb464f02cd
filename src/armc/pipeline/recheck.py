"""Holds a saved build's command streams to its TOSA graphs, as a compile does. The first release did not."""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import numpy as np

from armc.artifacts.build import Build
from armc.backends.ethos_u.agreement import difference, examples_for
from armc.backends.ethos_u.vela import Compiled
from armc.errors import ArmcError
from armc.frontend.data import Sample
from armc.pipeline.runner import Runner, Step, on_executor, tosa_inputs
from armc.tosa.flatbuffer import deserialize

_REAL_SAMPLES = 4


def check_streams(build: Build, samples: Sequence[Sample]) -> None:
    if build.container is None:
        return
    given: dict[bytes, list[list[np.ndarray]]] = defaultdict(list)

    def recording(tosa: bytes) -> Step:
        step = on_executor(tosa)

        def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            given[tosa].append(list(inputs))
            return step(inputs)

        return run

    runner = Runner(build, recording)
    for sample in samples[:_REAL_SAMPLES]:
        runner(*(x.numpy() for x in sample))
    manifest = build.manifest
    for partition, tosa, program in zip(manifest.partitions, build.tosa, build.read().programs, strict=True):
        graph = deserialize(tosa)
        real = [tosa_inputs(graph, each) for each in given[tosa]]
        if fault := difference(cast(Compiled, program), examples_for(graph, real)):
            raise ArmcError(
                f"the command stream that armc {manifest.armc} wrote does not compute {partition.tosa}: {fault}. "
                "The board would give wrong answers; compile again."
            )
