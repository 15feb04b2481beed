type: Adam
betas: [0.9, 0.999]
eps: 1e-8
