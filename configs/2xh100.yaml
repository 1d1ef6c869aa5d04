# gpt-406m with train-llm-from-scratch's recipe, for two 80 GB cards. Add --data, and
# --tokenizer openai-community/gpt2 to use that project's vocabulary instead of training one.
model:
  preset: gpt-406m
  init_std: 0.02
data:
  max_seq_len: 1024
train:
  batch_size: 8
  grad_accum: 12
  steps: 50000
  eval_every: 1000
optim:
  lr: 3e-4
  min_lr: 3e-5
  schedule: cosine
  warmup_steps: 2000
  weight_decay: 0.1
  beta1: 0.9
  beta2: 0.95
backend:
  precision: bf16
  tf32: true
  compile: true
checkpoint:
  every: 1000
memory:
  budget: auto  # the largest micro-batch that fits, and recomputation only if it is needed
