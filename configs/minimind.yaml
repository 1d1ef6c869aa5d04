# rtx3090.yaml on MiniMind's own corpus, downloaded on first use. For a mirror, set HF_ENDPOINT.
# Its older pretrain_hq.jsonl spells control tokens in the text: add --parse-control-tokens for it.
data:
  paths: hf://datasets/jingyaogong/minimind_dataset/pretrain_t2t_mini.jsonl
  max_seq_len: 512
model:
  preset: minimind2-small
  init_std: 0.02
train:
  batch_size: 32
  grad_accum: 8
  epochs: 1
optim:
  lr: 5e-4
  schedule: cosine
  grad_clip: 1.0
backend:
  precision: bf16
  tf32: true
  compile: true
memory:
  budget: auto  # the largest micro-batch that fits, and recomputation only if it is needed
