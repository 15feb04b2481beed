# nerfacto. Numbers: method_configs.py of nerfstudio-project/nerfstudio@50e0e3c7.
# Pass the model's get_param_groups() as the model: its keys are these groups' names.
defaults:
  - base
  - override optimizer: adam
  - _self_

optimizer: {eps: 1e-15}
lr: 1e-2
groups:
  proposal_networks: {schedule: {type: geometric, final_value: 1e-4, steps: 200000}, keep_tags: true}
  fields: {schedule: {type: geometric, final_value: 1e-4, steps: 200000}, keep_tags: true}
  camera_opt: {lr: 1e-3, schedule: {type: geometric, final_value: 1e-4, steps: 5000}, optional: true, keep_tags: true}
