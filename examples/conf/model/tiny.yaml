# @package _global_
model:
  _target_: models.TinyLM
  width: 96
  depth: 3
  context: ${context}
tokenizer: null  # bytes
context: 64
batch_size: 32
steps: 500

optim:
  lr: 4e-3
  weight_decay: 0.1
  max_grad_norm: 1.0
  groups:  # named by TinyLM.param_groups
    embedding: {lr: 2e-2, weight_decay: 0}
    head: {lr: 2e-3}
  rules:
    no_decay: {match: {role: no_decay}, weight_decay_mult: 0}
