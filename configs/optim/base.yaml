# Spells out the keys that people sweep, because Hydra needs a + to set a key that is absent.
defaults:
  - optimizer: adamw
  - schedule: constant
  - _self_

_target_: paramgroups.OptimizerFactory
_recursive_: false
lr: 1e-3
weight_decay: null  # the optimizer's own default
max_grad_norm: null
total_steps: null
steps_per_epoch: null
tokens_per_step: null
strict: true
optional_tags: true  # a tag matters only once a group has its name
groups: {}
rules: {}
