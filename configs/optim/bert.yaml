# BERT fine-tuning. Numbers: optimization.py and the README's GLUE command in google-research/bert@eedf571.
# The original's Adam has no bias correction, and its decay counts from step 0.
defaults:
  - base
  - override schedule: linear
  - _self_

optimizer: {eps: 1e-6}
lr: 2e-5
weight_decay: 0.01
max_grad_norm: 1.0
schedule: {warmup: 10%}
rules:
  no_decay: {match: {role: [bias, norm]}, weight_decay_mult: 0}
