# For Tiny Shakespeare, or any megabyte of text: a few minutes on two CPU cores. Add --data.
# It goes through the text five times, so it uses dropout and strong weight decay.
model:
  preset: tiny
  dropout: 0.05
data:
  max_seq_len: 128
  val_fraction: 0.1
train:
  batch_size: 16
  steps: 850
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
