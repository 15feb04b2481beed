# LoRA on {"unet": ..., "text_encoder": ...}, where the text encoder stops half-way.
# So does that of train_dreambooth_lora_sdxl_advanced.py in huggingface/diffusers@007afd0. The rates are starting points.
# That script goes on counting the stopped encoder in the clipped norm, and this does not.
defaults:
  - base
  - _self_

lr: 1e-4
weight_decay: 1e-4
max_grad_norm: 1.0
groups:
  text_encoder: {lr: 5e-6, frozen_after: 50%, keep_tags: true}
