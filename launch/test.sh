#!/usr/bin/env bash
# Sets up and runs the tests. Arguments go to pytest: `-m slow` runs the end-to-end checks.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh dev,deepspeed,fairscale,adamw8bit
# The tests start hundreds of interpreters, and each would compile the package again.
unset PYTHONDONTWRITEBYTECODE
# Tiny models keep only one core busy, so two workers share the files, with a thread each. Add
# `-n 0` for one process. A thread that spins while it waits would starve the other worker.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} OMP_WAIT_POLICY=PASSIVE
PATH=$PWD/.venv/bin:$PATH exec pytest -n 2 --dist loadfile "$@"
