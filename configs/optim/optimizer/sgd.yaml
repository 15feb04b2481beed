type: SGD
momentum: 0.9  # torch's default is 0
nesterov: false
