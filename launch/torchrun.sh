#!/usr/bin/env bash
# Every GPU of this machine, or RANKS of them.    launch/torchrun.sh --config 2xh100.yaml --data ...
set -euo pipefail
launch=$(dirname "$0")
"$launch/setup.sh"
"$launch/../.venv/bin/python" -m mindtrain.cli.device_check "$@"
exec "$launch/../.venv/bin/torchrun" --nproc_per_node "${RANKS:-auto}" \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
  --master_addr 127.0.0.1 --master_port "${MASTER_PORT:-29500}" -m mindtrain fit "$@"
