# The 1.1B model on FSDP2. On several nodes, add --hybrid-shard.
#   torchrun --nproc_per_node 2 -m mindtrain fit --config fsdp.yaml --data corpus.jsonl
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
  name: fsdp
  precision: bf16
  tf32: true
  compile: true
memory:
  budget: auto  # the largest micro-batch that fits, and recomputation only if it is needed
