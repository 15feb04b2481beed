defaults:
  - base
  - override schedule: wsd
  - _self_

lr: 4e-3
weight_decay: 0.1
max_grad_norm: 1.0
groups:  # named by the tags in models.py
  embedding: {lr: 2e-2, weight_decay: 0}
  head: {lr: 2e-3}
rules:
  no_decay: {match: {role: no_decay}, weight_decay_mult: 0}
