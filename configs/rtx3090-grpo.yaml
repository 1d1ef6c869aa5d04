# GRPO on one 24 GB card: all weights of a model of up to about 1B, or with --lora-rank 16
# --quantize-base nf4, one of up to 8B. Add --init-from, --data and --reward.
objective:
  name: grpo
  group_size: 8
  max_new_tokens: 512
data:
  max_seq_len: 512  # of a prompt
train:
  global_batch: 16  # prompts
  epochs: 1
  eval_every: 50
optim:
  weight_decay: 0
backend:
  precision: bf16
  tf32: true
memory:
  budget: auto  # it chooses how many samples are generated, and trained on, at a time
