#!/usr/bin/env bash
# Makes .venv in the checkout with the tested versions, unless it is up to date.
# usage: launch/setup.sh [EXTRAS]    for example: launch/setup.sh deepspeed,fairscale
set -euo pipefail
cd "$(dirname "$0")/.."
extras=${1:-}
stamp=.venv/installed-$(cat setup.cfg constraints.txt <(pwd -P) | cksum | cut -d' ' -f1)
missing=
for part in core ${extras//,/ }; do [ -f "$stamp-$part" ] || missing=yes; done
[ -z "$missing" ] && exit 0

python=${PYTHON:-python3}
if [ ! -x .venv/bin/pip ]; then
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "mindtrain needs Python 3.11 or newer. Name one: PYTHON=python3.11 $0" >&2
    exit 1
  }
  "$python" -m venv .venv
fi
echo "Installing mindtrain into .venv. This takes a few minutes, once." >&2
.venv/bin/pip install --quiet --constraint constraints.txt --editable ".${extras:+[$extras]}"
for part in core ${extras//,/ }; do touch "$stamp-$part"; done
