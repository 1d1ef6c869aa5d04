#!/usr/bin/env bash
# Sets up and runs the tests. Arguments go to pytest: `-m slow` runs the end-to-end checks.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh dev,deepspeed,fairscale,adamw8bit
PATH=$PWD/.venv/bin:$PATH exec pytest "$@"
