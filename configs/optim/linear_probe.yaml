# A linear probe: only the head trains. Numbers: main_linprobe.py of facebookresearch/mae@efb2a80, at batch 256.
# That uses LARS, which torch lacks. This uses SGD with the same momentum.
# If the head has earlier layers, they stay frozen unless roles.head names them.
defaults:
  - base
  - override optimizer: sgd
  - override schedule: cosine
  - _self_

lr: 0.1
weight_decay: 0
schedule: {warmup: 11.11%}
groups:
  default: {frozen: true, frozen_stats: true, keep_tags: true}
  head: {match: {role: head}, frozen: false, keep_tags: true}
