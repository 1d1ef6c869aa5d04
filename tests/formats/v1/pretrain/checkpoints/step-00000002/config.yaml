# Written by mindtrain. `mindtrain fit --config THIS_FILE` repeats the run.
version: 1
model:
  preset: tiny-moe
  vocab_size: 300
  hidden_size: 8
  num_layers: 1
  num_heads: 4
  num_kv_heads: 2
  head_size: null
  ffn_size: 8
  ffn_ratio: 2.6666666666666665
  activation: swiglu
  norm: rms
  norm_eps: 1.0e-05
  qk_norm: false
  positions: rope
  max_positions: 32768
  rope_base: 10000.0
  rope_scaling: null
  rope_original_length: null
  trained_length: null
  qkv_bias: false
  attention_bias: false
  ffn_bias: false
  head_bias: false
  tie_head: true
  dropout: 0.0
  init_std: null
  use_moe: true
  num_experts: 4
  experts_per_token: 2
  shared_experts: 1
  normalize_routing: null
  balance_weight: 0.1
  lora_rank: 0
  lora_alpha: null
  lora_targets: []
data:
  paths:
  - corpus.jsonl
  val_paths: []
  val_fraction: null
  weights: []
  text_field: null
  encoding: null
  skip_bad_records: false
  parse_control_tokens: false
  tokenizer: null
  max_seq_len: 16
  packing: true
  cache_dir: null
objective:
  name: pretrain
  dpo_beta: 0.1
  teacher: null
  distill_temperature: 2.0
  teacher_weight: 0.5
train:
  batch_size: 2
  grad_accum: null
  global_batch: 2
  steps: 4
  epochs: null
  eval_every: 500
  eval_rows: null
  seed: 0
  tasks: []
  task_limit: null
optim:
  name: muon
  lr: 0.01
  min_lr: null
  warmup_steps: null
  schedule: wsd
  decay_fraction: 0.2
  weight_decay: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  muon_momentum: 0.95
  muon_lr_scale: 1.0
  grad_clip: 1.0
backend:
  name: auto
  device: auto
  precision: fp32
  force_precision: false
  tf32: false
  compile: false
  cuda_graphs: false
  grad_checkpointing: none
  recompute_layers: null
  recompute_segments: null
  zero_stage: null
  offload: none
  hybrid_shard: false
  deepspeed_config: null
memory:
  budget: null
  report: false
checkpoint:
  run_name: null
  every: 500
  keep_last: 2
  background: null
  init_from: null
tracking:
  log_every: 1
  tracker: none
  picture: false
  experiment: mindtrain
