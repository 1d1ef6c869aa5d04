# For Tiny Shakespeare, or any megabyte of text: under three minutes on two CPU cores. Add --data.
# It goes through the text four times, which the strong weight decay is there to bear.
model:
  preset: tiny
data:
  max_seq_len: 128
  val_fraction: 0.1
train:
  batch_size: 16
  steps: 650
  eval_every: 0
optim:
  name: muon
  lr: 1e-2
  min_lr: 0
  warmup_steps: 20
  schedule: wsd
  decay_fraction: 0.7
  weight_decay: 0.5
backend:
  precision: bf16
tracking:
  log_every: 100
checkpoint:
  every: 0
