"""Executes the command streams of random graphs, and shrinks each one that differs from its TOSA.

    python scripts/fuzz_streams.py 0 5000 u55 u65 u85
    python scripts/fuzz_streams.py 1234 1235 u85 --shrink

It exits with 1 if a stream is wrong for any other reason than Vela's cascading, which the compiler's own check catches.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import torch

from armc.errors import ArmcError
from armc.tosa.executor import Executor
from armc.tosa.ir import Graph, Value, ancestors
from armc.tosa.noise import Example

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from operators.streams import Bench, Subject, random_setting, random_subject


def part_of(subject, outputs, cuts):
    """What lies between the values `cuts`, which become inputs, and `outputs`."""
    graph = subject.graph
    read = {x for value in ancestors(outputs, cuts) for x in value.inputs}
    sources = [x for x in dict.fromkeys([*graph.inputs, *cuts]) if x in read]
    twins = {x: Value("INPUT", (), x.shape, x.encoding) for x in sources}
    for value in ancestors(outputs, sources):
        twins[value] = Value(value.op, tuple(map(twins.get, value.inputs)), value.shape, value.encoding, value.attrs)
    traces = [Executor(graph).trace(inputs, {*sources, *outputs}) for inputs, _ in subject.examples]
    examples = [Example([trace[x] for x in sources], [trace[y] for y in outputs]) for trace in traces]
    return Subject(Graph([twins[x] for x in sources], [twins[y] for y in outputs]), examples)


def smaller_parts(subject):
    graph, users = subject.graph, subject.graph.users()

    def is_stored(value):
        is_inner = value.op == "RESCALE" or any(user.op == "RESCALE" for user in users[value])
        return value.inputs and (value.dtype.itemsize < 4 or (value.dtype is torch.int32 and not is_inner))

    stored = [value for value in graph.operators() if is_stored(value)]
    outputs = [y for y in graph.outputs if y.inputs]
    for dropped in outputs:
        rest = [y for y in outputs if y is not dropped]
        if rest:
            yield part_of(subject, rest, [])
        for value in ancestors([dropped]):
            if value in stored and value not in outputs:
                yield part_of(subject, [*rest, value], [])
    for value in reversed(stored):
        if value not in outputs:
            yield part_of(subject, outputs, [value])


def shrunk(bench, subject, setting, verdict):
    """The verdict on the smallest part of the graph that fails in the same way."""
    for part in smaller_parts(subject):
        if len(part.graph.operators()) < len(subject.graph.operators()):
            smaller = bench.judge(part, setting)
            if smaller.kind == verdict.kind:
                return shrunk(bench, part, setting, smaller)
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("families", nargs="+", choices=("u55", "u65", "u85"))
    parser.add_argument("--shrink", action="store_true", help="print the smallest graph that shows each fault")
    arguments = parser.parse_args()
    counts = {family: Counter() for family in arguments.families}
    with Bench() as bench:
        for seed in range(arguments.first, arguments.end):
            try:
                subject = random_subject(seed)
            except (ArmcError, RuntimeError) as error:
                print(seed, "did not reach TOSA:", error, flush=True)
                continue
            for family in arguments.families if subject else ():
                setting = random_setting(seed, family)
                verdict = bench.judge(subject, setting)
                counts[family][verdict.kind] += 1
                if verdict.graph:
                    print(seed, verdict.kind, *setting, verdict.reason, flush=True)
                if verdict.graph and arguments.shrink and verdict.kind != "cascade":
                    print(shrunk(bench, subject, setting, verdict).graph, flush=True)
            if (seed + 1) % 500 == 0 or seed + 1 == arguments.end:
                print(f"seeds {arguments.first} to {seed}:", {family: dict(count) for family, count in counts.items()})
    return any(count["wrong"] or count["failed"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
