# The 26M model learns from a larger one, on one 24 GB card. Add --teacher, and --data with text or
# conversations. --init-from starts from a trained student.
objective:
  name: distill
  distill_temperature: 2
  teacher_weight: 0.5
data:
  max_seq_len: 512
train:
  batch_size: 32
  grad_accum: 2
  epochs: 1
backend:
  precision: bf16
  tf32: true
  compile: true
memory:
  budget: auto  # the largest micro-batch that fits, and recomputation only if it is needed
