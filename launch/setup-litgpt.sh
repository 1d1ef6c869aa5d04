#!/usr/bin/env bash
# Makes .venv-litgpt for the speed benchmark. litgpt's pins clash with ours.
# It gets the torch of .venv, or of $PYTHON. For a build such as +cu128, name its index as pip
# takes it, in PIP_EXTRA_INDEX_URL.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
torch=$("$python" -c 'from importlib.metadata import version; print(version("torch"))') || {
  echo "$python has no torch. Run launch/setup.sh first, or name an interpreter by PYTHON." >&2
  exit 1
}
"$python" -m venv .venv-litgpt
.venv-litgpt/bin/pip install --quiet "torch==$torch" litgpt==0.5.13
