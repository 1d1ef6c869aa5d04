#!/usr/bin/env bash
# From raw text to a chat: pretraining, SFT, evaluation, export. Run it again to go on after a stop.
# usage: launch/pipeline.sh TEXT CONVERSATIONS [OUT]
# $PRETRAIN and $SFT add flags to the two fits, and $EXAM scores an exam: "--task ceval --data DIR".
set -euo pipefail
[ $# -ge 2 ] || { sed -n '3,4s/^# //p' "$0" >&2; exit 2; }
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/launch/setup.sh"
PATH=$root/.venv/bin:$PATH
out=${3:-runs/pipeline}
[[ -e $2 || $2 == *://* || $2 == *\** ]] || { echo "$2 does not exist." >&2; exit 2; }

# A fit that is stopped saves and exits with 0, and the next stage must not start from that.
fit() {
  mindtrain fit --resume --json "$@" | grep '"finished": true' >/dev/null
}

fit --config rtx3090.yaml --data "$1" --out-dir "$out/base" ${PRETRAIN:-}
fit --config rtx3090-sft.yaml --init-from "$out/base" --data "$2" --out-dir "$out/sft" ${SFT:-}
echo "The chat model, on the start of its pretraining text:"
mindtrain eval --checkpoint "$out/sft" --data "$1" --limit 64 ||
  echo "That score is left out. Its text may need the flags in \$PRETRAIN." >&2
[ -z "${EXAM:-}" ] || mindtrain eval --checkpoint "$out/sft" $EXAM
hf=$out/hf-$(ls "$out/sft/checkpoints" | grep '^step-' | tail -n 1)
[ -e "$hf" ] || mindtrain export --checkpoint "$out/sft" --format hf --out "$hf"
exec mindtrain chat --checkpoint "$out/sft"
