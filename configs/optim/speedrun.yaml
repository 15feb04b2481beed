# In the manner of modded-nanogpt: Muon at every step, Adam at every second, and a schedule in tokens for a growing batch.
# Numbers: train_gpt.py of KellerJordan/modded-nanogpt@f411b3d, without its factors for single tensors and batch sizes.
defaults:
  - base
  - _self_

optimizer: {betas: [0.9, 0.99], eps: 1e-10}
lr: 0.008
weight_decay: 0.005
total_steps: ???  # in tokens, such as 4e8 tokens
tokens_per_step: 131072
schedule: {type: linear, decay: 60%, final_factor: 0.15}
groups:
  default: {update_every: 2, keep_tags: true}
  hidden:
    match: {role: hidden}
    keep_tags: true
    optimizer: {type: Muon, momentum: 0.95}
    lr: 0.023
    weight_decay: 1.2
    momentum_schedule: {type: constant, warmup: 300, warmup_from_value: 0.85}
