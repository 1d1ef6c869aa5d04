# The 1.1B model on DeepSpeed ZeRO-2. Short of memory: --zero-stage 3, then --offload optimizer.
#   deepspeed --num_gpus 2 --module mindtrain fit --config zero.yaml --data corpus.jsonl
model:
  preset: llama-1b
data:
  max_seq_len: 2048
train:
  batch_size: 4
  global_batch: 256  # the same recipe on any number of devices
  epochs: 1
optim:
  lr: 4e-4
backend:
  name: deepspeed
  zero_stage: 2
  precision: bf16
  tf32: true
  compile: true
memory:
  budget: auto  # the largest micro-batch that fits, and recomputation only if it is needed
