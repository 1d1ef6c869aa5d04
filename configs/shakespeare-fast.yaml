# For Tiny Shakespeare: about 15 seconds on two CPU cores. Add --data.
model:
  preset: tiny
  num_layers: 1
data:
  max_seq_len: 64
  val_fraction: 0.1
train:
  batch_size: 24
  steps: 60
  eval_every: 0
optim:
  name: muon
  lr: 1.5e-2
  min_lr: 0
  schedule: wsd
  decay_fraction: 0.5
backend:
  precision: bf16
tracking:
  log_every: 20
  picture: false
  tracker: none  # MLflow's start would take a quarter of the time
