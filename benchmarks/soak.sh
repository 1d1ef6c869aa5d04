#!/usr/bin/env bash
# Runs the combinations of backend and case that CI has no time for. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
exec launch/test.sh -m soak "$@"
