defaults:
  - optim: mup
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  searchpath: [pkg://paramgroups.configs]
  output_subdir: null
  run: {dir: .}

widths: [128, 512, 2048]
steps: 5
optim:
  lr: 3e-3
  base_shapes: {_target_: models.MLP, width: 128}
