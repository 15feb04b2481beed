# A generator with a slow mapping network, and a discriminator, for factory.per_part on {"G": ..., "D": ...}.
# Numbers: NVlabs/stylegan2-ada-pytorch@d72cc7d. It regularises in one extra step of each k, and so multiplies the rate
# by k / (k + 1) and raises the betas to that power. k is 4 for G and 16 for D.
defaults:
  - base
  - override optimizer: adam
  - _self_

lr: 2e-3
groups:
  G: {lr_mult: {of: 4, base: 5}, optimizer: {betas: [0.0, 0.991992]}, keep_tags: true}
  D: {lr_mult: {of: 16, base: 17}, optimizer: {betas: [0.0, 0.990585]}, keep_tags: true}
rules:
  mapping: {match: G.mapping, lr_mult: 0.01}  # remove this if the layers scale their own weights, as the original's do
parts: {G: G, D: D}
