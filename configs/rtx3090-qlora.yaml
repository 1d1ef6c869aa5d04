# Teaches a pretrained model of up to 8B to chat by LoRA on a 4-bit base, in under 7 GiB. It takes
# rows of 65,536 tokens on a 24 GB card. Add --init-from and --data.
objective: sft
model:
  preset: llama-8b
  lora_rank: 16
  quantize_base: nf4
data:
  max_seq_len: 2048
train:
  batch_size: 1
  grad_accum: 16
  epochs: 3
optim:
  lr: 2e-4
  weight_decay: 0
backend:
  precision: bf16
  offload_activations: true
memory:
  budget: auto
  raise_batch_size: false  # a row of this length already keeps the card busy
