#!/usr/bin/env bash
# Every GPU of this machine, or RANKS of them.    launch/deepspeed.sh --config zero.yaml --data ...
set -euo pipefail
launch=$(dirname "$0")
"$launch/setup.sh" deepspeed
exec "$launch/../.venv/bin/deepspeed" --num_gpus "${RANKS:--1}" \
  --master_addr 127.0.0.1 --master_port "${MASTER_PORT:-29500}" --module mindtrain fit "$@"
