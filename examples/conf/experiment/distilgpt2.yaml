# @package _global_
# A model without tags, fine-tuned with layer decay.
defaults:
  - override /model: distilgpt2
  - override /optim: bert

tokenizer: distilbert/distilgpt2
batch_size: 4
steps: 40
optim:
  lr: 2e-4
  rules:
    depth: {layer_decay: 0.8}
