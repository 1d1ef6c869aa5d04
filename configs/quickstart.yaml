# A 0.7M-parameter model that trains in under a minute on two CPU cores.
model:
  preset: tiny
data:
  max_seq_len: 128
train:
  batch_size: 16
  steps: 300
  eval_every: 150
optim:
  lr: 4e-3
  schedule: wsd
backend:
  precision: bf16
  tf32: true
  compile: false  # compiling would take as long as the run
tracking:
  log_every: 50
