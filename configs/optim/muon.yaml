# Muon for the hidden matrices and AdamW for the rest, under warm-up, hold and decay.
# Numbers: the README of KellerJordan/Muon@857d1ad. The schedule is the wsd preset.
defaults:
  - base
  - override schedule: wsd
  - _self_

optimizer: {betas: [0.9, 0.95]}
lr: 3e-4
weight_decay: 0.01
groups:
  hidden: {match: {role: hidden}, optimizer: {type: Muon, momentum: 0.95}, lr: 0.02, keep_tags: true}
