# SAM 2 fine-tuning. Numbers: sam2.1_hiera_b+_MOSE_finetune.yaml of facebookresearch/sam2.
# Layer decay covers the image encoder's trunk, without its positions.
defaults:
  - base
  - override schedule: cosine
  - _self_

lr: 5e-6
weight_decay: 0.1
max_grad_norm: 0.1
schedule: {final_factor: 0.1}
# The globs match the original's image_encoder.trunk, and transformers' vision_encoder.backbone.
groups:
  image_encoder: {match: "[iv]*_encoder", lr: 3e-6, keep_tags: true}
rules:
  depth:
    match: "[iv]*_encoder.[tb]*"
    exclude: "*pos_embed*"
    layer_decay: 0.9
    layers: {before: "[iv]*_encoder.*.patch_embed", blocks: "[iv]*_encoder.*.blocks.*"}
  no_decay: {match: ["*bias*", {type: torch.nn.LayerNorm}], weight_decay_mult: 0}
