# DETR. Numbers: main.py of facebookresearch/detr@29901c5, whose rate drops after 200 of 300 epochs.
defaults:
  - base
  - override schedule: multistep
  - _self_

lr: 1e-4
weight_decay: 1e-4
max_grad_norm: 0.1
schedule: {milestones: [66.6666%], gamma: 0.1}
groups:
  backbone: {match: backbone, lr: 1e-5}
rules:
  stem: {match: [backbone.0.body.conv1, backbone.0.body.layer1], frozen: true}
