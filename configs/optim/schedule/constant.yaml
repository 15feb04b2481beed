type: constant
warmup: 0
warmup_from: 0
