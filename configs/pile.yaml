# 2xh100.yaml on the first four of the Pile's 30 training parts, with GPT-2's tokenizer. They are
# downloaded on first use, and take tens of gigabytes.
data:
  paths: hf://datasets/monology/pile-uncopyrighted/train/0[0-3].jsonl.zst
  tokenizer: openai-community/gpt2
  max_seq_len: 1024
model:
  preset: gpt-406m
  init_std: 0.02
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
