#!/usr/bin/env bash
# Runs the GPU tests, `verify`, the planner's check and the benchmarks in under ten minutes, and
# writes gpu-report.md. What is not installed is skipped by name. Without a GPU it runs shrunk.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh dev
PATH=$PWD/.venv/bin:$PATH exec python -m benchmarks.gpu_check "$@"
