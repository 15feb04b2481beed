type: RMSprop
alpha: 0.99
momentum: 0
eps: 1e-8
