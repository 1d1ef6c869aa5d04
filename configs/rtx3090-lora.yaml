# Teaches a pretrained model to chat by LoRA, on one 24 GB card. Add --init-from and --data.
# With little data, the run lowers the batch and row length below, and raises the epochs.
objective: sft
model:
  lora_rank: 16
data:
  max_seq_len: 1024
train:
  batch_size: 16
  epochs: 3
optim:
  lr: 1e-3
  weight_decay: 0
backend:
  precision: bf16
  tf32: true
  compile: true
memory:
  budget: auto  # the largest micro-batch that fits, and recomputation only if it is needed
