# The rate falls by gamma over each stretch of `every` steps.
type: exponential
gamma: 0.1
every: 1000
staircase: false
warmup: 0
warmup_from: 0
