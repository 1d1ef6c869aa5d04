#!/usr/bin/env bash
#SBATCH --job-name=mindtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
# From the checkout, after launch/setup.sh:
#   sbatch launch/slurm.sh --config fsdp.yaml --data ...
set -euo pipefail
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NODES=$SLURM_JOB_NUM_NODES MASTER_ADDR=${hosts%%$'\n'*}
# A requeued job keeps its id, and so finds its own run.
srun --kill-on-bad-exit=1 bash -c 'NODE_RANK=$SLURM_NODEID exec launch/nodes.sh "$@"' node \
  --resume --out-dir "runs/job-$SLURM_JOB_ID" "$@"
