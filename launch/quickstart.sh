#!/usr/bin/env bash
# Sets up, trains a small model on the built-in sample, and prints text from it.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh
run=runs/quickstart-$(date +%Y%m%d-%H%M%S)
.venv/bin/mindtrain fit --config quickstart.yaml --out-dir "$run" "$@"
.venv/bin/mindtrain generate --checkpoint "$run" --prompt "def " --max-new-tokens 120
