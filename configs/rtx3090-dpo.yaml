# Aligns a chat model to preference pairs, on one 24 GB card. Add --init-from and --data.
objective:
  name: dpo
  dpo_beta: 0.1
data:
  max_seq_len: 1024
train:
  batch_size: 8
  grad_accum: 2
  epochs: 1
optim:
  lr: 5e-6
  weight_decay: 0
backend:
  precision: bf16
  tf32: true
  compile: true
memory:
  budget: auto  # the largest micro-batch that fits, and recomputation only if it is needed
