#!/usr/bin/env bash
# Makes .venv-litgpt for the speed benchmark. litgpt's pins clash with ours.
set -euo pipefail
cd "$(dirname "$0")/.."
"${PYTHON:-python3}" -m venv .venv-litgpt
.venv-litgpt/bin/pip install --quiet "$(grep '^torch==' constraints.txt)" litgpt==0.5.13
