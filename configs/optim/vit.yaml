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
  tokens:  # class, distillation and register tokens, and positions
    match:
      - regex: '(^|\.)(cls|class|dist|distillation|reg|register)_(tokens?|embedding)$'
      - regex: '(^|[._])pos(ition|itional)?_embed(ding|dings)?(_[a-z]+|\d)?(\.weight)?$'
      - regex: '(relative_position_bias_table|rel_pos_[hw])$'
    weight_decay_mult: 0
    optional: true
