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
  backbone: {match: "*.backbone", lr: 1e-5, keep_tags: true}
rules:
  stem:  # the ResNet's first convolution and first stage, by the original's and by transformers' names
    match: [{regex: 'backbone\.(0\.body|(conv_encoder\.)?model)\.(conv1|layer1|embedder|encoder\.stages\.0)\.'}]
    frozen: true
