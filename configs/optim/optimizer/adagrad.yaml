type: Adagrad
lr_decay: 0
eps: 1e-10
