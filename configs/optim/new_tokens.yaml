# Trains only the last rows of the token table, and of the output layer if that has a table of its own.
# The rate is a starting point.
defaults:
  - base
  - _self_

lr: 5e-4
groups:
  default: {frozen: true, keep_tags: true}
  tokens:
    match: ["*.wte", "*.embed_tokens", "*.word_embeddings.weight", "*.token_embedding", lm_head.weight]
    keep_tags: true
    optional: true  # a model has only some of these names
    rows: ???  # such as "-8:"
