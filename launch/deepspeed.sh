#!/usr/bin/env bash
# Every GPU of this machine, or RANKS of them.    launch/deepspeed.sh --config zero.yaml --data ...
set -euo pipefail
launch=$(dirname "$0")
if [ -n "${RANKS:-}" ] && [ -n "${CUDA_VISIBLE_DEVICES:-}" ]; then
  echo "Given a number of ranks, deepspeed ignores CUDA_VISIBLE_DEVICES. Unset one of the two." >&2
  exit 2
fi
"$launch/setup.sh" deepspeed
exec "$launch/../.venv/bin/deepspeed" --num_gpus "${RANKS:--1}" \
  --master_addr 127.0.0.1 --master_port "${MASTER_PORT:-29500}" --module mindtrain fit "$@"
