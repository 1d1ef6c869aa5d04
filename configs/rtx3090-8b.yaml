# Trains all of an 8B model on one 24 GB card, with 32 GiB of host memory. Add --data, and
# --init-from to fine-tune.
model:
  preset: llama-8b
data:
  max_seq_len: 2048
train:
  batch_size: 1
  grad_accum: 16
optim:
  name: adamw8bit
  param_dtype: bf16
backend:
  precision: bf16
  compile: true
  offload: optimizer  # only the weights stay on the card
memory:
  budget: auto  # the largest micro-batch that fits, and more offload only if it is needed
