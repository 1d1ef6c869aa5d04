#!/usr/bin/env bash
# Makes .venv in the checkout with the tested versions, unless it is up to date.
# With an NVIDIA card, it gets a build of torch that the card and its driver can run.
# usage: launch/setup.sh [EXTRAS]    for example: launch/setup.sh deepspeed,fairscale
set -euo pipefail
cd "$(dirname "$0")/.."
extras=${1:-}
stamp=.venv/installed-$(cat setup.cfg constraints.txt <(pwd -P) | cksum | cut -d' ' -f1)
missing=
for part in core ${extras//,/ }; do [ -f "$stamp-$part" ] || missing=yes; done

python=${PYTHON:-python3}
if [ -n "$missing" ] && [ ! -x .venv/bin/pip ]; then
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "mindtrain needs Python 3.11 or newer. Name one: PYTHON=python3.11 $0" >&2
    exit 1
  }
  "$python" -m venv .venv
fi

# Sets build, version and action, which are empty without a card.
choose_torch() {
  read -r build version action <<<"$(
    .venv/bin/python -m mindtrain.backends.nvidia "$(sed -n 's/^torch==//p' constraints.txt)"
  )"
}

# torch's libraries are installed again too: those for CUDA 12 and 13 overwrite each other.
install_torch() {
  echo "Installing torch $version, the $build build, for this machine's card and driver." >&2
  if [ "$build" = default ]; then
    .venv/bin/pip install --quiet --constraint constraints.txt --force-reinstall "torch==$version"
    return
  fi
  local PATH=$PATH:$PWD/.venv/bin
  command -v uv >/dev/null || .venv/bin/pip install --quiet uv || return
  uv pip install --quiet --python .venv/bin/python --reinstall --torch-backend="$build" \
    "torch==$version" || return
  missing=yes  # which puts back the tested versions of what came with torch
}

choose_torch
if [ "$action" = install ] && [ ! -f "$stamp-in-vain-$build" ]; then
  # The nodes of a cluster job share this folder.
  exec 9>.venv/torch.lock
  flock 9 2>/dev/null && choose_torch
  if [ "$action" = install ] && install_torch; then
    choose_torch
    # pip may be set up to give another build. Do not fetch that again at each launch.
    [ "$action" != install ] || touch "$stamp-in-vain-$build"
  fi
  [ "$action" != install ] ||
    echo "The $build build of torch could not be installed. Only --device cpu will work." >&2
fi
[ -z "$missing" ] && exit 0

constraints=constraints.txt
if [ "$action" = keep ] && [ "$build" != default ]; then
  # Held to another version, pip would replace this build with its default one.
  constraints=.venv/constraints.txt
  grep -v '^torch==' constraints.txt >"$constraints"
fi
echo "Installing mindtrain into .venv. This takes a few minutes, once." >&2
.venv/bin/pip install --quiet --constraint "$constraints" --editable ".${extras:+[$extras]}"
for part in core ${extras//,/ }; do touch "$stamp-$part"; done
