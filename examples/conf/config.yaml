defaults:
  - _self_
  - model: tiny
  - optim: pretrain  # or any recipe that ships with paramgroups, such as muon
  - experiment: null

seed: 0
steps: 500
batch_size: 32
context: 64
tokenizer: null  # bytes
capitals: false  # turn the text into capitals, as a new task to fine-tune on
init_from: null  # the model.pt of an earlier run
log_every: 50
plot: null  # a file for a picture of the run
bad_steps: []  # steps whose batch is spoilt, to try out skip_spikes
checkpoint_dir: null  # if set, the run saves there, and resumes from there
save_every: 100
stop_after: null  # end early, as a job with a time limit would

hydra:
  searchpath: [pkg://paramgroups.configs]
  job_logging:
    formatters: {simple: {format: "[%(levelname)s] %(message)s"}}
