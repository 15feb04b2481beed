# ViT fine-tuning with layer decay. Numbers: ViT-Base in FINETUNE.md of facebookresearch/mae@efb2a80, at batch 1024.
defaults:
  - base
  - override schedule: cosine
  - _self_

lr: 2e-3
weight_decay: 0.05
schedule: {warmup: 5%, final_value: 1e-6}
rules:
  depth: {layer_decay: 0.65}
  no_decay: {match: {role: no_decay}, weight_decay_mult: 0}
  tokens: {match: ["*.cls_token", "*.pos_embed", "*.position_embeddings"], weight_decay_mult: 0, optional: true}
