# @package _global_
# A fine-tune in stages: the head trains alone, then the encoder joins, and last its embeddings.
defaults:
  - override /optim: muon

init_from: ???
capitals: true
steps: 150
log_every: 15
optim:
  lr: 3e-3
  groups:
    hidden: {lr: 0.01}
    encoder:
      frozen_until: 20%
      schedule: {start: thaw, warmup: 10%}
      keep_tags: true  # so that this holds for the embeddings inside it too
    embedding: {frozen_until: 40%, lr_mult: 3}
