# SparseAdam for tables built with sparse=True, and AdamW for the rest. Numbers: torch's defaults.
defaults:
  - base
  - _self_

groups:
  tables: {match: {role: embedding}, optimizer: SparseAdam, weight_decay: 0, keep_tags: true}
