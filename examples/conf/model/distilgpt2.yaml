# @package _global_
# Needs transformers, and downloads the model from huggingface.co.
model:
  _target_: transformers.AutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: ${tokenizer}
tokenizer: distilbert/distilgpt2
context: 64
batch_size: 4
steps: 40

optim:
  lr: 2e-4
  weight_decay: 0.01
  max_grad_norm: 1.0
  rules:
    depth: {layer_decay: 0.8}
    no_decay: {match: {role: no_decay}, weight_decay_mult: 0}
