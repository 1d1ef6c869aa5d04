# Trains all of a 3B model on one 24 GB card, with nothing offloaded. Add --data, and --init-from
# to fine-tune.
model:
  preset: llama-3b
data:
  max_seq_len: 2048
train:
  batch_size: 1
  grad_accum: 16
optim:
  name: adamw8bit
  param_dtype: bf16  # with 8-bit moments, 6 bytes per parameter
backend:
  precision: bf16
  compile: true
  grad_checkpointing: block
memory:
  budget: auto  # the largest micro-batch that fits, and offload only if it is needed
