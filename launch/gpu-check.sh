#!/usr/bin/env bash
# Checks mindtrain on this machine's GPU, and writes gpu-report.md. It installs nothing.
# usage: [PYTHON=...] launch/gpu-check.sh [--minutes N] [--stage NAME] [--out FILE] [--device cpu]
set -euo pipefail
python=${PYTHON:-python3}
for environment in "${VIRTUAL_ENV:-}" "${CONDA_PREFIX:-}"; do
  if [ -z "${PYTHON:-}" ] && [ -n "$environment" ] && [ -x "$environment/bin/python3" ]; then
    python=$environment/bin/python3
    break
  fi
done
[[ $python == /* || $python != */* ]] || python=$PWD/$python
cd "$(dirname "$0")/.."

has_torch() {
  "$1" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2>/dev/null
}
if [ -z "${PYTHON:-}" ] && ! has_torch "$python" && has_torch .venv/bin/python; then
  echo "$python has no torch: using the checkout's .venv." >&2
  python=$PWD/.venv/bin/python
fi
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
  echo "mindtrain needs Python 3.11 or newer. Name one: PYTHON=python3.11 $0" >&2
  exit 1
}
exec "$python" -m benchmarks.gpu_check "$@"
