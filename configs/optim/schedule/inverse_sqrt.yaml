type: inverse_sqrt
warmup: 4000
warmup_from: 0
timescale: null  # the warm-up
