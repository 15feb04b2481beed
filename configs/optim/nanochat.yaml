# nanochat's base model, with its own optimizer class. Numbers: karpathy/nanochat@92d63d4, at its reference batch.
defaults:
  - base
  - _self_

optimizer: {type: nanochat.optim.MuonAdamW, betas: [0.8, 0.95], eps: 1e-10}
group_options: {kind: adamw}
lr: 0.2
weight_decay: 0
schedule: {type: linear, warmup: 40, warmup_offset: 1, decay: 65%, final_factor: 0.05}
groups:
  head: {match: lm_head, lr: 0.008, weight_decay: 0.01, optimizer: {betas: [0.8, 0.96]}, keep_tags: true}
  tokens: {match: transformer.wte, lr: 0.3, weight_decay: 0.001, optimizer: {betas: [0.8, 0.995]}, keep_tags: true}
  values: {match: value_embeds, lr: 0.15, weight_decay: 0.01, optimizer: {betas: [0.8, 0.995]}, keep_tags: true}
  resid: {match: resid_lambdas, lr: 0.005, weight_decay: 0.05, keep_tags: true}
  x0: {match: x0_lambdas, lr: 0.5, optimizer: {betas: [0.96, 0.95]}, keep_tags: true}
  matrices:
    match: transformer.h
    keep_tags: true
    lr: 0.02
    weight_decay: 0.28
    group_by: shape
    optimizer: {momentum: 0.97}
    group_options: {kind: muon, ns_steps: 5, beta2: 0.9}
    momentum_schedule: {type: linear, warmup: 400, warmup_from_value: 0.85, decay: 65%, final_value: 0.9}
    weight_decay_schedule: cosine
rules:
  width: {match: [lm_head, transformer.wte, value_embeds], lr_mult: {of: fan_in, base: 768, power: -0.5}}
