# GPT pre-training. Numbers: train.py of karpathy/nanoGPT@3adf61e1, for GPT-2 over 600,000 steps.
# nanoGPT counts its warm-up from 1/2001, and this from 0.
defaults:
  - base
  - override schedule: cosine
  - _self_

optimizer: {betas: [0.9, 0.95]}
lr: 6e-4
weight_decay: 0.1
max_grad_norm: 1.0
schedule: {warmup: 2000, final_factor: 0.1}
rules:
  no_decay: {match: {ndim: [0, 1]}, weight_decay_mult: 0}
