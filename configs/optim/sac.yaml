# SAC from pixels, for factory.per_part on a mapping of modules. The critic's encoder also learns from the decoder, and
# the actor shares its convolutions. Numbers: train.py of denisyarats/pytorch_sac_ae@7fa560e.
defaults:
  - base
  - override optimizer: adam
  - _self_

lr: 1e-3
groups:
  temperature: {match: log_alpha, lr: 1e-4, optimizer: {betas: [0.5, 0.999]}, keep_tags: true}
  decoder: {weight_decay: 1e-7, keep_tags: true}
parts:
  actor: actor
  critic: critic
  temperature: log_alpha
  autoencoder: [critic.encoder, decoder]
