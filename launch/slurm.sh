#!/usr/bin/env bash
#SBATCH --job-name=mindtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
# From the checkout, after launch/setup.sh:
#   sbatch --time 24:00:00 launch/slurm.sh --config fsdp.yaml --data ...
# Five minutes before its time is up, the job saves and requeues itself, until the run is finished.
set -euo pipefail
signalled= task=
trap 'signalled=yes; [ -z "$task" ] || kill -USR1 "$task" 2>/dev/null || true' USR1
trap : TERM # Slurm sends it to the ranks too, and the job must last until they have saved.

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NODES=$SLURM_JOB_NUM_NODES MASTER_ADDR=${hosts%%$'\n'*}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-240}
output=$(mktemp)
trap 'rm -f "$output"' EXIT

# A requeued job keeps its id. The run notes its folder here, and goes on there whatever the flags.
export MINDTRAIN_RESTART_NOTES=$PWD/runs/.job-$SLURM_JOB_ID
newest_checkpoint() {
  local run
  run=$(cat "$MINDTRAIN_RESTART_NOTES"/* 2>/dev/null) || return 0
  ls -d "$run"/checkpoints/step-* 2>/dev/null | tail -n 1 || true
}
began_at=$(newest_checkpoint)

status=1
if [ -z "$signalled" ]; then
  srun --kill-on-bad-exit=1 bash -c 'NODE_RANK=$SLURM_NODEID exec launch/nodes.sh "$@"' node \
    --resume --out-dir "runs/job-$SLURM_JOB_ID" --json "$@" >"$output" &
  task=$!
  [ -z "$signalled" ] || kill -USR1 "$task" 2>/dev/null || true # It came before the id was known.
  # A signal ends `wait`, while srun goes on.
  while kill -0 "$task" 2>/dev/null; do wait "$task" || true; done
  wait "$task" && status=0 || status=$?
fi
cat "$output"

# After any signal torchrun exits with 1, so only the run's own result tells whether it is done.
if grep -q '"finished": true' "$output"; then
  rm -rf "$MINDTRAIN_RESTART_NOTES"
  exit 0
fi
[ -n "$signalled" ] || exit "$status"
if [ "$(newest_checkpoint)" = "$began_at" ]; then
  echo "The job saved nothing new, so it is not requeued. If it did not fail, raise --time." >&2
  exit 1
fi
echo "Requeueing job $SLURM_JOB_ID, which will resume the run." >&2
scontrol requeue "$SLURM_JOB_ID"
