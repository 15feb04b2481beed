# DINOv2's student. Numbers: ssl_default_config.yaml of facebookresearch/dinov2@b8931f7, at batch 1024 over 100 epochs.
# The original clips each head apart, and gathers moments for the last layer while it is held.
defaults:
  - base
  - override schedule: cosine
  - _self_

lr: 4e-3
weight_decay: 0.04
max_grad_norm: 3.0
schedule: {warmup: 10%, final_value: 1e-6}
weight_decay_schedule: {type: cosine, final_value: 0.4}
groups:
  backbone:  # by the original's name, or by transformers' and timm's classes
    match: [backbone, {type: [Dinov2Model, Dinov2WithRegistersModel, Dinov2Backbone, VisionTransformer]}]
    keep_tags: true
    optional: true
    max_grad_norm: 3.0  # clipped apart from the heads
  last_layer: {match: "*.last_layer", frozen_until: 1%, optional: true, keep_tags: true}
rules:
  depth: {match: [{group: backbone}], layer_decay: 0.9}
  patch_embed: {match: "*.patch_embed*", lr_mult: 0.2}
  no_decay: {match: ["*.bias", "*norm*", "*gamma*", "*.lambda1"], weight_decay_mult: 0, optional: true}
