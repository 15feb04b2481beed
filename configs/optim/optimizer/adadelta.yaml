type: Adadelta
rho: 0.9
eps: 1e-6
