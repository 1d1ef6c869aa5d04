#!/usr/bin/env bash
#SBATCH --job-name=mindtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
# From the checkout, after launch/setup.sh:
#   sbatch launch/slurm.sh --config fsdp.yaml --data ... --out-dir ...
set -euo pipefail
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NODES=$SLURM_JOB_NUM_NODES MASTER_ADDR=${hosts%%$'\n'*}
srun bash -c 'NODE_RANK=$SLURM_NODEID exec launch/nodes.sh "$@"' node --resume "$@"
