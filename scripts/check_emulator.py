"""Holds the emulator to LiteRT's reference kernels and to the TOSA reference model, over every NPU.

    python scripts/check_emulator.py 0 66                    random single operators, with these seeds
    python scripts/check_emulator.py 0 11 a.tflite b.tflite  whole models

It prints each case that differs, and exits with 1 if one does so by more than its known tolerance.
"""

import argparse
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from armc.backends.ethos_u.emulator import StreamError

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from emulator import tflite_models, tosa_graphs
from emulator.programs import NotCompiledError, seeded


def trials(seed, models):
    """The reference, a name, a tolerance, and what makes the case from a generator."""
    for path in models:
        yield "LiteRT", path.name, 0, partial(tflite_models.answered, path.read_bytes())
    if not models:
        for kind in tflite_models.KINDS:
            yield "LiteRT", "".join(kind), tflite_models.tolerance(*kind), partial(tflite_models.random_case, *kind)
        family = seeded("", seed)[1].family
        for name in tosa_graphs.builders(family):
            yield "TOSA", name, 0, partial(tosa_graphs.random_case, name, family)


def verdict(case, setting, tolerance):
    try:
        error = np.abs(case.errors(setting)).max()
    except NotCompiledError:
        return "not compiled"
    except StreamError as refusal:
        return f"WRONG: {refusal}"
    return "exact" if error == 0 else "within tolerance" if error <= tolerance else f"WRONG by {error}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seeds", type=int, nargs=2)
    parser.add_argument("models", type=Path, nargs="*")
    arguments, counts = parser.parse_args(), Counter()
    for seed in range(*arguments.seeds):
        for reference, name, tolerance, make in trials(seed, arguments.models):
            rng, setting = seeded(name, seed)
            result = verdict(make(rng), setting, tolerance)
            counts[reference, setting.family, result] += 1
            if result.startswith("WRONG"):
                print(f"seed {seed}, {name}, {' '.join(setting)}: {result}", flush=True)
    for key, count in sorted(counts.items()):
        print(*key, count, sep="\t")
    return 1 if any(result.startswith("WRONG") for *_, result in counts) else 0


if __name__ == "__main__":
    sys.exit(main())
