# The 145M mixture of experts with MiniMind2's recipe, on one 24 GB card. Add --data.
model:
  preset: minimind2-moe
  init_std: 0.02
data:
  max_seq_len: 512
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
