# One value for each epoch. Numbers: the defaults of train.py in timm 1.0.
type: cosine
interval: epoch
warmup: 5 epochs
warmup_mode: replace  # the cosine counts from epoch 0; `before` is timm's --warmup-prefix
warmup_from_value: 1e-5
final_value: 0
