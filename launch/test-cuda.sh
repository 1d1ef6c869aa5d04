#!/usr/bin/env bash
# Runs the CUDA code with no GPU: on the null card, and in Triton's interpreter. It needs Linux,
# g++ and 7 GB for torch's CUDA build. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
.ci/dependencies newest --install-only

# The test tools and extras go in a layer over that environment, which must stay without them.
tools=$(grep -E '^(pytest|deepspeed|fairscale|torchao|tensorboard|transformers)' constraints.txt)
stamp=$(cat constraints.txt .venv-newest/installed <(echo "$tools") | cksum)
if [ "$(cat .venv-cuda/installed 2>/dev/null)" != "$stamp" ]; then
  "${PYTHON:-python3}" -m venv --clear .venv-cuda
  packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
  printf '%s\n' "$(packages .venv-newest)" "$PWD" >"$(packages .venv-cuda)/layers.pth"
  .venv-cuda/bin/pip install --quiet --no-compile $tools
  echo "$stamp" >.venv-cuda/installed
fi
unset PYTHONDONTWRITEBYTECODE
[ "${1:-}" != --install-only ] || exit 0
[ $# -gt 0 ] || set -- tests/kernels tests/null_card
TRITON_INTERPRET=1 PATH=$PWD/.venv-cuda/bin:$PATH exec pytest -m 'cuda_build and not soak' "$@"
