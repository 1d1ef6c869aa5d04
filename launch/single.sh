#!/usr/bin/env bash
# One device.    launch/single.sh --config rtx3090.yaml --data corpus.jsonl
set -euo pipefail
launch=$(dirname "$0")
"$launch/setup.sh"
exec "$launch/../.venv/bin/mindtrain" fit "$@"
