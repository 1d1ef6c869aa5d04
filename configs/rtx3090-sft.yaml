# Teaches a pretrained model to chat, on one 24 GB card. Add --init-from and --data.
# With little data, the run lowers the batch and row length below, and raises the epochs.
objective: sft
data:
  max_seq_len: 1024
train:
  batch_size: 16
  epochs: 2
optim:
  lr: 1e-4
backend:
  precision: bf16
  tf32: true
  compile: true
memory:
  budget: auto  # the largest micro-batch that fits, and recomputation only if it is needed
