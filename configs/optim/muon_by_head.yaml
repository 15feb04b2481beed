# The recipe muon, with each head of a fused attention projection, and each expert, as a matrix of its own.
defaults:
  - muon
  - _self_

groups:
  experts:
    match: {role: expert}
    keep_tags: true
    optional: true
    optimizer: ${..hidden.optimizer}
    lr: ${..hidden.lr}
    as_matrices: true
rules:
  heads:
    match: ["*.c_attn.weight", "*.qkv*.weight", "*.[qkv]_proj.weight"]
    optional: true  # a model has only some of these names
    split: {size: 64}  # of one head
