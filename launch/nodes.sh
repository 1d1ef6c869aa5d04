#!/usr/bin/env bash
# Run once on each node, with an --out-dir that all of them can reach:
#   NODES=2 NODE_RANK=0 MASTER_ADDR=first-node launch/nodes.sh --config fsdp.yaml --out-dir ...
set -euo pipefail
launch=$(dirname "$0")
"$launch/setup.sh"
"$launch/../.venv/bin/python" -m mindtrain.cli.device_check "$@"
exec "$launch/../.venv/bin/torchrun" --nproc_per_node "${RANKS:-auto}" \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
  --nnodes "${NODES:?set NODES}" --node_rank "${NODE_RANK:?set NODE_RANK}" \
  --master_addr "${MASTER_ADDR:?set MASTER_ADDR}" --master_port "${MASTER_PORT:-29500}" \
  -m mindtrain fit "$@"
