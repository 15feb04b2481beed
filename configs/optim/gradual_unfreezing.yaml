# Gradual unfreezing: the head trains at once, then the body joins, and last the embeddings.
# The numbers are starting points, from no publication.
defaults:
  - base
  - override schedule: linear
  - _self_

lr: 1e-4
weight_decay: 0.01
groups:
  default: {frozen_until: 10%, keep_tags: true}
  head: {match: {role: head}, lr: 1e-3, keep_tags: true}
  embeddings: {match: {role: embedding}, exclude: {role: head}, frozen_until: 30%, optional: true, keep_tags: true}
