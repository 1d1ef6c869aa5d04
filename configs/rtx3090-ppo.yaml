# PPO on one 24 GB card, most often against a reward model. Add --init-from, --data and --reward.
objective:
  name: ppo
  group_size: 2
  max_new_tokens: 512
  kl_coef: 0.05  # A learned reward can be gamed, so the model is held closer to its start.
data:
  max_seq_len: 512  # of a prompt
train:
  global_batch: 32  # prompts
  epochs: 1
  eval_every: 50
optim:
  weight_decay: 0
backend:
  precision: bf16
  tf32: true
memory:
  budget: auto  # it chooses how many samples are generated, and trained on, at a time
