defaults:
  - optim: base
  - model: tiny
  - _self_
  - override optim/schedule: wsd
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
log_every: 50
checkpoint_dir: null  # if set, the run saves there, and resumes from there
save_every: 100
stop_after: null  # end early, as a job with a time limit would

hydra:
  searchpath: [pkg://paramgroups.configs]
  output_subdir: null
  run: {dir: .}
