# A speech GAN, for factory.per_group on a mapping of modules. Numbers: optimizers.py of yl4579/StyleTTS2@83b9c756.
# The groups are the mapping's keys: replace them by yours. The lr is a starting point.
defaults:
  - base
  - override schedule: one_cycle
  - _self_

optimizer: {betas: [0.0, 0.99], eps: 1e-9}
lr: 1e-4
weight_decay: 1e-4
# As in the original, OneCycleLR replaces betas[0]. Set cycle_momentum to false to keep the 0.0.
schedule: {pct_start: 0.0, div_factor: 1, final_div_factor: 1, cycle_momentum: true}
groups:
  text_encoder: {optional: true, keep_tags: true}
  style_encoder: {optional: true, keep_tags: true}
  predictor: {optional: true, keep_tags: true}
  decoder: {optional: true, keep_tags: true}
  mpd: {optional: true, keep_tags: true}
  msd: {optional: true, keep_tags: true}
