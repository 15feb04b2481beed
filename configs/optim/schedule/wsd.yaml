# Warm-up, a stable phase at the peak, and a linear decay.
type: linear
warmup: 5%
warmup_from: 0
decay: 20%
final_factor: null  # 0, unless final_value is set
final_value: null
