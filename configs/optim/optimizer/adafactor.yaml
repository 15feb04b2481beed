type: Adafactor
beta2_decay: -0.8
d: 1.0
