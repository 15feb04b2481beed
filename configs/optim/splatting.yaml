# Gaussian splatting, on a mapping of tensors. After each densification, call factory.refresh with rows=.
# Numbers: arguments/__init__.py of graphdeco-inria/gaussian-splatting@01f0874, for a scene of extent 1.
defaults:
  - base
  - override optimizer: adam
  - _self_

optimizer: {eps: 1e-15}
lr: 1e-3  # of the scales and the rotations
groups:
  xyz: {lr: 1.6e-4, schedule: {type: geometric, steps: 30000, final_factor: 0.01}}
  features: {match: "f_*", lr: 2.5e-3, keep_tags: true}
  opacity: {lr: 0.05}
