"""Compiles the operator table or random models, and holds each build to PyTorch, the reference model and its stream.

    python scripts/check_operators.py u55 u55-int16 u65 u65-int16 u85 u85-int16
    python scripts/check_operators.py fp u55 --seeds 0 1000

Each case gets another MAC count and memory mode. The cases that fail are printed.
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from operators.harness import VARIANTS, Harness
from operators.random_graphs import random_case
from operators.streams import MEMORY_MODES, random_setting
from operators.table import CASES


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="+", choices=[*VARIANTS, "u65", "u65-int16"])
    parser.add_argument("--seeds", nargs=2, type=int, metavar=("FIRST", "END"), help="random models, not the table")
    arguments = parser.parse_args()
    cases = map(random_case, range(*arguments.seeds)) if arguments.seeds else CASES
    runs = failures = 0
    with Harness() as harness:
        for case in cases:
            for name in arguments.variants:
                family, variant, options = name.partition("-")[0], name.replace("u65", "u55"), {}
                if case.only and variant.partition("-")[0] not in case.only:
                    continue
                if family in MEMORY_MODES:
                    setting = random_setting(f"{case} {name}", family)
                    goal = random.Random(repr(setting)).choice(("speed", "balanced", "size"))
                    options = {"target": setting.npu, "memory_mode": setting.memory_mode, "optimize": goal}
                runs += 1
                try:
                    harness.verify(case, variant, **options)
                except Exception as error:
                    failures += 1
                    print(case, name, *options.values(), f"{type(error).__name__}: {error}", flush=True)
    print(f"{failures} of {runs} failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
