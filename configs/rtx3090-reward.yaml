# Trains a reward model on preference pairs, on one 24 GB card. Add --init-from and --data.
objective: reward
data:
  max_seq_len: 1024
train:
  batch_size: 8
  grad_accum: 2
  epochs: 1
optim:
  weight_decay: 0
backend:
  precision: bf16
  tf32: true
  compile: true
memory:
  budget: auto  # the largest micro-batch that fits, and recomputation only if it is needed
