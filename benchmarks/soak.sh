#!/usr/bin/env bash
# Runs the tests that CI has no time for: more pairs of backend and case, and more configs
# on each null card.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/test.sh -m 'soak and not cuda_build'
launch/test-cuda.sh -m 'soak and cuda_build' tests/null_card
