# muP for AdamW, as MuAdamW of microsoft/mup computes it: tune lr on a narrow model, and keep it for a wide one.
# The initialisation and the output multiplier are the model's job.
defaults:
  - base
  - _self_

base_shapes: ???  # the narrow model, as {_target_: ..., width: 256}, or its shapes by name
rules:
  mup:
    match: {grows: 2}
    lr_mult: {of: fan_in, base: base_shapes, power: -1}
    weight_decay_mult: {of: fan_in, base: base_shapes}  # AdamW decays by lr x weight_decay, which so stays the same
