# DINO's student. Numbers: main_dino.py of facebookresearch/dino@7c446df, at batch 256 over 100 epochs.
# The original's warm-up is one step shorter.
defaults:
  - base
  - _self_

lr: 5e-4
weight_decay: 0.04
max_grad_norm: {each: 3.0}
schedule: {type: cosine, warmup: 10%, decay: 90%, final_value: 1e-6}
weight_decay_schedule: {type: cosine, final_value: 0.4}
groups:
  last_layer: {match: "*.last_layer", frozen_until: 1%, keep_tags: true}
rules:
  no_decay: {match: ["*.bias", {ndim: 1}], weight_decay_mult: 0}
