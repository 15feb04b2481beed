# LoRA+, for a model that PEFT has wrapped. Numbers: create_loraplus_optimizer of peft 0.22.0.
# That leaves the ratio, lr and weight_decay to its caller, so these are starting points.
defaults:
  - base
  - _self_

lr: 1e-4
weight_decay: 0.01
groups:
  fast: {match: ["*.lora_B", {ndim: 1}], lr_mult: 16, keep_tags: true}
  embedding: {match: "*.lora_embedding_?", lr: 1e-6, optional: true, keep_tags: true}
rules:
  no_decay: {match: [{role: bias}, {type: torch.nn.LayerNorm}], weight_decay_mult: 0, optional: true}
