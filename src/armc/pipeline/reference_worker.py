"""A script that runs the TOSA reference model once: a pickled graph and inputs in, the pickled outputs out."""

import os
import pickle
import sys


def main() -> None:
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    from tosa_tools import tosa_reference_model as reference

    outputs, status = reference.run(*pickle.load(sys.stdin.buffer))
    if status != reference.GraphStatus.TOSA_VALID:
        sys.exit(status.name)
    with answer:
        pickle.dump(outputs, answer)


if __name__ == "__main__":
    main()
