#!/usr/bin/env bash
# A firmware project's CI step: build the model for its board within budgets, run it,
# and fail if it is worse than the last release.
#
#     scripts/ci-example.sh OUTPUT_FOLDER [BASELINE.pte]
set -euo pipefail

model=$(dirname "$0")/../examples/digits
out=${1:?name a folder for the build}
baseline=${2:-}

armc compile "$model/model.py" --board corstone-300 --calib "$model/calibration.npz" \
    --max-sram 32K --max-flash 64K --max-cycles 100K \
    -o "$out/digits.pte" --header "$out/digits.h" --test-vectors

armc run "$out/digits.pte" --inputs "$model/test.npz" -o "$out/answers.npz"

if [[ -n $baseline ]]; then
    armc diff "$baseline" "$out/digits.pte" --fail-on-regression --tolerance 2 --sqnr-tolerance 1
fi
